"""The graph of one block: language-neutral features of its posts and of their pairs.

The order and the scale of the features are part of the stored format of a link GAT.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import lapack
from torch import Tensor
from torch.nn import functional as F

from fedevent.common.detection_config import DetectionConfig
from fedevent.common.device import move_to_device
from fedevent.data.posts import Posts
from fedevent.features.tfidf import (
    apply_random_projection,
    compute_cosine_matrix,
    compute_tfidf,
    reweight_by_coherence,
)

HOUR = 3600  # seconds


class PairFeatures(NamedTuple):
    """Symmetric (N, N) similarities. The lexical ones are square roots of TF-IDF cosines."""

    semantic: Tensor  # the cosine of vectors that are centered on the block
    terms: Tensor
    char_ngrams: Tensor
    coherent_terms: Tensor
    tags: Tensor
    neighbor_overlap: Tensor
    time_rank: Tensor
    users: Tensor
    time_gap: Tensor


PAIR_FEATURE_COUNT = len(PairFeatures._fields)
NODE_FEATURE_COUNT = 30
_NODE_SIMILARITY_COUNT = PairFeatures._fields.index("users")  # those before it enter node features


class LexicalSimilarity:
    """A block's TF-IDF rows and their (N, N) cosines, which need no encoder."""

    def __init__(self, posts: Posts) -> None:
        self.weights = compute_tfidf(posts.terms), compute_tfidf(posts.char_ngrams)
        self.terms, self.char_ngrams = map(compute_cosine_matrix, self.weights)

    def compute_kernel(self) -> np.ndarray:
        return (self.terms + self.char_ngrams) / 2


class PostRows(NamedTuple):
    """Rows whose dot products are the cosines of posts, under each similarity measure."""

    centered: np.ndarray
    coherent_terms: sparse.csr_array
    terms: sparse.csr_array
    char_ngrams: sparse.csr_array
    tags: sparse.csr_array
    coherence_norms: np.ndarray  # (N,) of `coherent_terms`, before normalization


def compute_post_rows(
    posts: Posts, vectors: np.ndarray, lexical: LexicalSimilarity | None = None
) -> PostRows:
    """Reuse the TF-IDF rows of `lexical`, if it is given."""
    terms, char_ngrams = (
        lexical.weights if lexical else map(compute_tfidf, (posts.terms, posts.char_ngrams))
    )
    centered = F.normalize(torch.from_numpy(vectors - vectors.mean(axis=0))).numpy()
    coherent_terms, norms = reweight_by_coherence(terms, centered)
    return PostRows(centered, coherent_terms, terms, char_ngrams, compute_tfidf(posts.tags), norms)


@dataclass(frozen=True)
class PostGraph:
    """N posts, each with an edge to its K nearest, itself included, on `get_device()`."""

    pair_features: Tensor  # (PAIR_FEATURE_COUNT, N, N), in the order of `PairFeatures`
    node_features: Tensor  # (N, NODE_FEATURE_COUNT)
    neighbors: Tensor  # (N, K), ascending in each row
    node_embeddings: tuple[Tensor, Tensor]  # unit rows: text vectors, and projected TF-IDF
    post_rows: PostRows

    def __len__(self) -> int:
        return len(self.node_features)

    @cached_property
    def edge_features(self) -> Tensor:
        """Each edge's pair features and whether it is a self-loop: (N * K, features + 1)."""
        rows = torch.arange(len(self), device=self.neighbors.device)[:, None]
        is_loop = (rows == self.neighbors)[None]
        return torch.cat([self.pair_features[:, rows, self.neighbors], is_loop]).flatten(1).T


