"""Federated, cross-lingual event detection in social media."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedevent.estimator import EventDetector

__all__ = ["EventDetector"]


def __getattr__(name: str) -> Any:
    """Import the detector on first use, so that `fedevent --help` does not import torch."""
    if name != "EventDetector":
        raise AttributeError(name)
    from fedevent.estimator import EventDetector

    return EventDetector
