"""Time a training step against an unoptimized reference that computes the same loss."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedevent.embedders.transformer import EncoderOutput
from fedevent.training.loop import run_training_loop
from mctm.encoder import EventEncoder
from mctm.recipe import Recipe
from mctm.training import MCTMTrainer

WARMUP_STEPS = 2


class ReferenceEncoder(EventEncoder):
    """Runs in float32, with one forward pass per view, padded to the view's longest event."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.backbone.dtype = torch.float32
        self.float()

    def _encode_views(self, tokens: list[np.ndarray], view_count: int) -> list[EncoderOutput]:
        view_rows = np.split(np.arange(len(tokens)), view_count)
        max_lengths = [max(len(tokens[row]) for row in rows) for rows in view_rows]
        return list(
            map(
                partial(self.backbone.encode_batch, self.network, tokens),
                view_rows,
                max_lengths,
                strict=True,
            )
        )


def benchmark_training_step(data_path: Path, recipe: Recipe, steps: int) -> dict[str, float]:
    """Return the median seconds per step of both encoders, on the same batches."""
    recipe = recipe.model_copy(update={"steps": WARMUP_STEPS + steps + 1})
    reference_seconds, seconds = (
        _measure_step_seconds(MCTMTrainer(data_path, recipe, encoder_class))
        for encoder_class in (ReferenceEncoder, EventEncoder)
    )
    return {
        "plain_seconds": reference_seconds,
        "seconds": seconds,
        "speed_up": reference_seconds / seconds,
    }


def _measure_step_seconds(trainer: MCTMTrainer) -> float:
    timestamps = []

    def iterate_timed_losses() -> Iterator[Tensor]:
        for loss in trainer.iterate_losses(0):
            loss.item()  # synchronizes with the GPU
            timestamps.append(time.perf_counter())
            yield loss

    run_training_loop(
        trainer.objective.train(),
        iterate_timed_losses(),
        steps=trainer.steps,
        learning_rate=trainer.recipe.learning_rate,
    )
    return float(np.median(np.diff(timestamps[WARMUP_STEPS:])))
