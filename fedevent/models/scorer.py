"""The network that scores pairs of clusters, and posts against clusters, from named features."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.common.state_dicts import load_model_file
from fedevent.errors import FedEventError

type Features = Mapping[str, np.ndarray | float]  # a scalar has one value for every example

MEMBER_COUNT = 4
HIDDEN_SIZE = 24


class Scorer(nn.Module):
    """An ensemble of one-hidden-layer perceptrons on standardized features.

    Its mean probability varies less on an unfamiliar stream than that of one larger network.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, feature_names: Sequence[str]) -> None:
        super().__init__()
        self.feature_names = list(feature_names)
        self.register_buffer("mean", torch.zeros(len(feature_names)))
        self.register_buffer("std", torch.ones(len(feature_names)))
        self.hidden = nn.Linear(len(feature_names), MEMBER_COUNT * HIDDEN_SIZE)
        self.output_weight = nn.Parameter(torch.randn(MEMBER_COUNT, HIDDEN_SIZE) / HIDDEN_SIZE)
        self.output_bias = nn.Parameter(torch.zeros(MEMBER_COUNT))

    def forward(self, standardized: Tensor) -> Tensor:
        """Return each member's logit, (B, MEMBER_COUNT), for (B, F) standardized features."""
        hidden = F.silu(self.hidden(standardized)).unflatten(1, (MEMBER_COUNT, HIDDEN_SIZE))
        return (hidden * self.output_weight).sum(dim=2) + self.output_bias

    @torch.no_grad()
    def predict_probabilities(self, features: Features) -> np.ndarray:
        """Return one probability for each example. A feature that is not given takes its mean."""
        standardized = (stack_features(features, self.feature_names) - self.mean) / self.std
        return self(standardized.nan_to_num_()).sigmoid().mean(dim=1).numpy()

    @classmethod
    def read_scorer(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                feature_names = json.loads((file.metadata() or {})["features"])
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise FedEventError(f"{path} is damaged: {error!r}.") from error
        with torch.random.fork_rng([]):  # loading must not change a training run's random draws
            return load_model_file(cls(feature_names), path)

    def write_scorer(self, path: Path) -> None:
        save_file(self.state_dict(), path, {"features": json.dumps(self.feature_names)})


def stack_features(features: Features, names: Sequence[str]) -> Tensor:
    """Return the (B, F) matrix of the features `names`, with NaN for those not given."""
    columns = np.broadcast_arrays(*(features.get(name, np.nan) for name in names))
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.float32))
