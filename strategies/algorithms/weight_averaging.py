"""FedAvg (McMahan et al., 2017), the base class of algorithms that train one shared model."""

from collections.abc import Sequence

from fedevent.common.run_config import RunConfig
from fedevent.federation.algorithm import (
    Algorithm,
    ClientResult,
    select_clients_with_block,
    select_labeled_clients,
)
from fedevent.federation.interfaces import Client
from fedevent.federation.protocol import ClientInfo, Payload, Round, Stage, TrainRequest
from fedevent.training.regularizers import Regularizer


class WeightAveraging(Algorithm[Client]):
    """Labeled clients train the global model, and every client detects with it."""

    def plan_initial_rounds(self, clients: Sequence[ClientInfo], config: RunConfig) -> list[Round]:
        labeled = select_labeled_clients(clients)
        uploading = clients[:1] if config.pooled else labeled
        training = Round(Stage.TRAIN_GLOBAL, 0, uploading, skip_unsampled=True)
        loading = Round(Stage.LOAD_GLOBAL, training_only_clients=clients)
        return [*[training] * config.rounds, loading]

    def plan_incremental_rounds(
        self, clients: Sequence[ClientInfo], config: RunConfig, block: int
    ) -> list[Round]:
        active = select_clients_with_block(clients, block)
        uploading = clients[:1] if config.pooled else active
        return [
            Round(Stage.TRAIN_GLOBAL, block, uploading, skip_unsampled=True),
            Round(Stage.LOAD_GLOBAL, block, training_only_clients=active),
        ]

    def run_client_round(
        self, client: Client, download: Payload, request: TrainRequest
    ) -> ClientResult:
        if request.stage is Stage.TRAIN_GLOBAL:
            return self.train_global_model(client, download)
        return self.load_global_model(client, download)

    def build_regularizer(self, download: Payload) -> Regularizer | None:
        """Return a term to add to the client's loss."""
        return None

    def train_global_model(self, client: Client, download: Payload) -> ClientResult:
        """Train the downloaded model for one round, and upload its weights."""
        model = client.spec.build_model(download)
        loss = client.train_model(model, self.build_regularizer(download))
        return ClientResult(loss, model.state_dict() if client.has_training_data() else None)

    def load_global_model(self, client: Client, download: Payload) -> ClientResult:
        """Save the downloaded model for detection, after any fine-tuning."""
        model, loss = client.spec.build_model(download), None
        if (finetune := client.run_config.finetune) != "none":
            loss = client.finetune_model(model, self_distill=finetune == "distil")
        client.save_model(model)
        return ClientResult(loss)
