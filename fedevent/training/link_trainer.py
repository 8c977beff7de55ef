"""Train a link GAT on labels, on a teacher's probabilities, or on both."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedevent.common.train_config import TrainConfig
from fedevent.data.posts import UNLABELED
from fedevent.features.graph import PostGraph
from fedevent.models.link_gat import LinkGAT
from fedevent.training.loop import run_training_loop
from fedevent.training.losses import compute_link_loss


@dataclass(frozen=True)
class LinkBatch:
    """A block, and the (N, N) target probabilities of its pairs."""

    graph: PostGraph
    targets: Tensor
    rows: np.ndarray | None = None  # the posts of which a pair must have one, if not any

    @classmethod
    def from_labels(cls, graph: PostGraph, events: np.ndarray) -> Self:
        """Set the targets to 1 within an event and 0 otherwise.

        Chatter, which is `UNLABELED`, is a negative for every event's post. Pairs of chatter posts
        are not in the loss.
        """
        is_event = events != UNLABELED
        targets = torch.from_numpy((events[:, None] == events) & is_event).float()
        return cls(graph, targets, np.flatnonzero(is_event))

    def has_dominant_event(self) -> bool:
        """Return whether one event has over half of the posts.

        The GAT's cosines are centered on the block, so it cannot tell the aspects of such an event
        from separate events, and would learn to link both. They are left to the pair scorer.
        """
        return bool(self.targets.mean(dim=1).max() > 0.5)


def train_link_model(
    model: LinkGAT,
    batches: Sequence[LinkBatch],
    config: TrainConfig,
    rng: np.random.Generator,
) -> float | None:
    """Train the link GAT alone, and return the final loss."""
    losses = iterate_link_losses(model, batches, config, rng)
    return run_training_loop(model, losses, steps=config.steps, learning_rate=config.learning_rate)


def iterate_link_losses(
    model: LinkGAT, batches: Sequence[LinkBatch], config: TrainConfig, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Yield the loss of a few rows of a random batch at each step.

    Attention is most of a step's cost and has few weights. It runs every `attention_interval`
    steps, and the other steps train the remaining layers on its cached outputs.
    """
    cache: deque[tuple[LinkBatch, list[Tensor]]] = deque(maxlen=config.cached_blocks)

    def compute_loss(step: int) -> Tensor:
        if step % config.attention_interval:
            batch, embeddings = cache[int(rng.integers(len(cache)))]
        else:
            batch = batches[int(rng.integers(len(batches)))]
            embeddings = model.propagate_embeddings(batch.graph)
            cache.append((batch, [view.detach() for view in embeddings]))
        candidates = np.arange(len(batch.graph)) if batch.rows is None else batch.rows
        rows = torch.from_numpy(rng.permutation(candidates)[: config.rows_per_step])
        pair_mask = rows[:, None] != torch.arange(len(batch.graph))
        logits = model(batch.graph, embeddings, rows, slice(None)).cpu()
        return compute_link_loss(logits, batch.targets[rows], pair_mask)

    return map(compute_loss, count())