def build_graph(
    posts: Posts,
    vectors: np.ndarray,
    lexical: LexicalSimilarity | None = None,
    neighbor_count: int = DetectionConfig.neighbor_count,
) -> PostGraph:
    """Compute the features of a block of at least one post, from that block alone."""
    lexical = lexical or LexicalSimilarity(posts)
    size = len(posts)
    rows = compute_post_rows(posts, vectors, lexical)
    centered = move_to_device(rows.centered)
    pair_features = centered.new_empty(PAIR_FEATURE_COUNT, size, size)
    pairs = PairFeatures(*pair_features)
    torch.mm(centered, centered.T, out=pairs.semantic)
    torch.sqrt(move_to_device(lexical.terms), out=pairs.terms)
    torch.sqrt(move_to_device(lexical.char_ngrams), out=pairs.char_ngrams)
    for weights, output in (
        (rows.coherent_terms, pairs.coherent_terms),
        (compute_tfidf(posts.users), pairs.users),
        (rows.tags, pairs.tags),
    ):
        torch.sqrt(move_to_device(compute_cosine_matrix(weights)), out=output)

    similarity = (pairs.semantic + pairs.terms).add_(pairs.char_ngrams)
    similarity.add_(pairs.coherent_terms, alpha=0.5).fill_diagonal_(torch.inf)
    # In a small block, a full neighbor list would span every event.
    neighbor_count = min(neighbor_count, max(3, size // 4), size - 1)
    neighbors = similarity.topk(neighbor_count + 1).indices  # the post itself comes first
    pairs.neighbor_overlap.copy_(_compute_neighbor_overlap(neighbors))
    pairs.time_rank.copy_(_compute_time_rank_similarity(posts.times))
    pairs.time_gap.copy_(_compute_time_gap_similarity(posts.times))

    projected_terms = F.normalize(move_to_device(apply_random_projection(rows.coherent_terms)))
    return PostGraph(
        pair_features,
        _build_node_features(posts, pair_features, neighbors, rows.coherence_norms),
        neighbors.sort().values,
        (_factorize_gram_matrix(pairs.semantic), projected_terms),
        rows,
    )


def _build_node_features(
    posts: Posts, pair_features: Tensor, neighbors: Tensor, coherence_norms: np.ndarray
) -> Tensor:
    size = len(posts)
    rows = torch.arange(size, device=neighbors.device)[:, None]
    to_neighbors = pair_features[:_NODE_SIMILARITY_COUNT, rows, neighbors[:, 1:]]
    mean_term_similarity = PairFeatures(*pair_features).terms.mean(dim=1)
    length = move_to_device(np.log1p(np.diff(posts.terms.indptr)) / 4)
    coherence = move_to_device(np.log1p(coherence_norms))
    intrinsic = torch.stack([mean_term_similarity, length, coherence]).float()
    intrinsic -= intrinsic.mean(dim=1, keepdim=True)  # the means would only identify the language
    local = torch.cat([to_neighbors[:, :, :3].mean(dim=2).nan_to_num(), intrinsic])
    tagged_fraction = move_to_device(np.diff(posts.tags.indptr) > 0)[neighbors].float().mean(1)
    has_time = move_to_device(np.isfinite(posts.times))
    columns = [
        *to_neighbors.mean(dim=2).nan_to_num(),
        *local,
        *local[:, neighbors].mean(dim=2),
        tagged_fraction,
        has_time,
        torch.full_like(length, np.log(size) / 8),
    ]
    return torch.stack([column.float() for column in columns], dim=1)


def _factorize_gram_matrix(cosines: Tensor) -> Tensor:
    """Return rows of minimal width with these cosines. Interpolated vectors have a low rank."""
    factor, pivots, rank, _ = lapack.spstrf(cosines.cpu().numpy().T, tol=1e-4, lower=True)
    return move_to_device(np.tril(factor[:, : max(1, rank)])[np.argsort(pivots)])


def build_adjacency(neighbors: np.ndarray, weight: float) -> sparse.csr_array:
    """Return the (N, N) matrix with `weight` at each of the (N, K) `neighbors`."""
    size, count = neighbors.shape
    values = np.full(size * count, weight, np.float32)
    return sparse.csr_array((values, neighbors.ravel(), np.arange(size + 1) * count), (size, size))


def _compute_neighbor_overlap(neighbors: Tensor) -> Tensor:
    """Return the square root of the fraction of neighbors that two posts have in common."""
    adjacency = build_adjacency(neighbors.cpu().numpy(), neighbors.shape[1] ** -0.5)
    return move_to_device(compute_cosine_matrix(adjacency)).sqrt_()


def _compute_time_rank_similarity(times: np.ndarray) -> Tensor:
    """Return 1 for equal times, -1 for the block's first and last, and 0 for an unknown time.

    Gaps are measured in ranks, so that the result does not depend on the block's duration.
    """
    known = np.sort(times[np.isfinite(times)])
    if not len(known) or known[0] == known[-1]:
        return torch.zeros(())
    ranks = np.searchsorted(known, times, "left") + np.searchsorted(known, times, "right")
    quantiles = move_to_device(np.where(np.isfinite(times), ranks / (2 * len(known)), np.nan))
    gaps = (quantiles.float()[:, None] - quantiles.float()).abs_()
    return gaps.sqrt_().mul_(-2).add_(1).nan_to_num_()


def _compute_time_gap_similarity(times: np.ndarray) -> Tensor:
    """Return 1 for equal times, about 0 for a gap of two days, and 0 for an unknown time."""
    if np.isnan(times).all():
        return torch.zeros(())
    hours = move_to_device((times - np.nanmin(times)) / HOUR).float()
    gaps = (hours[:, None] - hours).abs_()
    return gaps.log1p_().div_(-4).add_(1).clamp_(min=-1).nan_to_num_()
