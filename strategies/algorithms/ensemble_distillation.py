"""FedEvent's server step: distill the uploaded models into one, on synthetic blocks."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt
from torch import nn

from fedevent.common.settings import Settings
from fedevent.common.state_dicts import average_tensors
from fedevent.common.train_config import TrainConfig
from fedevent.federation.algorithm import ServerState
from fedevent.federation.interfaces import LinkModelSpec, ModelSpec
from fedevent.federation.payloads import select_weights
from fedevent.federation.protocol import Payload, Upload
from fedevent.training.loop import seed_generators
from strategies.algorithms.weight_averaging import WeightAveraging

log = logging.getLogger(__name__)
EXCLUDED_CLIENTS = "excluded_clients"  # a key of `ServerState.variables`


class EnsembleDistillation(Settings):
    """A mixin that gives an `Algorithm` this server step. It never averages weights."""

    first_ensemble: TrainConfig = TrainConfig(blocks=40, steps=400, learning_rate=0.003)
    # Later uploads start from the same global model, so they need fewer steps.
    next_ensemble: TrainConfig = TrainConfig(blocks=15, steps=150, learning_rate=0.002)
    max_client_weight: PositiveInt = 200  # caps the event count, which each client reports itself
    filter_blocks: PositiveInt = 8
    min_relative_score: Annotated[float, Field(ge=0, le=1)] = 0.25

    def aggregate_uploads(self, server: ServerState, uploads: Mapping[str, Upload]) -> Payload:
        spec, rng = server.spec, seed_generators(server.run_config.seed, server.exchange_count)
        models = {name: spec.build_model(select_weights(u.payload)) for name, u in uploads.items()}
        # Exclusion lasts for the run: later uploads are initialized from the global model, and
        # would pass the filter.
        excluded = server.variables.setdefault(EXCLUDED_CLIENTS, set())
        global_model = spec.build_model(select_weights(server.global_payload))
        excluded.update(models.keys() - self.filter_client_models(spec, models, global_model, rng))
        if not (names := [name for name in models if name not in excluded]):
            return select_weights(server.global_payload)
        teachers = [models[name] for name in names]
        weights = [self.get_client_weight(uploads[name]) for name in names]
        if initial_weight := self.get_initial_model_weight(server):
            teachers.append(spec.build_model())
            weights.append(initial_weight)
        config = self.next_ensemble if server.exchange_count > 1 else self.first_ensemble
        return distill_ensemble(spec, teachers, weights, config, rng).state_dict()

    def get_client_weight(self, upload: Upload) -> int:
        return min(max(1, upload.event_count), self.max_client_weight)

    def get_initial_model_weight(self, server: ServerState) -> int:
        """Return the weight of the run's initial model as a further teacher."""
        return 0

    def filter_client_models(
        self,
        spec: ModelSpec,
        models: Mapping[str, nn.Module],
        global_model: nn.Module,
        rng: np.random.Generator,
    ) -> list[str]:
        """Return the clients whose models reach `min_relative_score` times the best score."""
        scores = spec.score_models([*models.values(), global_model], self.filter_blocks, rng)
        if scores is None:
            return list(models)
        accepted, min_score = [], self.min_relative_score * max(scores)
        for name, score in zip(models, scores[:-1], strict=True):
            if score >= min_score:
                accepted.append(name)
            else:
                log.warning(
                    "Excluding client %s: score %.3f is below %.3f.", name, score, min_score
                )
        return accepted


class WeightDistillation(EnsembleDistillation, WeightAveraging):
    """`fedevent+exchange=weights`: FedAvg's client step, with distillation at the server."""


def distill_ensemble(
    spec: ModelSpec,
    teachers: Sequence[nn.Module],
    weights: Sequence[int],
    config: TrainConfig,
    rng: np.random.Generator,
) -> nn.Module:
    """Train one model on the weighted mean of the teachers' outputs.

    The student starts from the teacher nearest that mean, so that it stays accurate on real blocks
    where they differ from synthetic ones.
    """
    if len(teachers) == 1:
        return teachers[0]
    graphs = spec.generate_proxy_graphs(config.blocks, rng)
    targets, distances = [], np.zeros(len(teachers))
    for graph in graphs:
        outputs = [spec.predict_outputs(teacher, graph) for teacher in teachers]
        targets.append(mean := average_tensors(outputs, weights))
        distances += [float((output - mean).abs().mean()) for output in outputs]
    student = deepcopy(teachers[int(distances.argmin())])
    if isinstance(spec, LinkModelSpec):
        spec.distill_ensemble(student, teachers, weights, config, rng)
    else:
        spec.distill_model(student, graphs, targets, config, rng)
    return student
