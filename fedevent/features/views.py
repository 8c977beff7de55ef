"""Per-post representations from which the features of any grouping of the posts are summed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import normalize

from fedevent.data.posts import Posts
from fedevent.features.graph import (
    HOUR,
    PairFeatures,
    PostGraph,
    PostRows,
    build_adjacency,
    compute_post_rows,
)


@dataclass(frozen=True)
class PostViews:
    """N posts under several similarity measures."""

    rows: dict[str, Any]  # by measure, dense or sparse rows whose dot products are cosines
    scalars: dict[str, np.ndarray]  # (N,) each
    languages: np.ndarray  # (N, L) one-hot
    hours: np.ndarray  # (N,) since the first post. An unknown time is the median.

    @cached_property
    def frequent_tokens(self) -> dict[str, np.ndarray]:
        """(N, up to 128) indicators of the most frequent terms, and of the most frequent tags."""
        indicators = {name: self.rows[name].sign() for name in ("terms", "tags")}
        return {
            name: rows[:, np.argsort(-rows.sum(axis=0), kind="stable")[:128]].toarray()
            for name, rows in indicators.items()
        }

    @classmethod
    def from_posts(
        cls,
        posts: Posts,
        vectors: np.ndarray,
        reference_vector: np.ndarray,
        relevance: np.ndarray,
        post_rows: PostRows | None = None,
    ) -> Self:
        """`post_rows` are those of the posts' graph, if they have one."""
        rows = (post_rows or compute_post_rows(posts, vectors))._asdict()
        coherence_norms = rows.pop("coherence_norms")
        rows["absolute"] = normalize(vectors - reference_vector)
        lengths = np.log1p(np.diff(posts.terms.indptr))
        scalars = {
            "relevance": relevance,
            "length": lengths - lengths.mean(),
            "coherence": np.log1p(coherence_norms),
            "shared_terms": np.sqrt(rows["terms"].power(2).sum(axis=1)),
        }
        hours = np.zeros(len(posts))
        if np.isfinite(posts.times).any():
            hours = (posts.times - np.nanmin(posts.times)) / HOUR
            hours = np.nan_to_num(hours, nan=np.nanmedian(hours))
        languages = posts.languages[:, None] == np.unique(posts.languages)
        return cls(rows, scalars, languages.astype(np.float32), hours)

    def __len__(self) -> int:
        return len(self.hours)


@dataclass(frozen=True)
class PostLinks:
    """(N, N) relations between the posts of one graph. Each has a zero diagonal."""

    probabilities: np.ndarray  # from the link GAT
    adjacency: sparse.csr_array  # row-normalized nearest neighbors
    smoother: np.ndarray  # `smoother @ targets` are leave-one-out kernel ridge predictions

    @classmethod
    def from_graph(cls, graph: PostGraph, probabilities: np.ndarray, ridge: float) -> Self:
        """The kernel is the sum of the semantic and lexical cosines."""
        pairs = PairFeatures(*graph.pair_features)
        kernel = pairs.semantic.addcmul(pairs.terms, pairs.terms)
        kernel.addcmul_(pairs.char_ngrams, pairs.char_ngrams)
        kernel.addcmul_(pairs.coherent_terms, pairs.coherent_terms).diagonal().add_(ridge)
        # CUDA's solvers fail if several threads load them at once, so this runs on the CPU.
        matrix = kernel.cpu().T  # column-major, so LAPACK works in place
        precision = torch.cholesky_inverse(torch.linalg.cholesky(matrix, out=matrix), out=matrix).T
        smoother = precision.div_(-precision.diagonal()[:, None]).fill_diagonal_(0)
        neighbors = graph.neighbors.cpu().numpy()
        others = neighbors[neighbors != np.arange(len(graph))[:, None]].reshape(len(graph), -1)
        np.fill_diagonal(probabilities, 0)
        adjacency = build_adjacency(others, 1 / max(1, others.shape[1]))
        return cls(probabilities, adjacency, smoother.contiguous().numpy())

    def average_neighbor_links(self) -> np.ndarray:
        """Return each post's mean link probability with its neighbors."""
        rows, columns = self.adjacency.nonzero()
        weighted = self.probabilities[rows, columns] * self.adjacency.data
        return np.bincount(rows, weighted, len(self.probabilities))
