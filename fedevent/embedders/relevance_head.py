"""A linear score of how much a post's vector resembles those about events, rather than chatter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.torch import save_file
from sklearn.linear_model import Ridge
from torch import from_numpy

from fedevent.common.state_dicts import read_finite_array
from fedevent.data.posts import UNLABELED
from fedevent.embedders.nuisance_projection import check_dimension


@dataclass(frozen=True, eq=False)
class RelevanceHead:
    """(D + 1,) `weights`, the last of which is the bias. Without weights, every score is 0.

    The score is one feature among many: sites differ in what they count as an event.
    """

    weights: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    @classmethod
    def fit_head(
        cls,
        sources: Sequence[tuple[np.ndarray, np.ndarray]],
        *,
        ridge: float = 0.003,
        max_event_weight: int = 30,
    ) -> Self:
        """Regress 1 for events and -1 for chatter, which is `UNLABELED` in `(vectors, labels)`.

        The classes have equal weight, and so do the sources within a class.
        """
        weights_by_source = []
        for _, labels in sources:
            _, indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
            weights = 1 / sizes[indices].clip(min=max_event_weight)
            weights_by_source.append(_normalize_by_class(weights, labels != UNLABELED))
        is_event = np.concatenate([labels != UNLABELED for _, labels in sources] or [[]])
        if is_event.all() or not is_event.any():
            return cls()
        weights = _normalize_by_class(np.concatenate(weights_by_source), is_event) / 2
        vectors = np.concatenate([vectors for vectors, _ in sources])
        regression = Ridge(ridge).fit(vectors, 2.0 * is_event - 1, weights)
        return cls(np.append(regression.coef_, regression.intercept_).astype(np.float32))

    @classmethod
    def read_head(cls, path: Path) -> Self:
        return cls(read_finite_array(path, "weights", "vector"))

    def write_head(self, path: Path) -> None:
        save_file({"weights": from_numpy(self.weights)}, path)

    def score_embeddings(self, vectors: np.ndarray) -> np.ndarray:
        """Return a score for each row of (N, D) `vectors`."""
        if not len(self.weights):
            return np.zeros(len(vectors), np.float32)
        check_dimension(vectors, len(self.weights) - 1)
        return vectors @ self.weights[:-1] + self.weights[-1]


def _normalize_by_class(weights: np.ndarray, is_event: np.ndarray) -> np.ndarray:
    return weights / np.bincount(is_event, weights)[is_event.astype(int)]
