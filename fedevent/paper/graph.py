"""KPGNN's message graph: two posts are neighbours if they share a user, entity or hashtag."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from fedevent.data.posts import UNLABELED
from fedevent.data.timestamps import DAY

TIME_FEATURE_COUNT = 2
_DAYS_BEFORE_UNIX = 25_569  # since 1899-12-30, from which KPGNN counts


@dataclass(frozen=True)
class AttributeGraph:
    """N posts with their inputs, edges and labels."""

    features: Tensor  # (N, D + TIME_FEATURES)
    edges: Tensor  # (2, E): sources and targets, self-loops among them
    events: Tensor  # (N,) label codes, or UNLABELED

    @classmethod
    def from_attributes(
        cls,
        vectors: np.ndarray,
        times: np.ndarray,
        attributes: sparse.csr_array,
        events: np.ndarray,
        max_neighbors: int,
    ) -> Self:
        """Connect posts that share a column of `attributes`. An unknown time is two zeros."""
        days, seconds = np.divmod(times, DAY)
        time_features = np.nan_to_num(
            np.stack([(days + _DAYS_BEFORE_UNIX) / 100_000, seconds / DAY], 1)
        )
        features = np.hstack([vectors, time_features], dtype=np.float32)
        return cls(*map(torch.tensor, (features, _sample_edges(attributes, max_neighbors), events)))

    @classmethod
    def create_empty_graph(cls, features: int) -> Self:
        """Return the graph of a block with no posts."""
        return cls(torch.empty(0, features), torch.empty(2, 0).long(), torch.empty(0).long())

    @classmethod
    def concatenate_graphs(cls, graphs: Sequence[Self]) -> Self:
        """Return the disjoint union, in which no two graphs share an edge or an event."""
        offsets = np.cumsum([0, *map(len, graphs)]).tolist()
        graph_offsets = list(zip(graphs, offsets, strict=False))
        return cls(
            torch.cat([graph.features for graph in graphs]),
            torch.cat([graph.edges + offset for graph, offset in graph_offsets], dim=1),
            torch.cat(
                [(g.events + s).where(g.events != UNLABELED, UNLABELED) for g, s in graph_offsets]
            ),
        )

    def __len__(self) -> int:
        return len(self.features)

    def get_incoming_edges(self, posts: Tensor) -> Tensor:
        """Return the edges whose targets are among `posts`."""
        is_target = torch.zeros(len(self), dtype=torch.bool).index_fill_(0, posts, True)
        return self.edges[:, is_target[self.edges[1]]]


def _sample_edges(attributes: sparse.csr_array, max_neighbors: int) -> np.ndarray:
    """Return a self-loop and up to `max_neighbors` random incoming edges for each post.

    One hashtag on n posts would give n^2 edges. So each attribute's posts are shuffled into a
    cycle, and each is connected only to the next `max_neighbors`.
    """
    rng = np.random.default_rng(0)
    post_count, entries = attributes.shape[0], attributes.tocoo()
    order = np.lexsort([rng.random(entries.nnz), entries.col])
    post_indices = entries.row[order].astype(np.int64)
    _, group_starts, group_indices, group_sizes = np.unique(
        entries.col[order], return_index=True, return_inverse=True, return_counts=True
    )
    group_starts, group_sizes = group_starts[group_indices], group_sizes[group_indices]
    pairs = [np.empty(0, np.int64)]
    for step in range(1, min(max_neighbors + 1, int(group_sizes.max(initial=0)))):
        (positions,) = np.nonzero(group_sizes > step)
        neighbor_positions = (
            group_starts[positions]
            + (positions - group_starts[positions] + step) % group_sizes[positions]
        )
        pairs.append(post_indices[positions] * post_count + post_indices[neighbor_positions])
    targets, sources = np.divmod(rng.permutation(np.unique(np.concatenate(pairs))), post_count)
    is_kept = (pd.Series(targets).groupby(targets).cumcount() < max_neighbors).to_numpy()
    return np.hstack(
        [np.stack([sources[is_kept], targets[is_kept]]), np.tile(np.arange(post_count), (2, 1))]
    )
