"""What a preset provides to an `Algorithm`: its model, and training on one client's data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

from fedevent.common.run_config import LinkRunConfig, PaperRunConfig, RunConfig
from fedevent.common.train_config import ClientTrainConfig, TrainConfig
from fedevent.embedders.output_adapter import OutputAdapter
from fedevent.federation.protocol import Payload
from fedevent.paper.event_gat import EventGAT
from fedevent.paper.trainer import PaperTrainer
from fedevent.training.regularizers import Regularizer


class ModelSpec[Model: nn.Module = Any, Graph = Any](Protocol):
    """A preset's model. It holds no client data, so the server has one too."""

    def build_model(self, weights: Payload | None = None) -> Model:
        """Return a model with a copy of `weights`, or with initial weights."""

    def initialize_model(self, rng: np.random.Generator) -> Model:
        """Return the first global model of a run."""

    def save_model(self, model: Model, embedder: str, model_directory: Path) -> None:
        """Write a directory for `detect --model`, with nothing fitted to a client."""

    def generate_proxy_graphs(self, graph_count: int, rng: np.random.Generator) -> Sequence[Graph]:
        """Return synthetic blocks, which are the same wherever `rng` has the same seed."""

    def predict_outputs(self, model: Model, graph: Graph) -> Tensor:
        """Return link probabilities, or under the paper preset post embeddings."""

    def average_logits(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the output of an ensemble that averages before any final activation."""

    def embed_pairs(self, model: Model, graph: Graph, rows: Tensor) -> Tensor:
        """Return the (R, R, D) representations of the pairs of `rows`, with gradients."""

    def score_pairs(self, model: Model, graph: Graph, rows: Tensor) -> Tensor:
        """Return (R, R) scores of the pairs of `rows`, which are higher within an event."""

    def distill_model(
        self,
        student: Model,
        graphs: Sequence[Graph],
        targets: Sequence[Tensor],
        config: TrainConfig,
        rng: np.random.Generator,
    ) -> float | None:
        """Train `student` to output `targets` on `graphs`, and return the final loss."""

    def score_models(
        self, models: Sequence[Model], graph_count: int, rng: np.random.Generator
    ) -> list[float] | None:
        """Return non-negative scores on synthetic blocks, or None if the preset has none."""


@runtime_checkable
class LinkModelSpec(ModelSpec, Protocol):
    """The additional operations of the default preset's spec."""

    @property
    def config(self) -> LinkRunConfig: ...

    def embed_proxy(self, embedder: str) -> np.ndarray:
        """Return the vectors of the proxy corpus, as an adapter on `embedder` receives them."""

    def distill_ensemble(
        self,
        student: Any,
        teachers: Sequence[Any],
        weights: Sequence[float],
        config: TrainConfig,
        rng: np.random.Generator,
    ) -> None:
        """Train the link GAT and the scorers of `student` on the teachers' mean probabilities."""


class Client(Protocol):
    """One client's data and private storage, during one round.

    Training methods update the model in place. They return the final loss, or None without data.
    """

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def run_config(self) -> RunConfig: ...

    def count_training_data(self) -> tuple[int, int]:
        """Return the example count and the labeled event count of this round's data."""

    def has_training_data(self) -> bool:
        """Return whether this round's data is enough for `train_model` to give a useful model."""

    def sample_labeled_graphs(self, graph_count: int) -> list[tuple[Any, Tensor]]:
        """Return up to `graph_count` graphs of this round's data, each with its posts' events.

        An event below 0 is no label. Requires `has_training_data`.
        """

    def train_model(self, model: Any, regularizer: Regularizer | None = None) -> float | None:
        """Train for one round on the preset's task loss, plus `regularizer(model)`."""

    def finetune_model(self, model: Any, *, self_distill: bool) -> float | None:
        """Personalize a trained model on the labels, optionally with itself as the teacher."""

    def save_model(self, model: Any) -> None:
        """Detect with `model` from now on."""

    def load_state(self, name: str) -> Payload:
        """Return the tensors last saved under `name`, or an empty mapping."""

    def save_state(self, name: str, state: Payload) -> None:
        """Keep tensors at the client for later rounds."""


class LinkModelClient(Client, Protocol):
    """The additional operations of a client of the default preset."""

    @property
    def run_config(self) -> LinkRunConfig: ...

    def load_model(self) -> nn.Module | None:
        """Return the model that the client detects with, if it has one that this run can train."""

    def save_model(self, model: Any, adapter: OutputAdapter | None = None) -> None:
        """Detect with `model` and `adapter`, and with a relevance head fitted to any chatter."""

    def train_adapter(self) -> OutputAdapter | None:
        """Return a new adapter trained on all labels so far, or None if there are too few."""

    def compute_proxy_outputs(self, adapter: OutputAdapter) -> Tensor:
        """Return how `adapter` changes the similarities of the public proxy corpus."""

    def distill_adapter(self, proxy_outputs: Tensor) -> OutputAdapter:
        """Return the adapter that reproduces `proxy_outputs` with this client's embedder."""

    def hold_out_events(self) -> None:
        """Exclude the validation events from this round's training, if there are enough."""

    def is_regression(self, model: Any) -> bool:
        """Return whether `model` scores below the saved model on the held-out events."""

    def refine_model(self, model: Any, teacher: Any) -> float | None:
        """Train on labels and a teacher, whose weight falls as labeled events increase."""

    def distill_model(self, student: Any, teacher: Any, config: ClientTrainConfig) -> float | None:
        """Train on the teacher's probabilities only, so that no label is a target."""


class PaperModelClient(Client, Protocol):
    """The additional operations of a client of the paper preset."""

    @property
    def run_config(self) -> PaperRunConfig: ...

    def build_trainer(self) -> PaperTrainer:
        """Return a trainer on this round's graph."""

    def load_models(self) -> list[EventGAT]:
        """Return the GATs that the client detects with."""

    def save_models(self, models: Sequence[EventGAT]) -> None:
        """Detect with the concatenated outputs of `models`, or if empty with the text vectors."""
