"""Ditto (Li et al., 2021)."""

from pydantic import PositiveFloat

from fedevent.federation.algorithm import ClientResult
from fedevent.federation.interfaces import Client
from fedevent.federation.protocol import Payload
from fedevent.training.regularizers import ProximalTerm
from strategies.algorithms.weight_averaging import WeightAveraging


class Ditto(WeightAveraging):
    """FedAvg, plus a personal model with a proximal term towards the global model.

    A client detects with its personal model, or with the global one if it has never trained.
    """

    personal_mu: PositiveFloat = 0.1

    def train_global_model(self, client: Client, download: Payload) -> ClientResult:
        result = super().train_global_model(client, download)
        if result.payload:
            personal_model = client.spec.build_model(client.load_state("personal") or download)
            client.train_model(personal_model, ProximalTerm(download, self.personal_mu))
            client.save_state("personal", personal_model.state_dict())
        return result

    def load_global_model(self, client: Client, download: Payload) -> ClientResult:
        return super().load_global_model(client, client.load_state("personal") or download)
