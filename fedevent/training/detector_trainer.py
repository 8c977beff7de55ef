"""Train every part of a `DetectorModel` in one loop, on labels or on teachers' probabilities."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedevent.common.state_dicts import average_tensors
from fedevent.common.train_config import TrainConfig
from fedevent.data.posts import UNLABELED
from fedevent.models.scorer import MEMBER_COUNT, Scorer, stack_features
from fedevent.training.detector_model import DetectorModel
from fedevent.training.link_trainer import LinkBatch, iterate_link_losses
from fedevent.training.pooled_trainer import record_profile_pairs, record_refinement
from fedevent.training.sampling import MAX_BLOCK_SIZE
from fedevent.training.scorer_trainer import ExampleSet, ScorerTrainConfig, iterate_scorer_losses
from fedevent.training.stream_sampler import SampledBlock, StreamSampler

SCORER_BATCH_SIZE = 256
MAX_BLOCKS_PER_ITERATION = 60
BLOCKS_PER_PROFILE_SAMPLE = 3


@dataclass
class Examples:
    """The decisions that a model faced in some blocks, each with a target probability."""

    links: list[LinkBatch] = field(default_factory=list)
    pairs: ExampleSet = field(default_factory=ExampleSet)
    memberships: ExampleSet = field(default_factory=ExampleSet)

    @property
    def scorer_sets(self) -> tuple[ExampleSet, ExampleSet]:
        """The example set of each of `DetectorModel.scorers`."""
        return self.pairs, self.memberships

    def record_block(
        self, model: DetectorModel, block: SampledBlock, rng: np.random.Generator
    ) -> None:
        """Detect in `block`, and record its decisions."""
        graph = record_refinement(block, model, model.scorers, *self.scorer_sets, rng)
        if (block.posts.events != UNLABELED).any():
            self.links.append(LinkBatch.from_labels(graph, block.posts.events))

    def mix_targets(self, teacher: DetectorModel, label_weight: float) -> None:
        """Replace each target by its weighted mean with the teacher's probability."""
        for index, batch in enumerate(self.links):
            targets = teacher.predict_probabilities(batch.graph).lerp(batch.targets, label_weight)
            self.links[index] = replace(batch, targets=targets)
        for scorer, examples in zip(teacher.scorers, self.scorer_sets, strict=True):
            examples.targets = [
                label_weight * targets + (1 - label_weight) * scorer.predict_probabilities(features)
                for features, targets in zip(examples.features, examples.targets, strict=True)
            ]


def collect_examples(model: DetectorModel, sampler: StreamSampler, block_count: int) -> Examples:
    """Record the decisions of detection in `block_count` blocks, and some of tracking."""
    examples = Examples()
    while len(examples.links) < block_count:
        examples.record_block(model, sampler.sample_block(MAX_BLOCK_SIZE), sampler.rng)
    for _ in range(block_count // BLOCKS_PER_PROFILE_SAMPLE):
        record_profile_pairs(sampler, examples.pairs)
    return examples


def iterate_task_losses(
    model: DetectorModel,
    sampler: StreamSampler,
    config: TrainConfig,
    teacher: DetectorModel | None = None,
    label_weight: float = 1,
) -> Iterator[Tensor]:
    """Yield each step's loss on the labels, mixed with any teacher's probabilities.

    Each iteration collects new examples with the model as trained so far, so that the scorers
    learn to recover from their own errors.
    """
    config = config.scale_steps(1 / ceil(config.blocks / MAX_BLOCKS_PER_ITERATION))
    scorer_config = ScorerTrainConfig(steps=config.steps, batch_size=SCORER_BATCH_SIZE)
    while True:
        examples = collect_examples(model, sampler, config.blocks)
        examples.links = [b for b in examples.links if not b.has_dominant_event()] or examples.links
        if teacher:
            examples.mix_targets(teacher, label_weight)
        losses = sum_losses(
            iterate_link_losses(model, examples.links, config, sampler.rng),
            *(
                iterate_scorer_losses(scorer, [own_examples], scorer_config)
                for scorer, own_examples in zip(model.scorers, examples.scorer_sets, strict=True)
                if count_examples(own_examples)
            ),
        )
        yield from islice(losses, config.steps)


def iterate_distillation_losses(
    student: DetectorModel,
    teachers: Sequence[DetectorModel],
    weights: Sequence[float],
    examples: Examples,
    config: TrainConfig,
    rng: np.random.Generator,
) -> Iterator[Tensor]:
    """Yield each step's loss on the teachers' mean probabilities. No label is a target."""
    batches = []
    for batch in examples.links:
        outputs = [teacher.predict_probabilities(batch.graph) for teacher in teachers]
        batches.append(replace(batch, targets=average_tensors(outputs, weights).clamp(0, 1)))
    return sum_losses(
        iterate_link_losses(student, batches, config, rng),
        *(
            _iterate_scorer_distillation_losses(
                student.scorers[index], [t.scorers[index] for t in teachers], weights, own_examples
            )
            for index, own_examples in enumerate(examples.scorer_sets)
            if count_examples(own_examples)
        ),
    )


@torch.no_grad()
def copy_scorer_members(
    student: DetectorModel, teachers: Sequence[DetectorModel], weights: Sequence[float]
) -> None:
    """Take each member of the student's scorers from a teacher, in proportion to `weights`.

    A scorer's output is the mean of its members', so the student then starts near the teachers'
    mean even on real blocks, where synthetic ones would not guide it.
    """
    quantiles = (np.arange(MEMBER_COUNT) + 0.5) / MEMBER_COUNT
    for member, index in enumerate(np.searchsorted(np.cumsum(weights) / sum(weights), quantiles)):
        for target, source in zip(student.scorers, teachers[index].scorers, strict=True):
            for weight, other in zip(target.parameters(), source.parameters(), strict=True):
                weight.view(MEMBER_COUNT, -1)[member] = other.view(MEMBER_COUNT, -1)[member]


def sum_losses(*iterables: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the sum of each step's losses, until one iterable ends."""
    return (torch.stack(losses).sum() for losses in zip(*iterables, strict=False))


def count_examples(examples: ExampleSet) -> int:
    return sum(map(len, examples.targets))


def _iterate_scorer_distillation_losses(
    student: Scorer, teachers: Sequence[Scorer], weights: Sequence[float], examples: ExampleSet
) -> Iterator[Tensor]:
    """The teachers see the student's noisy inputs, so it matches them beyond these examples."""
    inputs = torch.cat([stack_features(x, student.feature_names) for x in examples.features])
    inputs = inputs.where(inputs.isfinite(), student.mean)

    def predict_logits(scorer: Scorer, features: Tensor) -> Tensor:
        return scorer((features - scorer.mean) / scorer.std)

    for _ in count():
        features = inputs[torch.randint(len(inputs), (SCORER_BATCH_SIZE,))]
        features += student.std * torch.randn_like(features)
        logits = predict_logits(student, features)
        with torch.no_grad():
            outputs = [predict_logits(teacher, features) for teacher in teachers]
        if len(outputs) == 1:  # matching each member's logit leaves a tenth of the error
            yield F.mse_loss(logits, outputs[0])
        else:
            targets = average_tensors([x.sigmoid().mean(dim=1) for x in outputs], weights)
            yield F.binary_cross_entropy(logits.sigmoid().mean(dim=1), targets.clamp(0, 1))
