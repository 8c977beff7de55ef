"""Train a whole detector on labeled files that may be pooled, such as public data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import PositiveInt, ValidationError
from scipy.special import expit, logit

from fedevent.clustering.clusterers import UNASSIGNED, cluster_links
from fedevent.clustering.profiles import Profiles, sample_representatives
from fedevent.clustering.refinement import refine_clusters
from fedevent.common.detection_config import DetectionConfig
from fedevent.common.settings import Settings, parse_settings
from fedevent.common.train_config import TrainConfig
from fedevent.data.posts import UNLABELED
from fedevent.detection.link_detector import LinkDetector
from fedevent.detection.matcher import describe_profile_pairs
from fedevent.embedders.landmarks import embed_with_landmarks
from fedevent.embedders.nuisance_projection import NuisanceProjection
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.errors import FedEventError, format_validation_error
from fedevent.features.cluster_features import Candidates, describe_unassigned_posts
from fedevent.features.graph import LexicalSimilarity, PostGraph, build_graph
from fedevent.features.views import PostLinks, PostViews
from fedevent.models.link_gat import LinkGAT
from fedevent.models.scorer import Scorer
from fedevent.training.link_trainer import LinkBatch, train_link_model
from fedevent.training.loop import seed_generators
from fedevent.training.scorer_trainer import (
    ExampleSet,
    ScorerTrainConfig,
    compute_membership_targets,
    compute_pair_targets,
    compute_singleton_targets,
    train_scorer,
)
from fedevent.training.stream_sampler import SampledBlock, StreamSampler, StreamSource

_DETECTION = DetectionConfig()


class PooledTrainConfig(Settings):
    """The hyperparameters of `fedevent train`."""

    links: TrainConfig = TrainConfig(
        blocks=500, steps=8000, learning_rate=0.02, rows_per_step=32, attention_interval=4
    )
    max_link_block_size: PositiveInt = 700
    scorer: ScorerTrainConfig = ScorerTrainConfig()
    scorer_block_counts: tuple[PositiveInt, ...] = (50, 130, 700)  # in each iteration
    max_scorer_block_size: PositiveInt = 1500
    profile_block_count: PositiveInt = 400

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> Self:
        """Parse `NAME=VALUE` strings, such as `links.steps=1000`."""
        try:
            return cls.from_settings(parse_settings(overrides))
        except ValidationError as error:
            names = ", ".join(cls.list_setting_names())
            raise FedEventError(
                f"{format_validation_error(error)}. The settings are: {names}."
            ) from error


def train_pooled_detector(
    sources: Sequence[StreamSource],
    embedder: str,
    relevance: RelevanceHead,
    nuisance: NuisanceProjection,
    config: PooledTrainConfig,
    seed: int,
) -> LinkDetector:
    """Train the link GAT, and then the scorers on its clusters of other blocks."""
    sampler = StreamSampler(sources, seed_generators(seed))
    network = train_link_network(sampler, config)
    pair_sets, membership_sets, singletons = collect_scorer_examples(network, sampler, config)
    return LinkDetector(
        network,
        embedder,
        pair_scorer=train_scorer(pair_sets, config.scorer),
        membership_scorer=train_scorer(membership_sets, config.scorer),
        singleton_scorer=train_scorer([singletons], _shorten_training(config.scorer))
        if singletons.targets
        else None,
        relevance=relevance,
        nuisance=nuisance,
    )


def train_link_network(sampler: StreamSampler, config: PooledTrainConfig) -> LinkGAT:
    batches: list[LinkBatch] = []
    while len(batches) < config.links.blocks:
        block = sampler.sample_block(config.max_link_block_size)
        batch = LinkBatch.from_labels(_build_block_graph(block)[0], block.posts.events)
        if batch.targets.any() and not batch.has_dominant_event():
            batches.append(batch)
    train_link_model(network := LinkGAT(), batches, config.links, sampler.rng)
    return network


def collect_scorer_examples(
    network: LinkGAT, sampler: StreamSampler, config: PooledTrainConfig
) -> tuple[list[ExampleSet], list[ExampleSet], ExampleSet]:
    """Return the examples of the pair scorer, the membership scorer and the singleton scorer.

    The first iteration follows noisy targets. Each later one follows scorers trained on the one
    before, so that they learn to recover from their own errors (DAgger; Ross et al., 2011).
    """
    interim = _shorten_training(config.scorer)
    pair_sets, membership_sets = list[ExampleSet](), list[ExampleSet]()
    for block_count in config.scorer_block_counts:
        scorers = [
            train_scorer(sets[-1:], interim) if sets else None
            for sets in (pair_sets, membership_sets)
        ]
        pair_sets.append(ExampleSet())
        membership_sets.append(ExampleSet())
        singletons = ExampleSet()
        for _ in range(block_count):
            block = sampler.sample_block(config.max_scorer_block_size)
            record_refinement(
                block, network, scorers, pair_sets[-1], membership_sets[-1], sampler.rng, singletons
            )
    profile_pairs = ExampleSet()
    for _ in range(config.profile_block_count):
        record_profile_pairs(sampler, profile_pairs)
    return [*pair_sets[-2:], profile_pairs], membership_sets[-2:], singletons


def _shorten_training(config: ScorerTrainConfig) -> ScorerTrainConfig:
    return replace(config, steps=max(1, config.steps // 4))


def _build_block_graph(block: SampledBlock) -> tuple[PostGraph, np.ndarray]:
    lexical = LexicalSimilarity(block.posts)
    vectors, _ = embed_with_landmarks(
        block.vectors.__getitem__, lexical.compute_kernel(), _DETECTION
    )
    return build_graph(block.posts, vectors, lexical), vectors


def record_refinement(
    block: SampledBlock,
    network: LinkGAT,
    scorers: Sequence[Scorer | None],
    pair_examples: ExampleSet,
    membership_examples: ExampleSet,
    rng: np.random.Generator,
    singleton_examples: ExampleSet | None = None,
) -> PostGraph:
    """Detect with random thresholds, record each candidate and its target, and return the graph."""
    graph, vectors = _build_block_graph(block)
    probabilities = network.predict_probabilities(graph).numpy()
    if rng.random() < 0.5:  # clients' link GATs are calibrated differently
        scale, shift = rng.uniform(0.7, 1.4), rng.normal(0.3, 0.7)
        probabilities = expit(scale * logit(probabilities) + shift)
    posts, events = block.posts, block.posts.events
    if rng.random() < 0.08:  # a client's link GAT may know of events that the text does not show
        events = rng.permutation(events) if rng.random() < 0.6 else events
        is_same_event = (events[:, None] == events) & (events != UNLABELED)
        probabilities += np.float32(rng.uniform(0.7, 0.98)) * (is_same_event - probabilities)
    views = PostViews.from_posts(
        posts, vectors, block.reference_vector, block.relevance, graph.post_rows
    )
    links = PostLinks.from_graph(graph, probabilities, _DETECTION.smoother_ridge)

    def predict_probabilities(
        scorer: Scorer | None, pairs: Candidates, targets: np.ndarray
    ) -> np.ndarray:
        if scorer:
            return scorer.predict_probabilities(pairs.features)
        return targets + rng.normal(0, 0.2, len(targets))

    def score_pairs(pairs: Candidates, labels: np.ndarray) -> np.ndarray:
        targets = pair_examples.add_examples(
            pairs.features, *compute_pair_targets(pairs, labels, events)
        )
        return predict_probabilities(scorers[0], pairs, targets)

    def score_memberships(pairs: Candidates, labels: np.ndarray) -> np.ndarray:
        targets = membership_examples.add_examples(
            pairs.features, *compute_membership_targets(pairs, labels, events)
        )
        return predict_probabilities(scorers[1], pairs, targets)

    fragments = cluster_links(links.probabilities, rng.uniform(0.25, 0.65))
    config = replace(_DETECTION, refinement_rounds=2, match_threshold=rng.uniform(0.3, 0.55))
    labels, confidence = refine_clusters(
        views, links, fragments, score_pairs, score_memberships, config, rng.uniform(0.25, 0.5)
    )
    if singleton_examples is not None and labels.min() == UNASSIGNED < labels.max():
        pairs = describe_unassigned_posts(views, links, labels, confidence)
        singleton_examples.add_examples(pairs.features, *compute_singleton_targets(pairs, events))
    return graph


def record_profile_pairs(sampler: StreamSampler, examples: ExampleSet) -> None:
    """Record the pairs that tracking would score between consecutive periods."""
    block, clusters, is_new = sampler.sample_profiles(_DETECTION.profile_size)
    is_encoded = sampler.rng.random(len(clusters)) < sampler.rng.uniform(0.1, 2)
    rows, vector_rows = sample_representatives(
        clusters, block.posts.texts, is_encoded, _DETECTION.profile_size
    )
    profiles = Profiles(block.posts[rows], block.vectors[vector_rows], clusters[rows])
    pairs = describe_profile_pairs(
        profiles,
        is_new[rows],
        block.reference_vector,
        block.relevance[vector_rows],
        _DETECTION.candidate_count,
    )
    examples.add_examples(
        pairs.features, *compute_pair_targets(pairs, profiles.clusters, profiles.posts.events)
    )
