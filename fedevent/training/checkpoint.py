"""Periodic checkpoints, from which a training run resumes exactly."""

import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedevent.common.storage import stage_writes
from fedevent.errors import FedEventError

SAVE_INTERVAL_SECONDS = 30.0
_FORMAT_VERSION = "1"
_ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint:
    """Trainable parameters, buffers and Adam's state, in one safetensors file.

    Random state is not stored: a resumable run must seed each step from its index.

    Args:
        run_digest: A digest of the settings and data. A file with another digest is rejected.
    """

    def __init__(self, path: Path, run_digest: str) -> None:
        self.path, self.step = path, 0
        self._metadata = {"format": _FORMAT_VERSION, "run": run_digest}
        self._last_save_time = time.monotonic()
        if not path.exists():
            return
        try:
            with safe_open(path, "pt") as file:
                stored_metadata = file.metadata() or {}
        except SafetensorError as error:
            raise FedEventError(f"{path} is damaged: {error}. Delete it to restart.") from error
        if not self._metadata.items() <= stored_metadata.items():
            raise FedEventError(
                f"{path} is from an unfinished run with other settings or data. Repeat that "
                "command to finish it, choose another --out, or delete the file."
            )
        self.step = int(stored_metadata["step"])

    def restore_state(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Load any saved state into `model` and `optimizer`, and return its step count."""
        if self.step:
            saved_tensors = load_file(self.path)
            for name, tensor in _get_trainable_state(model).items():
                tensor.detach().copy_(saved_tensors[name])
                if f"{name}:step" in saved_tensors:
                    adam_state = {
                        key: saved_tensors[f"{name}:{key}"].to(tensor.device)
                        for key in _ADAM_STATE_KEYS
                    }
                    optimizer.state[tensor] = adam_state
        return self.step

    def save_state_if_due(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int
    ) -> None:
        """Replace the file atomically, at most once per `SAVE_INTERVAL_SECONDS`."""
        if time.monotonic() - self._last_save_time < SAVE_INTERVAL_SECONDS:
            return
        tensors = _get_trainable_state(model)
        for name, tensor in list(tensors.items()):
            tensors |= {
                f"{name}:{key}": value for key, value in optimizer.state.get(tensor, {}).items()
            }
        with stage_writes(self.path.parent) as staging_directory:
            save_file(
                tensors, staging_directory / self.path.name, self._metadata | {"step": str(step)}
            )
        self._last_save_time = time.monotonic()


def _get_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    trainable = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    return trainable | {name: buffer.contiguous() for name, buffer in model.named_buffers()}
