"""The default preset's `Client`: it trains a detector on one client's data."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from math import ceil
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from clients.base import BaseClient
from clients.config import ClientConfig
from clients.dataset import read_block_range
from fedevent.common.defaults import MIN_LABELED_EVENT_COUNT
from fedevent.common.run_config import Exchange, LinkRunConfig
from fedevent.common.train_config import ClientTrainConfig, ValidationConfig
from fedevent.data.posts import UNLABELED
from fedevent.data.timestamps import DAY
from fedevent.detection.link_detector import LinkDetector
from fedevent.embedders.centering import compute_reference_vector
from fedevent.embedders.output_adapter import OutputAdapter
from fedevent.embedders.registry import load_embedder
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.features.graph import PostGraph
from fedevent.federation.payloads import remove_proxy_outputs
from fedevent.federation.protocol import ClientMetadata, Payload, Stage, Upload
from fedevent.training import adapter_distillation
from fedevent.training.adapter_trainer import iterate_adapter_losses
from fedevent.training.client_sampler import ClientSampler
from fedevent.training.dataset import PostDataset
from fedevent.training.detector_model import DetectorModel
from fedevent.training.detector_trainer import (
    collect_examples,
    iterate_distillation_losses,
    iterate_task_losses,
    sum_losses,
)
from fedevent.training.link_spec import LinkSpec
from fedevent.training.loop import run_training_loop
from fedevent.training.regularizers import Regularizer
from fedevent.training.sampling import MAX_BLOCK_SIZE
from fedevent.training.splits import hold_out_hashed_events
from fedevent.training.stream_sampler import StreamSource
from fedevent.training.validation import compute_validation_score

type Split = Literal["all", "training", "validation"]


class LinkClient(BaseClient):
    """Implements `LinkModelClient`, which documents the methods.

    The link GAT and the scorers train on vectors without the adapter, which has seen the labels.
    """

    _validation_dataset: PostDataset | None = None

    @property
    def run_config(self) -> LinkRunConfig:
        return cast(LinkRunConfig, self.config.method)

    @cached_property
    def spec(self) -> LinkSpec:
        return LinkSpec(self.run_config, self._count_shared_features())

    @property
    def dataset(self) -> PostDataset:
        """This round's posts that have an event or are chatter."""
        return self._load_training_dataset(self.config)

    def get_metadata(self) -> ClientMetadata:
        metadata = super().get_metadata()
        return metadata.model_copy(update={"num_features": self._count_shared_features()})

    def count_training_data(self) -> tuple[int, int]:
        datasets = self._load_labeled_datasets()
        post_count = sum(int((dataset.posts.events != UNLABELED).sum()) for dataset in datasets)
        return post_count, sum(dataset.count_events() for dataset in datasets)

    def sample_labeled_graphs(self, graph_count: int) -> list[tuple[PostGraph, Tensor]]:
        sampler = self._build_sampler(use_augmentation=False)
        blocks = (sampler.sample_block(MAX_BLOCK_SIZE) for _ in range(graph_count))
        return [
            (
                PostDataset(block.posts, block.vectors).build_graph(),
                torch.tensor(block.posts.events),
            )
            for block in blocks
        ]

    def train_model(
        self, model: DetectorModel, regularizer: Regularizer | None = None
    ) -> float | None:
        """On block 0, take this round's part of `shared.steps`, at a linearly decaying rate."""
        if not (datasets := self._load_labeled_datasets()):
            return None
        run_config, round_count = self.run_config, self.run_config.rounds
        config = run_config.incremental
        if not self.request.block:
            config = self._scale_to_data(run_config.shared).scale_steps(1 / round_count)
            progress = (min(self.request.round, round_count) - 1) / round_count
            config = replace(config, learning_rate=config.learning_rate * (1 - progress))
        sampler = self._build_sampler(config.use_augmentation)
        losses = iterate_task_losses(model, sampler, config)
        other_rates: dict[nn.Module, float] = {}
        if model.adapter and (datasets := self._prepare_adapter_datasets(datasets)):
            step_count = self._count_adapter_steps(datasets) / round_count
            adapter_losses = iterate_adapter_losses(
                model.adapter, datasets, run_config.lora, self.rng
            )
            losses = sum_losses(losses, _spread_losses(adapter_losses, step_count / config.steps))
            # The rate decays both within and between rounds, so it starts twice as high.
            relative_rate = 2 * config.learning_rate / run_config.shared.learning_rate
            other_rates = {model.adapter: relative_rate * run_config.lora.learning_rate}
        return _train_detector(
            model,
            losses,
            config,
            other_rates,
            proximal_mu=self.request.proximal_mu,
            regularizer=regularizer,
        )

    def refine_model(self, model: DetectorModel, teacher: DetectorModel) -> float | None:
        event_count = self.dataset.count_events()
        half_weight_count = self.run_config.supervision.half_weight_events
        label_weight = event_count**2 / (event_count**2 + half_weight_count**2)
        return self._train_on_targets(model, teacher, label_weight)

    def distill_model(
        self, student: DetectorModel, teacher: DetectorModel, config: ClientTrainConfig
    ) -> float | None:
        config = config if self.request.block else self._scale_to_data(config)
        sampler = self._build_sampler(config.use_augmentation)
        examples = collect_examples(teacher, sampler, config.blocks)
        losses = iterate_distillation_losses(student, [teacher], [1], examples, config, self.rng)
        return _train_detector(student, losses, config)

    def finetune_model(self, model: DetectorModel, *, self_distill: bool) -> float | None:
        if self_distill:
            return self.refine_model(model, deepcopy(model))
        return self._train_on_targets(model)

    def train_adapter(self) -> OutputAdapter | None:
        datasets = self._prepare_adapter_datasets([self._load_dataset(self.config, 0, "all")])
        if not (datasets and self.run_config.adapter_steps):
            return None
        lora = self.run_config.lora
        adapter = OutputAdapter.initialize_adapter(datasets[0].vectors.shape[1], lora.rank)
        run_training_loop(
            adapter,
            iterate_adapter_losses(adapter, datasets, lora, self.rng),
            steps=self._count_adapter_steps(datasets),
            learning_rate=lora.learning_rate,
        )
        return adapter

    def compute_proxy_outputs(self, adapter: OutputAdapter) -> Tensor:
        return adapter_distillation.compute_outputs(adapter, self._embed_proxy())

    def distill_adapter(self, proxy_outputs: Tensor) -> OutputAdapter:
        lora = self.run_config.lora
        return adapter_distillation.distill_adapter(proxy_outputs, self._embed_proxy(), lora)

    def hold_out_events(self) -> None:
        dataset = self._load_dataset(self.config, 0, "validation")
        if dataset.count_events() >= MIN_LABELED_EVENT_COUNT:
            self._validation_dataset = dataset

    def is_regression(self, model: DetectorModel) -> bool:
        if not (self._validation_dataset and self.config.model_directory.exists()):
            return False
        saved = LinkDetector.load_model(self.config.model_directory)
        score = compute_validation_score(model.update_detector(saved), self._validation_dataset)
        return score < compute_validation_score(saved, self._validation_dataset)

    def load_model(self) -> DetectorModel | None:
        if not self.config.model_directory.exists():
            return None
        model = DetectorModel(LinkDetector.load_model(self.config.model_directory))
        return model if self.spec.is_compatible(model) else None

    def save_model(self, model: DetectorModel, adapter: OutputAdapter | None = None) -> None:
        detector = model.update_detector(self._initial_detector)
        head = _fit_relevance_head(self._load_dataset(self.config, 0, "all"), detector)
        detector = replace(detector, relevance=head, adapter=adapter or detector.adapter)
        detector.save_model(self.config.model_directory)

    @cached_property
    def _initial_detector(self) -> LinkDetector:
        return self.spec.build_initial_detector(self.config.embedder)

    def _privatize_upload(self, upload: Upload, download: Payload, epsilon: float) -> Upload | None:
        """Proxy outputs have no guarantee, so only the weights are an update of `download`."""
        upload = replace(upload, payload=remove_proxy_outputs(upload.payload))
        return super()._privatize_upload(upload, remove_proxy_outputs(download), epsilon)

    def _train_on_targets(
        self, model: DetectorModel, teacher: DetectorModel | None = None, label_weight: float = 1
    ) -> float | None:
        if self.dataset.count_events() < MIN_LABELED_EVENT_COUNT:
            return None
        config = self._select_train_config()
        sampler = self._build_sampler(config.use_augmentation)
        losses = iterate_task_losses(model, sampler, config, teacher, label_weight)
        return _train_detector(model, losses, config)

    def _select_train_config(self) -> ClientTrainConfig:
        config, stage = self.run_config, self.request.stage
        if self.request.block:
            return config.incremental
        if stage is Stage.PRETRAIN:
            return self._scale_to_data(config.pretrain)
        is_final = stage in (Stage.MAINTAIN, Stage.LOAD_GLOBAL)
        return self._scale_to_data(config.specialize if is_final else config.refine)

    def _scale_to_data(self, config: ClientTrainConfig) -> ClientTrainConfig:
        """A private model's rate falls too: a few steps at the full rate would only add noise."""
        if self.request.stage is Stage.TRAIN_GLOBAL:
            return config.scale_steps(self._compute_data_ratio(self._load_labeled_datasets()))
        ratio = self._compute_data_ratio([self.dataset])
        return replace(config.scale_steps(ratio), learning_rate=ratio * config.learning_rate)

    def _compute_data_ratio(self, datasets: list[PostDataset]) -> float:
        """Return the fraction of the configured steps that these datasets get, up to 1 each."""
        full_size = self.run_config.supervision.full_training_posts
        return sum(min(1, len(dataset) / full_size) for dataset in datasets)

    def _count_adapter_steps(self, datasets: list[PostDataset]) -> int:
        return ceil(self.run_config.adapter_steps * self._compute_data_ratio(datasets))

    def _count_shared_features(self) -> int:
        """Return the embedding dimension if the adapter's weights are shared, and otherwise 0."""
        if not (self.run_config.exchange is Exchange.WEIGHTS and self.run_config.adapter_steps):
            return 0
        return len(compute_reference_vector(load_embedder(self.config.embedder)))

    def _embed_proxy(self) -> np.ndarray:
        return self.spec.embed_proxy(self.config.embedder)

    def _prepare_adapter_datasets(self, datasets: list[PostDataset]) -> list[PostDataset]:
        """Return the datasets that have enough events, with the vectors that an adapter gets."""
        project = self._initial_detector.nuisance.project_embeddings
        return [
            replace(dataset, vectors=project(dataset.vectors))
            for dataset in datasets
            if dataset.count_events() >= self.run_config.lora.min_events
        ]

    def _build_sampler(self, use_augmentation: bool) -> ClientSampler:
        """Sample from this client's dataset and, for a shared model, from any pooled ones."""
        clients = [self.config]
        if self.request.stage is Stage.TRAIN_GLOBAL:
            clients += self.config.pooled_clients
        sources = [
            self._build_source(dataset, client.embedder)
            for client in clients
            if (dataset := self._load_training_dataset(client)).count_events()
            >= MIN_LABELED_EVENT_COUNT
        ]
        return ClientSampler(sources, self.rng, use_augmentation=use_augmentation)

    def _build_source(self, dataset: PostDataset, embedder: str) -> StreamSource:
        """The second head stands for the client's own, to which a stream's events are new.

        Only a model that will detect with that head trains with it: other clients have none.
        """
        detector = self.spec.build_initial_detector(embedder)
        own_head = detector.relevance
        if self.request.stage in (Stage.MAINTAIN, Stage.RETRAIN, Stage.LOAD_GLOBAL):
            own_head = _fit_relevance_head(dataset.select_half_of_events(), detector)
        return StreamSource(
            dataset,
            (np.nan_to_num(dataset.posts.times) // DAY).astype(int),
            dataset.select_unlabeled() or None,
            compute_reference_vector(load_embedder(embedder)),
            (detector.relevance, own_head),
            detector.nuisance,
        )

    def _load_labeled_datasets(self) -> list[PostDataset]:
        """Return the datasets of this client and any pooled ones that have enough events."""
        datasets = map(self._load_training_dataset, (self.config, *self.config.pooled_clients))
        return [d for d in datasets if d.count_events() >= MIN_LABELED_EVENT_COUNT]

    def _load_training_dataset(self, client: ClientConfig) -> PostDataset:
        """Return block 0, the blocks since the last maintenance, or every block to retrain."""
        block = self.request.block
        first_block = max(0, block - self.run_config.maintain_every + 1) if block else 0
        split: Split = "training" if self._validation_dataset else "all"
        return self._load_dataset(client, first_block, split)

    def _load_dataset(self, client: ClientConfig, first_block: int, split: Split) -> PostDataset:
        last_block = sys.maxsize if self.request.stage is Stage.RETRAIN else self.request.block
        mtime_ns, validation = client.data.stat().st_mtime_ns, self.run_config.validation
        return _build_dataset(client, mtime_ns, first_block, last_block, split, validation)


def _train_detector(
    model: DetectorModel,
    losses: Iterator[Tensor],
    config: ClientTrainConfig,
    other_rates: dict[nn.Module, float] | None = None,
    **options: Any,
) -> float | None:
    """`other_rates` and `options` are those of `run_training_loop`."""
    return run_training_loop(
        model,
        losses,
        steps=config.steps,
        learning_rate=config.link_rate_factor * config.learning_rate,
        other_rates={**dict.fromkeys(model.scorers, config.learning_rate), **(other_rates or {})},
        **options,
    )


def _fit_relevance_head(dataset: PostDataset, detector: LinkDetector) -> RelevanceHead:
    """Return the head of `detector` unless `dataset` has both events and chatter."""
    if dataset.count_events() and (dataset.posts.events == UNLABELED).any():
        return RelevanceHead.fit_head([(dataset.vectors, dataset.posts.events)])
    return detector.relevance


def _spread_losses(losses: Iterator[Tensor], rate: float) -> Iterator[Tensor]:
    """Yield one of `losses` at the fraction `rate` of the steps, and 0 at the others."""
    for step in count():
        yield next(losses) if ceil((step + 1) * rate) > ceil(step * rate) else torch.zeros(())


@lru_cache(maxsize=16)
def _build_dataset(
    client: ClientConfig,
    mtime_ns: int,  # part of the cache key
    first_block: int,
    last_block: int,
    split: Split,
    validation: ValidationConfig,
) -> PostDataset:
    """Return the posts that have an event, and those labeled as chatter, which are `UNLABELED`."""
    messages = read_block_range(client, first_block, last_block)
    messages = messages[messages["event"].notna() | messages["chatter"]]
    embedder = load_embedder(client.embedder)
    is_held_out = hold_out_hashed_events(messages["event"], validation.folds)
    if split == "validation":
        dataset = PostDataset.from_messages(messages[is_held_out], embedder, validation.max_posts)
        return dataset.select_labeled()
    messages = messages[~is_held_out] if split == "training" else messages
    dataset = PostDataset.from_messages(messages, embedder)
    # A text with two different events is also `UNLABELED`.
    chatter_texts = set(messages["normalized_text"][messages["chatter"]])
    is_chatter = np.array([text in chatter_texts for text in dataset.posts.texts], bool)
    return dataset[np.flatnonzero((dataset.posts.events != UNLABELED) | is_chatter)]
