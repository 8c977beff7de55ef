"""Encode the posts whose words do not determine their vectors, and interpolate the others."""

import heapq
from collections.abc import Callable

import numpy as np
from scipy.linalg import solve
from sklearn.preprocessing import normalize

from fedevent.common.detection_config import DetectionConfig


def embed_with_landmarks(
    embed_rows: Callable[[np.ndarray], np.ndarray], kernel: np.ndarray, config: DetectionConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return a vector for each post, and the mask of the posts passed to `embed_rows`.

    Those are the landmarks that cover the (N, N) lexical `kernel`, and every post whose mean
    similarity to its nearest neighbors is below `min_lexical_support`.
    """
    if len(kernel) <= max(config.min_encoded_posts, config.neighbor_count):
        return embed_rows(np.arange(len(kernel))), np.ones(len(kernel), bool)
    first_neighbor = len(kernel) - config.neighbor_count - 1  # each post is its own nearest
    nearest = np.partition(kernel, first_neighbor)[:, first_neighbor:]
    support = (nearest.sum(axis=1) - kernel.diagonal()) / config.neighbor_count
    is_encoded = support < config.min_lexical_support
    is_encoded[select_landmarks(kernel, config.min_encoded_posts)] = True
    indices = np.flatnonzero(is_encoded)
    vectors = embed_rows(indices)
    if not is_encoded.all():
        vectors = interpolate_embeddings(kernel, indices, vectors, config.interpolation_ridge)
    return vectors, is_encoded


def select_landmarks(kernel: np.ndarray, count: int) -> np.ndarray:
    """Greedy facility location: select rows to maximize sum_j max_selected kernel[selected, j].

    A row's gain never increases, so a stale gain is an upper bound (Minoux's lazy evaluation).
    """
    coverage = np.zeros(len(kernel), kernel.dtype)
    queue = [(-float(gain), row) for row, gain in enumerate(kernel.sum(axis=1))]
    heapq.heapify(queue)
    selected: list[int] = []
    while queue and len(selected) < count:
        _, row = heapq.heappop(queue)
        gain = float(np.maximum(kernel[row] - coverage, 0).sum())
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            selected.append(row)
            np.maximum(coverage, kernel[row], out=coverage)
    return np.array(selected)


def interpolate_embeddings(
    kernel: np.ndarray, indices: np.ndarray, known: np.ndarray, ridge: float
) -> np.ndarray:
    """Fill in the rows other than `indices` by kernel ridge regression about the known mean."""
    mean = known.mean(axis=0)
    gram = kernel[np.ix_(indices, indices)] + ridge * np.eye(len(indices), dtype=kernel.dtype)
    offsets = kernel[indices].T @ solve(gram, known - mean, assume_a="pos")
    # Regression shrinks towards the mean, so restore the mean norm of a known offset.
    vectors = mean + normalize(offsets) * np.linalg.norm(known - mean, axis=1).mean()
    vectors[indices] = known
    return vectors
