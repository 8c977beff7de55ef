"""Train the cluster-pair and membership scorers on the decisions that detection really faces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedevent.clustering.clusterers import renumber_clusters
from fedevent.features.cluster_features import Candidates, build_indicator_matrix
from fedevent.models.scorer import Features, Scorer, stack_features
from fedevent.training.loop import run_training_loop


@dataclass(frozen=True)
class ScorerTrainConfig:
    """The hyperparameters of one scorer's training."""

    steps: int = 4000
    batch_size: int = 512
    learning_rate: float = 0.005
    weight_decay: float = 3e-5
    feature_noise: float = 0.2  # in standard deviations, added to every input


@dataclass
class ExampleSet:
    """Weighted examples, each with a target probability."""

    features: list[Features] = field(default_factory=list)
    targets: list[np.ndarray] = field(default_factory=list)
    weights: list[np.ndarray] = field(default_factory=list)

    def add_examples(
        self, features: Features, targets: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Store the examples, and return their targets."""
        self.features.append({name: np.asarray(x, np.float32) for name, x in features.items()})
        self.targets.append(targets)
        self.weights.append(weights)
        return targets


def count_cluster_events(labels: np.ndarray, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (clusters, events + 1) post counts, with chatter last, and each post's column."""
    columns = renumber_clusters(events, min_size=1)
    columns = np.where(columns < 0, columns.max() + 1, columns)
    indicator = np.eye(np.unique(events[events >= 0]).size + 1, dtype=np.float32)[columns]
    return build_indicator_matrix(labels) @ indicator, columns


def compute_pair_targets(
    pairs: Candidates, labels: np.ndarray, events: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probability that an event's post of each cluster is about one event, and a weight.

    Chatter in a cluster lowers the weight: removing it is the membership scorer's job. A
    singleton has no such second check.
    """
    counts, _ = count_cluster_events(labels, events)
    sizes, event_counts = counts.sum(axis=1), counts[:, :-1].sum(axis=1)
    distributions = counts[:, :-1] / event_counts.clip(min=1)[:, None]
    targets = (distributions[pairs.first] * distributions[pairs.second]).sum(axis=1)
    event_fractions = np.minimum(*(event_counts / sizes)[[pairs.first, pairs.second]])
    chatter_weights = np.where(sizes[pairs.first] > 1, 0.3, 1)
    weights = event_fractions.clip(chatter_weights) * np.sqrt(sizes[pairs.first] / len(labels))
    weights /= max(weights.sum(), 1e-6) ** 0.5  # small blocks must count too
    return targets * np.minimum(1, 4 * event_fractions), weights


def compute_membership_targets(
    pairs: Candidates, labels: np.ndarray, events: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 if a post is about the main event of the cluster, and less for a smaller event."""
    counts, columns = count_cluster_events(labels, events)
    largest = counts[:, :-1].max(axis=1, initial=1)
    matching = counts[pairs.second, columns[pairs.first]] * (events[pairs.first] >= 0)
    has_other_post = matching > (labels[pairs.first] == pairs.second)
    is_event = np.minimum(1, 4 * largest / counts.sum(axis=1))  # and not mostly chatter
    targets = has_other_post * matching * (is_event / largest)[pairs.second]
    return targets, np.full(len(targets), len(labels) ** -0.6)  # small blocks must count too


def compute_singleton_targets(
    pairs: Candidates, events: np.ndarray, max_event_size: int = 6, min_event_count: int = 20
) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 for a post of a small event in a block of many events, and a weight.

    A stray post of a large event would only duplicate that event, and one that no other post
    corroborates cannot be told from chatter.
    """
    _, indices, counts = np.unique(events, return_inverse=True, return_counts=True)
    sizes = (counts[indices] * (events >= 0))[pairs.first]
    targets = (sizes > 1) & (sizes <= max_event_size) & (len(counts) >= min_event_count)
    return targets, np.full(len(sizes), len(sizes) ** -0.6)


def train_scorer(example_sets: Sequence[ExampleSet], config: ScorerTrainConfig) -> Scorer:
    """Train a new scorer on the union of `example_sets`."""
    batches = [batch for examples in example_sets for batch in examples.features]
    names = sorted({name for batch in batches for name in batch})
    scorer = Scorer(names)
    inputs, _, weights = _stack_examples(example_sets, names)
    sample = inputs[torch.multinomial(weights, 100_000, replacement=True)]
    del inputs
    scorer.mean = sample.nanmean(dim=0).nan_to_num()
    scorer.std = (sample - scorer.mean).square().nanmean(dim=0).nan_to_num().sqrt().clamp(min=0.01)
    run_training_loop(
        scorer,
        iterate_scorer_losses(scorer, example_sets, config),
        steps=config.steps,
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
    )
    return scorer


def iterate_scorer_losses(
    scorer: Scorer, example_sets: Sequence[ExampleSet], config: ScorerTrainConfig
) -> Iterator[Tensor]:
    """Yield the loss of each of `config.steps` batches, which are sampled by weight."""
    inputs, targets, weights = _stack_examples(example_sets, scorer.feature_names)
    inputs = inputs.sub_(scorer.mean).div_(scorer.std).nan_to_num_()
    rows = torch.multinomial(weights, config.steps * config.batch_size, replacement=True)
    for batch_rows in rows.view(config.steps, -1):
        batch = inputs[batch_rows]
        logits = scorer(batch + config.feature_noise * torch.randn_like(batch))
        yield F.binary_cross_entropy_with_logits(
            logits, targets[batch_rows, None].expand_as(logits)
        )


def _stack_examples(example_sets: Sequence[ExampleSet], names: Sequence[str]) -> tuple[Tensor, ...]:
    """Return the (B, F) features `names`, the (B,) targets and the (B,) weights."""
    return (
        torch.cat([stack_features(batch, names) for e in example_sets for batch in e.features]),
        torch.from_numpy(np.concatenate([x for e in example_sets for x in e.targets])).float(),
        torch.from_numpy(np.concatenate([x for e in example_sets for x in e.weights])).float(),
    )
