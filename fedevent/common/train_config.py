"""The nested groups of a run's settings, which `--set GROUP.NAME=VALUE` overrides."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedevent.common.defaults import PROXY_CORPUS_SIZE


@dataclass(frozen=True)
class TrainConfig:
    """The hyperparameters of one training run of a link GAT, or of a whole detector."""

    blocks: PositiveInt  # sampled before the first step
    steps: PositiveInt
    learning_rate: PositiveFloat
    rows_per_step: PositiveInt = 16
    attention_interval: PositiveInt = 8  # steps between two passes through the attention layers
    cached_blocks: PositiveInt = 16  # blocks whose attention outputs the other steps reuse

    def scale_steps(self, factor: float) -> Self:
        """Return a copy with `blocks` and `steps` multiplied by `factor`."""
        return replace(self, blocks=ceil(factor * self.blocks), steps=ceil(factor * self.steps))


@dataclass(frozen=True)
class ClientTrainConfig(TrainConfig):
    """The hyperparameters of a whole detector's training on a client's own posts."""

    use_augmentation: bool = True  # if false, blocks follow the client's own distribution
    link_rate_factor: PositiveFloat = 1  # multiplies `learning_rate` for the link GAT


@dataclass(frozen=True)
class SupervisionConfig:
    """How the size of a client's dataset determines its training targets and step count."""

    half_weight_events: PositiveInt = 5  # labeled events at which labels are half of each target
    full_training_posts: PositiveInt = 2500  # with fewer, steps and blocks are scaled down


@dataclass(frozen=True)
class ValidationConfig:
    """How a client holds out events for model selection."""

    max_posts: PositiveInt = 2000
    folds: Annotated[int, Field(ge=2, le=4)] = 4  # one event in `folds` is held out


@dataclass(frozen=True)
class LoraConfig:
    """The hyperparameters of the output adapter's training and distillation."""

    rank: Annotated[int, Field(ge=1, le=128)] = 16
    learning_rate: PositiveFloat = 0.003
    temperature: PositiveFloat = 0.2
    min_events: Annotated[int, Field(ge=2)] = 8  # labeled events that a client needs to train it
    events_per_batch: Annotated[int, Field(ge=2)] = 12
    posts_per_event: Annotated[int, Field(ge=2)] = 6
    chatter_per_batch: NonNegativeInt = 64
    proxy_size: Annotated[int, Field(ge=2, le=PROXY_CORPUS_SIZE)] = PROXY_CORPUS_SIZE  # sentences
    ridge: Annotated[float, Field(ge=1e-6)] = 0.01  # of distillation, times the mean variance
    max_gain: Annotated[float, Field(ge=1)] = 4  # by which a distilled adapter scales a direction
