"""Validate, load and average named tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedevent.errors import FedEventError

type Shapes = Mapping[str, Sequence[int | None]]  # None matches any size


def get_shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shape of each tensor."""
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def validate_tensors(tensors: Mapping[str, Tensor], shapes: Shapes, source: str) -> None:
    """Raise an error that names `source` unless `tensors` are finite and match `shapes`."""
    mismatch = f"The tensors from {source} have the wrong names or shapes"
    if names := sorted(tensors.keys() ^ shapes.keys()):
        problem = "missing" if names[0] in shapes else "unexpected"
        raise FedEventError(f"{mismatch}: {names[0]!r:.100} is {problem}.")
    for name, tensor in tensors.items():
        actual, expected = tuple(tensor.shape), tuple(shapes[name])
        if len(actual) != len(expected) or any(
            size not in (None, actual[axis]) for axis, size in enumerate(expected)
        ):
            raise FedEventError(f"{mismatch}: {name} has shape {actual}, expected {expected}.")
        if tensor.is_complex() or not tensor.float().isfinite().all():
            raise FedEventError(
                f"The tensors from {source} hold NaN, infinite or complex values in {name}."
            )


def average_tensors(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the weighted mean of tensors of one shape."""
    fractions = torch.tensor([weight / sum(weights) for weight in weights])
    return torch.stack(list(tensors), dim=-1).float() @ fractions


def load_checked_state_dict[Model: nn.Module](
    model: Model, weights: Mapping[str, Tensor], source: str
) -> Model:
    """Load `weights` into `model` and return it, or raise an error that names `source`."""
    validate_tensors(weights, get_shapes(model.state_dict()), source)
    model.load_state_dict(weights)
    return model


def load_model_file[Model: nn.Module](model: Model, path: Path) -> Model:
    """Load a safetensors file into `model` and return it."""
    return load_checked_state_dict(model, read_state_dict(path), str(path.parent))


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a safetensors file."""
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise FedEventError(f"The model in {path.parent} is damaged: {error}") from error


def read_finite_array(path: Path, name: str, kind: Literal["vector", "matrix"]) -> np.ndarray:
    """Return the tensor `name` of a safetensors file, in float32."""
    tensor = read_state_dict(path).get(name)
    dimension_count = 1 if kind == "vector" else 2
    if tensor is None or tensor.ndim != dimension_count or not tensor.isfinite().all():
        raise FedEventError(f"{path} is damaged: it has no finite {name!r} {kind}.")
    return tensor.float().numpy()
