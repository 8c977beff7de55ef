"""Every setting of a run. A strategy, baseline or ablation is a few of these values."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedevent.common.anchor_config import AnchorConfig
from fedevent.common.defaults import (
    ADAPTER_STEPS,
    SHIPPED_MODELS,
    WEIGHTS,
    ClustererKind,
    LabelScope,
    Preset,
)
from fedevent.common.detection_config import DetectionConfig
from fedevent.common.settings import Settings
from fedevent.common.train_config import (
    ClientTrainConfig,
    LoraConfig,
    SupervisionConfig,
    ValidationConfig,
)

DISTILLATION = "distil"  # the `aggregator` that keeps the server step of the built-in algorithm

Epsilon = Annotated[float, Field(ge=0.01, le=10_000)]


class Exchange(StrEnum):
    """What a client uploads, which selects the built-in algorithm."""

    NOTHING = "nothing"
    COPY = "copy"  # a copy of the global model, distilled from the private model
    WEIGHTS = "weights"  # the one model that all clients share
    TEACHER = "teacher"  # the model of the client with the most labels, once, as in CLKD


class BaseRunConfig(Settings):
    """The settings that both presets have."""

    aggregator: str = DISTILLATION  # or the `module:Class` of an `Algorithm` or Flower strategy
    exchange: Exchange = Exchange.COPY
    pooled: bool = False  # one client trains the shared model on every client's file
    finetune: Literal["none", "labels", "distil"] = "none"  # of a shared model, at each client
    embedder: str | None = None
    labels: LabelScope = LabelScope.HISTORY
    label_budget: NonNegativeInt | None = None
    protocol: Literal["online", "offline"] = "online"
    seed: NonNegativeInt = 0
    min_sites: PositiveInt | None = None  # the quorum, if not all clients
    anchors: bool = False  # whether clients exchange event anchors for each block
    anchor: AnchorConfig = AnchorConfig()
    sample_fraction: Annotated[float, Field(gt=0, le=1)] = 1  # of each round's uploading clients
    dropout_rate: Annotated[float, Field(ge=0, lt=1)] = 0  # P(a sampled client misses its upload)
    epsilon: Epsilon | None = None  # of each upload, under differential privacy
    clip: PositiveFloat = 0.05  # the maximum L2 norm of an update, under differential privacy

    @property
    def trains_model(self) -> bool:
        return True

    @property
    def trains_on_stream(self) -> bool:
        """Whether blocks after block 0 are trained on."""
        return self.labels is LabelScope.STREAM

    @model_validator(mode="after")
    def _validate_weight_options(self) -> Self:
        if self.exchange is not Exchange.WEIGHTS and (self.pooled or self.finetune != "none"):
            raise ValueError(
                "'pooled' and 'finetune' need a strategy that shares weights, "
                f"got exchange={self.exchange}"
            )
        return self


class LinkRunConfig(BaseRunConfig):
    """The default preset: link GATs."""

    preset: Literal[Preset.DEFAULT] = Preset.DEFAULT
    clusterer: ClustererKind = ClustererKind.AVERAGE
    initial_model: str = "global"  # a shipped model's name, or a model directory
    adapter_steps: NonNegativeInt = ADAPTER_STEPS
    rounds: PositiveInt = 8  # of a shared model on block 0. They divide `shared.steps`.
    maintain_every: NonNegativeInt = 1

    pretrain: ClientTrainConfig = ClientTrainConfig(blocks=40, steps=400, learning_rate=0.02)
    # The scorers read the link GAT's outputs, so it must change little while they train.
    refine: ClientTrainConfig = ClientTrainConfig(
        blocks=60, steps=450, learning_rate=0.01, link_rate_factor=0.3
    )
    specialize: ClientTrainConfig = ClientTrainConfig(
        blocks=16, steps=150, learning_rate=0.003, link_rate_factor=0.1, use_augmentation=False
    )
    first_copy: ClientTrainConfig = ClientTrainConfig(blocks=8, steps=200, learning_rate=0.015)
    next_copy: ClientTrainConfig = ClientTrainConfig(blocks=8, steps=150, learning_rate=0.01)
    shared: ClientTrainConfig = ClientTrainConfig(
        blocks=112, steps=800, learning_rate=0.01
    )  # of all `rounds`
    incremental: ClientTrainConfig = ClientTrainConfig(
        blocks=6, steps=60, learning_rate=0.001
    )  # per block
    supervision: SupervisionConfig = SupervisionConfig()
    validation: ValidationConfig = ValidationConfig()
    lora: LoraConfig = LoraConfig()
    detection: DetectionConfig = DetectionConfig()

    @property
    def initial_model_directory(self) -> Path:
        is_shipped = self.initial_model in SHIPPED_MODELS
        return WEIGHTS / self.initial_model if is_shipped else Path(self.initial_model)

    @field_validator("initial_model")
    @classmethod
    def _resolve_initial_model(cls, name: str) -> str:
        return name if name in SHIPPED_MODELS else str(Path(name).absolute())

    @model_validator(mode="after")
    def _validate_teacher_exchange(self) -> Self:
        if self.exchange is Exchange.TEACHER:
            raise ValueError("exchange=teacher needs preset=paper")
        return self


class PaperRunConfig(BaseRunConfig):
    """The paper's method. The manual says which of these values the paper itself gives."""

    preset: Literal[Preset.PAPER] = Preset.PAPER
    clusterer: Literal[ClustererKind.HDBSCAN] = ClustererKind.HDBSCAN
    min_cluster_size: Annotated[int, Field(ge=2)] = 10
    min_samples: PositiveInt = 3
    neighbours: PositiveInt = 16
    tagger: bool = False

    loss: Literal["pairwise", "triplet", "none"] = "pairwise"
    margin: PositiveFloat = 10
    orthogonality_weight: NonNegativeFloat = 100
    anchor_weight: NonNegativeFloat = 1
    temperature: PositiveFloat = 0.1
    distillation: Literal["mse", "similarity"] = "mse"
    adapt: bool = False  # maintain without labels, as QSGNN does

    learning_rate: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.0001
    batch_size: Annotated[int, Field(ge=2, le=10_000)] = 1000
    pretrain_epochs: PositiveInt = 15
    patience: PositiveInt = 5
    rounds: PositiveInt = 10
    local_epochs: PositiveInt = 2
    maintain_every: NonNegativeInt = 3
    maintain_epochs: PositiveInt = 1
    adaptation_epochs: PositiveInt = 3
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.1  # of block 0

    negatives_per_pair: PositiveInt = 5
    known_pairs: PositiveInt = 20  # pseudo-labeled pairs of a post that resembles a known event
    novel_pairs: PositiveInt = 10  # and of any other post
    similarity_anchors: PositiveInt = 128
    clkd_output_weight: NonNegativeFloat = 0.5
    clkd_structure_weight: NonNegativeFloat = 0.1

    @property
    def trains_model(self) -> bool:
        return self.loss != "none"

    @property
    def trains_on_stream(self) -> bool:
        return self.adapt or (self.trains_model and super().trains_on_stream)

    @model_validator(mode="after")
    def _validate_adapt(self) -> Self:
        if self.adapt and self.exchange in (Exchange.COPY, Exchange.TEACHER):
            raise ValueError("'adapt' needs a strategy that shares weights, or 'local'")
        return self


RunConfig = Annotated[LinkRunConfig | PaperRunConfig, Field(discriminator="preset")]
RUN_CONFIG_CLASSES: dict[Preset, type[LinkRunConfig | PaperRunConfig]] = {
    Preset.DEFAULT: LinkRunConfig,
    Preset.PAPER: PaperRunConfig,
}
