"""The default preset's detector: an embedder, the link GAT, and the scorers of its clusters."""

from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from safetensors.torch import save_file

from fedevent.clustering.clusterers import (
    UNASSIGNED,
    assign_singleton_labels,
    cluster_links,
    convert_to_distances,
)
from fedevent.clustering.profiles import Profiles
from fedevent.clustering.refinement import add_singleton_events, refine_clusters
from fedevent.common.defaults import GLOBAL_MODEL, MEMBERSHIP, ClustererKind
from fedevent.common.detection_config import DetectionConfig
from fedevent.common.memory import release_memory
from fedevent.common.state_dicts import load_model_file
from fedevent.data.language_id import identify_languages
from fedevent.data.posts import Posts, build_unique_posts
from fedevent.detection.manifest import ModelManifest, read_manifest, stage_model
from fedevent.detection.matcher import ClusterMatcher, select_matches
from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.centering import compute_reference_vector
from fedevent.embedders.landmarks import embed_with_landmarks
from fedevent.embedders.names import is_same_embedder
from fedevent.embedders.nuisance_projection import NuisanceProjection
from fedevent.embedders.output_adapter import OutputAdapter
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.features.graph import LexicalSimilarity, build_graph
from fedevent.features.views import PostLinks, PostViews
from fedevent.models.link_gat import LinkGAT
from fedevent.models.scorer import Scorer

LINK_FILE = "link.safetensors"
PAIR_SCORER_FILE = "pair_scorer.safetensors"
MEMBERSHIP_SCORER_FILE = "membership_scorer.safetensors"
SINGLETON_SCORER_FILE = "singleton_scorer.safetensors"
RELEVANCE_FILE = "relevance.safetensors"
NUISANCE_FILE = "nuisance.safetensors"
ADAPTER_WEIGHTS_FILE = "output_adapter.safetensors"
WEIGHT_FILES = (
    LINK_FILE,
    PAIR_SCORER_FILE,
    MEMBERSHIP_SCORER_FILE,
    SINGLETON_SCORER_FILE,
    RELEVANCE_FILE,
    NUISANCE_FILE,
    ADAPTER_WEIGHTS_FILE,
)

# The shipped pair scorer did not train on these models' link GATs, and merges too readily on them.
_FORMAT_1_CONFIG = DetectionConfig(match_threshold=0.6)


def read_shipped_pair_scorer() -> Scorer:
    return Scorer.read_scorer(GLOBAL_MODEL / PAIR_SCORER_FILE)


def _read_shipped_membership_scorer() -> Scorer:
    return Scorer.read_scorer(GLOBAL_MODEL / MEMBERSHIP_SCORER_FILE)


