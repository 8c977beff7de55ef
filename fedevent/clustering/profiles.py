"""Represent clusters by a few of their posts, so that those of different graphs can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fedevent.data.posts import Posts


@dataclass(frozen=True)
class Profiles:
    """Sampled posts of some clusters, with their vectors."""

    posts: Posts
    vectors: np.ndarray
    clusters: np.ndarray  # (posts,) any integers

    def __len__(self) -> int:
        return len(self.clusters)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.posts[rows], self.vectors[rows], self.clusters[rows])

    @classmethod
    def concatenate_profiles(cls, parts: Sequence[Self]) -> Self:
        return cls(
            Posts.concatenate_posts([part.posts for part in parts]),
            np.concatenate([part.vectors for part in parts]),
            np.concatenate([part.clusters for part in parts]),
        )


def sample_representatives(
    clusters: np.ndarray, texts: np.ndarray, is_encoded: np.ndarray, profile_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `profile_size` rows of each cluster, and the row whose vector each one takes.

    The sample depends on the texts alone, not on their order. Rows that were not encoded reuse
    the vectors of those that were, so that at most one post of a cluster must still be encoded.
    """
    hashes = pd.util.hash_array(texts, categorize=False)
    rows = np.lexsort([hashes, ~is_encoded, clusters])
    keys = np.column_stack([clusters[rows], hashes[rows].view(np.int64)])
    rows = rows[np.sort(np.unique(keys, axis=0, return_index=True)[1])]
    rows = rows[rank_within_groups(clusters[rows]) < profile_size]
    _, starts, labels = np.unique(clusters[rows], return_index=True, return_inverse=True)
    encoded_counts = np.bincount(labels[is_encoded[rows]], minlength=len(starts)).clip(min=1)
    ranks = np.arange(len(rows)) - starts[labels]
    return rows, rows[starts[labels] + ranks % encoded_counts[labels]]


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return for each element of `groups` the number of earlier elements that equal it."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
