"""The default preset's `ModelSpec`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import squareform
from torch import Tensor

from fedevent.common.run_config import LinkRunConfig
from fedevent.common.state_dicts import load_checked_state_dict
from fedevent.common.train_config import TrainConfig
from fedevent.detection.link_detector import LinkDetector
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.output_adapter import OutputAdapter
from fedevent.embedders.registry import load_embedder
from fedevent.features.graph import PostGraph, build_graph
from fedevent.models.link_gat import LinkGAT
from fedevent.training.adapter_distillation import read_proxy_texts
from fedevent.training.detector_model import DetectorModel
from fedevent.training.detector_trainer import (
    Examples,
    copy_scorer_members,
    count_examples,
    iterate_distillation_losses,
)
from fedevent.training.link_trainer import LinkBatch, train_link_model
from fedevent.training.loop import run_training_loop
from fedevent.training.stream_sampler import SampledBlock
from fedevent.training.synthetic import generate_synthetic_blocks


class LinkSpec:
    """Builds and distills `DetectorModel`s, which have an adapter if `feature_count` is not 0."""

    def __init__(self, config: LinkRunConfig, feature_count: int = 0) -> None:
        self.config, self.feature_count = config, feature_count

    @cached_property
    def _initial_detector(self) -> LinkDetector:
        return LinkDetector.load_model(self.config.initial_model_directory)

    def build_initial_detector(self, embedder: str) -> LinkDetector:
        """Return the run's `initial_model`, with this embedder and the run's settings."""
        detector = self._initial_detector.replace_embedder(embedder)
        return replace(detector, clusterer=self.config.clusterer, config=self.config.detection)

    def embed_proxy(self, embedder: str) -> np.ndarray:
        """Return the vectors of the proxy corpus, as an adapter on `embedder` receives them."""
        texts = read_proxy_texts()[: self.config.lora.proxy_size]
        vectors = embed_with_cache(load_embedder(embedder), texts)
        return self.build_initial_detector(embedder).nuisance.project_embeddings(vectors)

    def build_model(self, weights: Mapping[str, Tensor] | None = None) -> DetectorModel:
        adapter = None
        if self.feature_count:
            adapter = OutputAdapter.initialize_adapter(self.feature_count, self.config.lora.rank)
        model = DetectorModel(self._initial_detector, adapter)
        return load_checked_state_dict(model, weights, "the federation") if weights else model

    def initialize_model(self, rng: np.random.Generator) -> DetectorModel:
        return self.build_model()

    def is_compatible(self, model: DetectorModel) -> bool:
        """Return whether the scorers of `model` read the features that this run's do."""
        detector = self._initial_detector
        expected = detector.pair_scorer.feature_names, detector.membership_scorer.feature_names
        return tuple(scorer.feature_names for scorer in model.scorers) == expected

    def save_model(self, model: DetectorModel, embedder: str, model_directory: Path) -> None:
        model.update_detector(self.build_initial_detector(embedder)).save_model(model_directory)

    def generate_proxy_graphs(self, graph_count: int, rng: np.random.Generator) -> list[PostGraph]:
        return [build_graph(*block) for block in generate_synthetic_blocks(graph_count, rng)]

    def predict_outputs(self, model: LinkGAT, graph: PostGraph) -> Tensor:
        return model.predict_probabilities(graph)

    def average_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(outputs)).logit(eps=1e-6).mean(dim=0).sigmoid()

    def embed_pairs(self, model: LinkGAT, graph: PostGraph, rows: Tensor) -> Tensor:
        hidden = model.embed_pairs(graph, model.propagate_embeddings(graph), rows, slice(None))
        return hidden[:, :, rows].permute(1, 2, 0).cpu()

    def score_pairs(self, model: LinkGAT, graph: PostGraph, rows: Tensor) -> Tensor:
        return model.predict_probabilities(graph)[rows][:, rows]

    def distill_model(
        self,
        student: LinkGAT,
        graphs: Sequence[PostGraph],
        targets: Sequence[Tensor],
        config: TrainConfig,
        rng: np.random.Generator,
    ) -> float | None:
        batches = [
            LinkBatch(graph, target.clamp(0, 1))
            for graph, target in zip(graphs, targets, strict=True)
        ]
        return train_link_model(student, batches, config, rng)

    def distill_ensemble(
        self,
        student: DetectorModel,
        teachers: Sequence[DetectorModel],
        weights: Sequence[float],
        config: TrainConfig,
        rng: np.random.Generator,
    ) -> None:
        """Train the link GAT and the scorers of `student` on the teachers' mean probabilities."""
        copy_scorer_members(student, teachers, weights)
        examples = self.generate_proxy_examples(student, config.blocks, rng)
        losses = iterate_distillation_losses(student, teachers, weights, examples, config, rng)
        run_training_loop(student, losses, steps=config.steps, learning_rate=config.learning_rate)

    def generate_proxy_examples(
        self, model: DetectorModel, graph_count: int, rng: np.random.Generator
    ) -> Examples:
        """Return the decisions that `model` faces in synthetic blocks with chatter."""
        examples = Examples()
        for posts, vectors in generate_synthetic_blocks(graph_count, rng, add_chatter=True):
            origin, relevance = np.zeros_like(vectors[0]), np.zeros(len(posts), np.float32)
            examples.record_block(model, SampledBlock(posts, vectors, origin, relevance), rng)
        return examples

    def score_models(
        self, models: Sequence[DetectorModel], graph_count: int, rng: np.random.Generator
    ) -> list[float]:
        """Score each model by the worse of its link GAT and its membership scorer."""
        examples = self.generate_proxy_examples(self.build_model(), graph_count, rng)
        memberships = examples.memberships
        link_targets = np.concatenate([_get_pairs(batch.targets) for batch in examples.links])
        scores = []
        for model in models:
            links = [_get_pairs(model.predict_probabilities(b.graph)) for b in examples.links]
            score = compute_discrimination(link_targets, np.concatenate(links))
            if count_examples(memberships):
                outputs = map(model.membership_scorer.predict_probabilities, memberships.features)
                targets = np.concatenate(memberships.targets)
                score = min(score, compute_discrimination(targets, np.concatenate(list(outputs))))
            scores.append(score)
        return scores


def compute_discrimination(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean probability of positives minus that of negatives (Tjur, 2009), at least 0.

    A model that was fine-tuned on shuffled labels may still rank well, but its probabilities
    approach the base rate.
    """
    positive, negative = (
        probabilities @ weights / max(weights.sum(), 1) for weights in (targets, 1 - targets)
    )
    return max(0.0, float(np.nan_to_num(positive - negative)))


def _get_pairs(matrix: Tensor) -> np.ndarray:
    return squareform(matrix.numpy(), checks=False)
