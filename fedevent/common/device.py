"""The device that runs the encoder, and holds the pairwise tensors of a block."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def move_to_device(values: np.ndarray | Tensor) -> Tensor:
    """Return `values` on `get_device()`. On the CPU, the result shares their memory."""
    return torch.as_tensor(values).to(get_device())


class HostLinear(nn.Linear):
    """A linear layer whose weights stay on the CPU, and that computes on its input's device.

    Optimizers, algorithms and stored models then see only CPU tensors. It suits small layers.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.device)
        return F.linear(inputs, self.weight.to(inputs.device), bias)
