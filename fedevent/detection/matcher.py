"""Score clusters against those of other blocks or windows, with the cluster-pair scorer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import pandas as pd

from fedevent.clustering.profiles import Profiles, rank_within_groups, sample_representatives
from fedevent.common.detection_config import DetectionConfig
from fedevent.data.posts import build_unique_posts
from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.centering import compute_reference_vector
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.features.cluster_features import Candidates, describe_cluster_pairs
from fedevent.features.views import PostViews
from fedevent.models.scorer import Scorer

PROFILE_COLUMNS = pd.Index(
    [
        *("text", "normalized_text", "language", "is_encoded", "time"),
        *("user", "mentions", "hashtags", "entities"),
    ]
)


@dataclass(frozen=True)
class ClusterMatcher:
    """Gives the probability that two clusters, from different graphs, are about one event."""

    scorer: Scorer
    relevance: RelevanceHead
    embedder: Embedder
    config: DetectionConfig
    project_embeddings: Callable[[np.ndarray], np.ndarray] = np.asarray

    def build_profiles(self, messages: pd.DataFrame, clusters: np.ndarray) -> Profiles:
        """Sample the clusters of at least one message with `PROFILE_COLUMNS`."""
        texts = messages["normalized_text"].to_numpy(object)
        rows, vector_rows = sample_representatives(
            clusters, texts, messages["is_encoded"].to_numpy(bool), self.config.profile_size
        )
        posts, post_indices = build_unique_posts(messages.iloc[rows].assign(event=None))
        posts = replace(posts[post_indices], languages=messages["language"].to_numpy(object)[rows])
        vectors = embed_with_cache(self.embedder, texts[vector_rows].tolist())
        return Profiles(posts, vectors, clusters[rows])

    def match_profiles(self, current: Profiles, recent: Sequence[Profiles]) -> pd.DataFrame:
        """Return the `cluster`, `other` and `probability` of near pairs, the most probable first.

        Each `cluster` is in `current`. Each `other` is there too, or in `recent`, which is ordered
        from the latest, and whose cluster numbers must differ from those of `current`.
        """
        past = self._merge_recent(recent)
        # Each call compares all of its clusters, so their number is bounded on both sides.
        chunk_count = ceil(len(current) / self.config.window_size)
        chunks = np.array_split(np.unique(current.clusters), chunk_count)
        parts = (current[np.flatnonzero(np.isin(current.clusters, chunk))] for chunk in chunks)
        scored = zip(*(self._score_pairs(part, past) for part in parts), strict=True)
        clusters, others, probabilities = map(np.concatenate, scored)
        order = np.argsort(-probabilities, kind="stable")
        return pd.DataFrame(
            {
                "cluster": clusters[order],
                "other": others[order],
                "probability": probabilities[order],
            }
        )

    def _merge_recent(self, recent: Sequence[Profiles]) -> list[Profiles]:
        """Keep the latest `profile_size` posts of each cluster, up to a few windows in all."""
        if not recent:
            return []
        past = Profiles.concatenate_profiles(recent)
        ranks = rank_within_groups(past.clusters)
        max_size = self.config.max_inactive_blocks * self.config.window_size
        return [past[np.flatnonzero(ranks < self.config.profile_size)[:max_size]]]

    def _score_pairs(self, current: Profiles, past: list[Profiles]) -> tuple[np.ndarray, ...]:
        profiles = Profiles.concatenate_profiles([current, *past])
        first, second, features = describe_profile_pairs(
            replace(profiles, vectors=self.project_embeddings(profiles.vectors)),
            np.arange(len(profiles)) < len(current),
            self.project_embeddings(compute_reference_vector(self.embedder)),
            self.relevance.score_embeddings(profiles.vectors),
            self.config.candidate_count,
        )
        clusters, others = np.r_[first, second], np.r_[second, first]
        probabilities = np.tile(self.scorer.predict_probabilities(features), 2)
        is_current = np.isin(clusters, current.clusters)
        return clusters[is_current], others[is_current], probabilities[is_current]


def select_matches(pairs: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return the most probable `other` above `threshold` of each `cluster`, as the index."""
    pairs = pairs[pairs["probability"] > threshold]
    return pairs.drop_duplicates("cluster").set_index("cluster")


def describe_profile_pairs(
    profiles: Profiles,
    is_new: np.ndarray,
    reference_vector: np.ndarray,
    relevance: np.ndarray,
    candidate_count: int,
) -> Candidates:
    """Return the near pairs with at least one new cluster, by the values of `profiles.clusters`.

    Two new clusters are paired only if neither is a singleton: their graph has scored those.
    """
    clusters, labels, sizes = np.unique(profiles.clusters, return_inverse=True, return_counts=True)
    is_new_cluster = np.bincount(labels, is_new) > 0
    is_new_event = is_new_cluster & (sizes > 1)
    is_allowed = (is_new_cluster != is_new_cluster[:, None]) | (
        is_new_event & is_new_event[:, None]
    )
    views = PostViews.from_posts(profiles.posts, profiles.vectors, reference_vector, relevance)
    first, second, features = describe_cluster_pairs(
        views, None, labels, candidate_count, is_allowed
    )
    return Candidates(clusters[first], clusters[second], features)
