"""FedEvent as Zhou et al. (2024) describe it."""

from collections.abc import Sequence
from copy import deepcopy

from fedevent.common.run_config import RunConfig
from fedevent.federation.algorithm import (
    Algorithm,
    ClientResult,
    select_clients_with_block,
    select_labeled_clients,
)
from fedevent.federation.interfaces import PaperModelClient
from fedevent.federation.protocol import (
    ClientInfo,
    Payload,
    Round,
    Stage,
    TrainRequest,
)
from strategies.algorithms.ensemble_distillation import EnsembleDistillation
from strategies.algorithms.local import pretrain_paper_model


class PaperFedEvent(EnsembleDistillation, Algorithm[PaperModelClient]):
    """Pre-training (Stage I), two-way distillation (II) and mutual distillation (IV)."""

    def plan_initial_rounds(self, clients: Sequence[ClientInfo], config: RunConfig) -> list[Round]:
        return plan_teacher_rounds(clients, config.rounds)

    def plan_incremental_rounds(
        self, clients: Sequence[ClientInfo], config: RunConfig, block: int
    ) -> list[Round]:
        return [Round(Stage.MAINTAIN, block, select_clients_with_block(clients, block))]

    def run_client_round(
        self, client: PaperModelClient, download: Payload, request: TrainRequest
    ) -> ClientResult:
        global_model = client.spec.build_model(download)
        trainer, config = client.build_trainer(), client.run_config
        if request.stage is Stage.PRETRAIN:
            loss, local_model = pretrain_paper_model(client)
            if local_model:
                trainer.distill_model(global_model, local_model, config.local_epochs)
        else:
            (local_model,) = client.load_models() or [deepcopy(global_model)]
            if request.stage is Stage.MAINTAIN:
                epochs = config.maintain_epochs
                loss = trainer.train_mutual_distillation(local_model, global_model, epochs)
            elif request.upload_requested:
                loss = trainer.distill_model(global_model, local_model, config.local_epochs)
            else:
                loss = trainer.distill_model(local_model, global_model, config.local_epochs)
            client.save_model(local_model)
        return ClientResult(loss, global_model.state_dict() if client.has_training_data() else None)


def plan_teacher_rounds(clients: Sequence[ClientInfo], upload_count: int) -> list[Round]:
    """The client with the most labeled posts uploads, and the others train on each upload."""
    teacher = max(select_labeled_clients(clients), key=lambda c: c.metadata.num_examples)
    students = [client for client in clients if client != teacher]
    return [
        Round(Stage.PRETRAIN, 0, [teacher]),
        *[Round(Stage.DISTILL, 0, [teacher], students)] * (upload_count - 1),
        Round(Stage.DISTILL, training_only_clients=students),
    ]
