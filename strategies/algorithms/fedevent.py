"""FedEvent under the default preset."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import cast

import numpy as np
from pydantic import NonNegativeInt
from torch import nn

from fedevent.common.defaults import SIMULATION_MODEL
from fedevent.common.run_config import LinkRunConfig, RunConfig
from fedevent.common.state_dicts import Shapes
from fedevent.common.train_config import TrainConfig
from fedevent.federation.algorithm import (
    Algorithm,
    ClientResult,
    ServerState,
    select_clients_with_block,
    select_labeled_clients,
)
from fedevent.federation.interfaces import LinkModelClient, LinkModelSpec, ModelSpec
from fedevent.federation.payloads import PROXY_OUTPUTS, select_weights
from fedevent.federation.protocol import (
    MIN_PRETRAIN_EVENT_COUNT,
    ClientInfo,
    Payload,
    Round,
    Stage,
    TrainRequest,
    Upload,
    UploadKind,
)
from fedevent.training.adapter_distillation import (
    combine_outputs,
    create_empty_outputs,
    distill_adapter,
)
from strategies.algorithms.ensemble_distillation import EXCLUDED_CLIENTS, EnsembleDistillation


class FedEvent(EnsembleDistillation, Algorithm[LinkModelClient]):
    """Distillation in both directions, of the detector and of the encoder's output adapter.

    The global model teaches each private model, which teaches an uploaded copy. Each adapter
    travels as its outputs on the proxy corpus.
    """

    upload_kind = UploadKind.DISTILLED_WEIGHTS
    first_ensemble: TrainConfig = TrainConfig(blocks=8, steps=100, learning_rate=0.003)
    next_ensemble: TrainConfig = TrainConfig(blocks=8, steps=100, learning_rate=0.003)
    initial_model_weight: NonNegativeInt = 1400  # about the shipped model's labeled events

    def plan_initial_rounds(self, clients: Sequence[ClientInfo], config: RunConfig) -> list[Round]:
        labeled = select_labeled_clients(clients)
        unlabeled = [client for client in clients if client not in labeled]
        pretraining = [c for c in labeled if c.metadata.num_events >= MIN_PRETRAIN_EVENT_COUNT]
        return [
            Round(Stage.PRETRAIN, 0, pretraining or labeled),
            Round(Stage.DISTILL, 0, labeled, unlabeled),
            Round(Stage.MAINTAIN, 0, labeled, unlabeled),
        ]

    def plan_incremental_rounds(
        self, clients: Sequence[ClientInfo], config: RunConfig, block: int
    ) -> list[Round]:
        return [Round(Stage.MAINTAIN, block, select_clients_with_block(clients, block))]

    def initialize_download(self, spec: ModelSpec, rng: np.random.Generator) -> Payload:
        outputs = create_empty_outputs(cast(LinkModelSpec, spec).config.lora)
        return {**super().initialize_download(spec, rng), PROXY_OUTPUTS: outputs}

    def get_upload_shapes(self, spec: ModelSpec) -> Shapes:
        proxy_size = cast(LinkModelSpec, spec).config.lora.proxy_size
        return {**super().get_upload_shapes(spec), PROXY_OUTPUTS: (2, proxy_size, None)}

    def run_client_round(
        self, client: LinkModelClient, download: Payload, request: TrainRequest
    ) -> ClientResult:
        config, consensus = client.run_config, download[PROXY_OUTPUTS]
        global_model = client.spec.build_model(select_weights(download))
        result, local_model = train_local_model(client, global_model, request)
        is_uploading = request.upload_requested and client.has_training_data()
        has_consensus = bool(consensus.numel() and config.adapter_steps)
        own_adapter = None
        if is_uploading or (is_final_round(request) and not has_consensus):
            own_adapter = client.train_adapter()
        adapter = client.distill_adapter(consensus) if has_consensus else own_adapter
        client.save_model(local_model, adapter)
        if not is_uploading:
            return result
        copy_config = config.first_copy if request.stage is Stage.PRETRAIN else config.next_copy
        client.distill_model(
            global_model, local_model, config.incremental if request.block else copy_config
        )
        outputs = create_empty_outputs(config.lora)
        if own_adapter and not config.epsilon:
            outputs = client.compute_proxy_outputs(own_adapter)
        return replace(result, payload={**global_model.state_dict(), PROXY_OUTPUTS: outputs})

    def build_global_model(self, server: ServerState, embedder: str) -> nn.Module:
        spec = cast(LinkModelSpec, server.spec)
        model = spec.build_model(select_weights(server.global_payload))
        if (outputs := server.global_payload[PROXY_OUTPUTS]).numel():
            model.adapter = distill_adapter(outputs, spec.embed_proxy(embedder), spec.config.lora)
        return model

    def aggregate_uploads(self, server: ServerState, uploads: Mapping[str, Upload]) -> Payload:
        weights = super().aggregate_uploads(server, uploads)
        return {**weights, **self.aggregate_outputs(server, uploads)}

    def get_initial_model_weight(self, server: ServerState) -> int:
        """Without this teacher, the global model would forget what no client has labeled.

        A simulation's own initial model has seen no real chatter, so it counts only as much as a
        teacher does at a client.
        """
        config = cast(LinkRunConfig, server.run_config)
        if config.initial_model == SIMULATION_MODEL:
            return config.supervision.half_weight_events
        return self.initial_model_weight

    def aggregate_outputs(self, server: ServerState, uploads: Mapping[str, Upload]) -> Payload:
        """Combine each accepted client's latest outputs, or keep the previous ones."""
        latest = server.variables.setdefault("proxy_uploads", {})
        latest |= {n: u for n, u in uploads.items() if u.payload[PROXY_OUTPUTS].numel()}
        excluded = server.variables.get(EXCLUDED_CLIENTS, ())
        if not (teachers := [upload for name, upload in latest.items() if name not in excluded]):
            return {PROXY_OUTPUTS: server.global_payload[PROXY_OUTPUTS]}
        outputs = combine_outputs(
            [upload.payload[PROXY_OUTPUTS] for upload in teachers],
            list(map(self.get_client_weight, teachers)),
            cast(LinkRunConfig, server.run_config).lora.rank,
        )
        return {PROXY_OUTPUTS: outputs}


def is_final_round(request: TrainRequest) -> bool:
    """Return whether detection may follow this round."""
    return request.stage in (Stage.MAINTAIN, Stage.RETRAIN)


def train_local_model(
    client: LinkModelClient, teacher: nn.Module | None, request: TrainRequest
) -> tuple[ClientResult, nn.Module]:
    """Return the trained private model, or the previous one if that validates better.

    Without a `teacher`, the previous private model is the teacher. Training restarts from the
    teacher in the `DISTILL` stage. A client that has no labels takes the teacher as it is.
    """
    previous_model = None if request.stage is Stage.PRETRAIN else client.load_model()
    teacher = teacher or previous_model or client.spec.build_model()
    if request.is_incremental:
        client.hold_out_events()
    previous_model = previous_model or teacher
    is_continued = client.has_training_data() and request.stage is not Stage.DISTILL
    model = deepcopy(previous_model if is_continued else teacher)
    loss = client.refine_model(model, teacher)
    if client.is_regression(model):
        return ClientResult(loss, is_rejected=True), previous_model
    return ClientResult(loss), model
