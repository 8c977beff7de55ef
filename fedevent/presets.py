"""The components of each preset. Other modules look them up here and never test the preset."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedevent.common.defaults import CLIENT_EMBEDDER, GLOBAL_MODEL, MBERT, PAPER_EMBEDDER, Preset
from fedevent.detection.base import BlockDetector
from fedevent.detection.link_detector import LinkDetector
from fedevent.detection.manifest import read_manifest
from fedevent.paper.detector import PaperDetector
from fedevent.paper.spec import PaperSpec
from fedevent.training.link_spec import LinkSpec


@dataclass(frozen=True)
class PresetComponents:
    """The classes and default embedders of one preset."""

    spec_class: Callable[..., Any]  # a `ModelSpec`, built from a run config and a feature count
    client_reference: str  # `module:Class`, because `fedevent` does not import Flower's apps
    english_embedder: str
    multilingual_embedder: str

    def get_embedder_name(self, language: str) -> str:
        return self.english_embedder if language == "en" else self.multilingual_embedder


PRESETS = {
    Preset.DEFAULT: PresetComponents(
        LinkSpec, "clients.link_client:LinkClient", CLIENT_EMBEDDER, CLIENT_EMBEDDER
    ),
    # The paper's adapter maps other languages into plain mBERT's English space.
    Preset.PAPER: PresetComponents(
        PaperSpec, "clients.paper_client:PaperClient", MBERT, PAPER_EMBEDDER
    ),
}


def load_detector(model_directory: Path = GLOBAL_MODEL) -> BlockDetector:
    """Open a saved model of either preset: by default, the shipped one."""
    detector_class = PaperDetector if read_manifest(model_directory).paper else LinkDetector
    return detector_class.load_model(model_directory)