@dataclass(frozen=True)
class LinkDetector:
    """Implements `BlockDetector`.

    Attributes:
        network: Gives the probability that two posts are about one event.
        embedder: A name that `load_embedder` accepts.
        clusterer: Forms the initial clusters from those probabilities.
        pair_scorer: Gives the probability that two clusters are about one event.
        membership_scorer: Gives the probability that a post is about a cluster's event.
        relevance, nuisance, adapter: Fitted to the embedder's vectors. By default they do nothing.
        singleton_scorer: Gives the probability that a post in no cluster reports a small event.
        membership_threshold: The probability that a post needs. It is not saved.
    """

    network: LinkGAT
    embedder: str
    clusterer: ClustererKind = ClustererKind.AVERAGE
    config: DetectionConfig = field(default_factory=DetectionConfig)
    pair_scorer: Scorer = field(default_factory=read_shipped_pair_scorer)
    membership_scorer: Scorer = field(default_factory=_read_shipped_membership_scorer)
    relevance: RelevanceHead = field(default_factory=RelevanceHead)
    nuisance: NuisanceProjection = field(default_factory=NuisanceProjection)
    adapter: OutputAdapter = field(default_factory=OutputAdapter)
    singleton_scorer: Scorer | None = None
    membership_threshold: float = MEMBERSHIP

    @classmethod
    def load_model(cls, model_directory: Path = GLOBAL_MODEL) -> Self:
        """Open a saved model: by default, the shipped one. Format 1 gets the shipped scorers."""
        manifest = read_manifest(model_directory)
        has_scorers = manifest.format > 1
        scorer_directory = model_directory if has_scorers else GLOBAL_MODEL
        singleton_path = scorer_directory / SINGLETON_SCORER_FILE
        return cls(
            load_model_file(LinkGAT(), model_directory / LINK_FILE),
            manifest.embedder,
            manifest.clusterer,
            manifest.detection if has_scorers else _FORMAT_1_CONFIG,
            Scorer.read_scorer(scorer_directory / PAIR_SCORER_FILE),
            Scorer.read_scorer(scorer_directory / MEMBERSHIP_SCORER_FILE),
            RelevanceHead.read_head(model_directory / RELEVANCE_FILE)
            if has_scorers
            else RelevanceHead(),
            NuisanceProjection.read_projection(model_directory / NUISANCE_FILE),
            OutputAdapter.read_adapter(model_directory / ADAPTER_WEIGHTS_FILE),
            Scorer.read_scorer(singleton_path) if singleton_path.exists() else None,
        )

    def save_model(self, model_directory: Path) -> None:
        manifest = ModelManifest(
            embedder=self.embedder, clusterer=self.clusterer, detection=self.config
        )
        with stage_model(model_directory, manifest) as staging_directory:
            save_file(self.network.state_dict(), staging_directory / LINK_FILE)
            self.pair_scorer.write_scorer(staging_directory / PAIR_SCORER_FILE)
            self.membership_scorer.write_scorer(staging_directory / MEMBERSHIP_SCORER_FILE)
            if self.singleton_scorer:
                self.singleton_scorer.write_scorer(staging_directory / SINGLETON_SCORER_FILE)
            self.relevance.write_head(staging_directory / RELEVANCE_FILE)
            self.nuisance.write_projection(staging_directory / NUISANCE_FILE)
            self.adapter.write_adapter(staging_directory / ADAPTER_WEIGHTS_FILE)

    def replace_options(self, clusterer: ClustererKind | None, membership_threshold: float) -> Self:
        clusterer = clusterer or self.clusterer
        return replace(self, clusterer=clusterer, membership_threshold=membership_threshold)

    def replace_embedder(self, embedder: str) -> Self:
        """Also drop what was fitted to the current embedder."""
        if is_same_embedder(self.embedder, embedder):
            return self
        return replace(
            self,
            embedder=embedder,
            relevance=RelevanceHead(),
            nuisance=NuisanceProjection(),
            adapter=OutputAdapter(),
        )

    def build_matcher(self, embedder: Embedder) -> ClusterMatcher:
        return ClusterMatcher(
            self.pair_scorer, self.relevance, embedder, self.config, self.project_embeddings
        )

    def project_embeddings(self, vectors: np.ndarray) -> np.ndarray:
        """Map the embedder's (..., D) `vectors` to those whose cosines detection uses."""
        return self.adapter.project_embeddings(self.nuisance.project_embeddings(vectors))

    def cluster_block(self, block: pd.DataFrame, embedder: Embedder) -> pd.DataFrame:
        """Copies of a text are one post, so they share an event but are no evidence of one."""
        posts, post_indices = build_unique_posts(block.assign(event=None))
        posts = replace(posts, languages=identify_languages(posts.texts.tolist()))
        labels, confidence = np.full(len(posts), UNASSIGNED), np.zeros(len(posts))
        is_encoded = np.zeros(len(posts), bool)
        order = np.argsort(posts.times, kind="stable")
        windows = np.array_split(order, ceil(len(posts) / self.config.window_size))
        for rows in map(np.sort, windows):
            found, confidence[rows], is_encoded[rows] = self._cluster_window(posts[rows], embedder)
            labels[rows] = np.where(found == UNASSIGNED, UNASSIGNED, found + labels.max() + 1)
        block = block.assign(
            language=posts.languages[post_indices], is_encoded=is_encoded[post_indices]
        )
        labels = labels[post_indices]
        if len(windows) > 1:
            is_in_windows = [np.isin(post_indices, rows) for rows in windows]
            labels = self._join_windows(block, labels, is_in_windows, embedder)
        return block[["normalized_text", "language", "is_encoded"]].assign(
            cluster=assign_singleton_labels(labels),
            confidence=confidence[post_indices],
            is_event=labels != UNASSIGNED,
        )

    def compute_distances(self, block: pd.DataFrame, embedder: Embedder) -> np.ndarray:
        posts, post_indices = build_unique_posts(block)
        _, links, _ = self._link_posts(posts, embedder)
        return convert_to_distances(links.probabilities)[np.ix_(post_indices, post_indices)]

    def _cluster_window(self, posts: Posts, embedder: Embedder) -> tuple[np.ndarray, ...]:
        """Return each post's label and confidence, and whether it was encoded."""
        release_memory()
        views, links, is_encoded = self._link_posts(posts, embedder)
        labels, confidence = refine_clusters(
            views,
            links,
            cluster_links(links.probabilities, self.config.link_threshold, self.clusterer),
            lambda pairs, _: self.pair_scorer.predict_probabilities(pairs.features),
            lambda pairs, _: self.membership_scorer.predict_probabilities(pairs.features),
            self.config,
            self.membership_threshold,
        )
        if scorer := self.singleton_scorer:
            labels, confidence = add_singleton_events(
                views,
                links,
                labels,
                confidence,
                lambda posts, _: scorer.predict_probabilities(posts.features),
                max(self.config.match_threshold, self.membership_threshold),
            )
        return labels, confidence, is_encoded

    def _link_posts(
        self, posts: Posts, embedder: Embedder
    ) -> tuple[PostViews, PostLinks, np.ndarray]:
        lexical = LexicalSimilarity(posts)
        vectors, is_encoded = embed_with_landmarks(
            lambda rows: embed_with_cache(embedder, posts.texts[rows].tolist()),
            lexical.compute_kernel(),
            self.config,
        )
        relevance = self.relevance.score_embeddings(vectors)
        vectors = self.project_embeddings(vectors)
        reference_vector = self.project_embeddings(compute_reference_vector(embedder))
        graph = build_graph(posts, vectors, lexical, self.config.neighbor_count)
        del lexical  # frees two (N, N) matrices
        probabilities = self.network.predict_probabilities(graph).numpy()
        views = PostViews.from_posts(posts, vectors, reference_vector, relevance, graph.post_rows)
        return (
            views,
            PostLinks.from_graph(graph, probabilities, self.config.smoother_ridge),
            is_encoded,
        )

    def _join_windows(
        self, block: pd.DataFrame, labels: np.ndarray, windows: list[np.ndarray], embedder: Embedder
    ) -> np.ndarray:
        """Give each window's clusters the labels of those that they match in earlier windows."""
        matcher, recent = self.build_matcher(embedder), list[Profiles]()
        for is_in_window in windows:
            if not len(rows := np.flatnonzero(is_in_window & (labels != UNASSIGNED))):
                continue
            current = matcher.build_profiles(block.iloc[rows], labels[rows])
            pairs = matcher.match_profiles(current, recent)
            pairs = pairs[~pairs["other"].isin(current.clusters)]
            matches = select_matches(pairs, self.config.match_threshold)["other"]
            targets = np.arange(labels.max() + 1)
            targets[matches.index] = matches
            labels[rows] = targets[labels[rows]]
            current = replace(current, clusters=targets[current.clusters])
            recent = [current, *recent][: self.config.max_inactive_blocks]
        return labels
