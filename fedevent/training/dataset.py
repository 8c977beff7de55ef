"""A client's training posts, with their vectors."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import pandas as pd

from fedevent.common.detection_config import DetectionConfig
from fedevent.data.posts import UNLABELED, Posts, add_normalized_text, build_unique_posts
from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.landmarks import embed_with_landmarks
from fedevent.features.graph import LexicalSimilarity, PostGraph, build_graph
from fedevent.training.sampling import argsort_by_time
from fedevent.training.splits import count_events

MAX_LABELED_POST_COUNT = 6000
MAX_UNLABELED_POST_COUNT = 3000
VALIDATION_BLOCK_SIZE = 500


@dataclass(frozen=True)
class PostDataset:
    """Labeled and unlabeled posts, with their text vectors."""

    posts: Posts
    vectors: np.ndarray

    @classmethod
    def from_messages(
        cls,
        messages: pd.DataFrame,
        embedder: Embedder,
        max_post_count: int = MAX_LABELED_POST_COUNT,
    ) -> Self:
        """Encode a bounded sample, chosen by hash so that it changes little as messages arrive."""
        posts, _ = build_unique_posts(add_normalized_text(messages))
        order = np.argsort([zlib.crc32(text.encode()) for text in posts.texts], kind="stable")
        is_labeled = posts.events[order] != UNLABELED
        rows = [
            order[is_labeled][:max_post_count],
            order[~is_labeled][: min(max_post_count, MAX_UNLABELED_POST_COUNT)],
        ]
        posts = posts[np.sort(np.concatenate(rows))]
        texts = list(posts.texts)
        return cls(posts, embed_with_cache(embedder, texts) if texts else np.empty((0, 0)))

    def __len__(self) -> int:
        return len(self.posts)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.posts[rows], self.vectors[rows])

    def select_labeled(self) -> Self:
        """Return the posts that have a label."""
        return self[np.flatnonzero(self.posts.events != UNLABELED)]

    def select_unlabeled(self) -> Self:
        """Return the posts that have none."""
        return self[np.flatnonzero(self.posts.events == UNLABELED)]

    def select_half_of_events(self) -> Self:
        """Return the posts of every second event, and those that have no label."""
        events = self.posts.events
        return self[np.flatnonzero((events == UNLABELED) | (events % 2 == 0))]

    def count_events(self) -> int:
        """Return the number of labeled events that have at least two posts."""
        return count_events(self.posts.events)

    def sample_posts(self, count: int, rng: np.random.Generator) -> Self:
        """Return up to `count` posts, at random."""
        return self[rng.permutation(len(self))[:count]]

    def build_graph(self) -> PostGraph:
        """Build the graph as detection does, with some vectors interpolated."""
        lexical = LexicalSimilarity(self.posts)
        kernel = lexical.compute_kernel()
        vectors, _ = embed_with_landmarks(self.vectors.__getitem__, kernel, DetectionConfig())
        return build_graph(self.posts, vectors, lexical)

    def append_posts(self, other: Self, rng: np.random.Generator) -> Self:
        """Append `other`, with times sampled from this dataset's."""
        added = replace(other.posts, times=rng.choice(self.posts.times, len(other)))
        vectors = np.concatenate([self.vectors, other.vectors])
        return replace(self, posts=self.posts + added, vectors=vectors)

    def iterate_blocks(self) -> Iterator[tuple[PostGraph, np.ndarray]]:
        """Yield all posts once, in deterministic blocks ordered by time."""
        order = argsort_by_time(self.posts, np.random.default_rng(0))
        for rows in np.array_split(order, ceil(len(order) / VALIDATION_BLOCK_SIZE)):
            yield self[rows].build_graph(), self.posts.events[rows]
