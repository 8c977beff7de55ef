"""CLKD: cross-lingual knowledge distillation from one teacher."""

from collections.abc import Sequence

from fedevent.common.defaults import LabelScope
from fedevent.common.run_config import RunConfig
from fedevent.federation.algorithm import ClientResult
from fedevent.federation.interfaces import PaperModelClient
from fedevent.federation.protocol import ClientInfo, Payload, Round, Stage, TrainRequest
from strategies.algorithms.fedevent_paper import plan_teacher_rounds
from strategies.algorithms.local import LocalTraining, pretrain_paper_model, update_paper_model


class CLKD(LocalTraining[PaperModelClient]):
    """One client uploads its model once. On a labeled stream, students keep training both."""

    def plan_initial_rounds(self, clients: Sequence[ClientInfo], config: RunConfig) -> list[Round]:
        return plan_teacher_rounds(clients, upload_count=1)

    def run_client_round(
        self, client: PaperModelClient, download: Payload, request: TrainRequest
    ) -> ClientResult:
        if request.stage is Stage.MAINTAIN:
            return self._maintain_models(client)
        teacher = client.spec.build_model(download)
        if request.stage is Stage.PRETRAIN:
            loss, model = pretrain_paper_model(client)
            return ClientResult(loss, model.state_dict() if model else None)
        loss = client.build_trainer().train_clkd(student := client.spec.build_model(), teacher)
        keeps_teacher = client.run_config.labels is LabelScope.STREAM
        client.save_models([student, teacher] if keeps_teacher else [student])
        return ClientResult(loss)

    def _maintain_models(self, client: PaperModelClient) -> ClientResult:
        if len(models := client.load_models()) < 2:
            return update_paper_model(client, models)
        student, teacher = models
        epochs = client.run_config.maintain_epochs
        loss = client.build_trainer().train_mutual_clkd(student, teacher, epochs)
        client.save_models(models)
        return ClientResult(loss)
