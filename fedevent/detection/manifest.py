"""`model.json`, and the adapter that a model directory carries with it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from fedevent.common.defaults import ClustererKind
from fedevent.common.detection_config import DetectionConfig
from fedevent.common.storage import VersionedRecord, stage_writes
from fedevent.embedders.registry import is_adapter_directory, migrate_embedder_name
from fedevent.errors import FedEventError

MANIFEST_FILE = "model.json"
_BUNDLED_ADAPTER = "./adapter"


class ModelManifest(VersionedRecord, frozen=True):
    """What a model directory holds besides weights."""

    format: Literal[1, 2] = 2  # type: ignore[assignment]
    embedder: str
    clusterer: ClustererKind
    detection: DetectionConfig = DetectionConfig()  # absent in format 1
    paper: dict[str, JsonValue] | None = None  # the settings of a model of the paper preset


def read_manifest(model_directory: Path) -> ModelManifest:
    """Return the manifest, with an `embedder` that gives the vectors that it was trained on."""
    if not (model_directory / MANIFEST_FILE).is_file():
        raise FedEventError(
            f"{model_directory} has no {MANIFEST_FILE}. A run's models are in RUN/CLIENT/model."
        )
    manifest = ModelManifest.read_json(model_directory / MANIFEST_FILE)
    embedder = manifest.embedder
    if embedder == _BUNDLED_ADAPTER:
        embedder = str(model_directory.absolute() / _BUNDLED_ADAPTER)
    elif manifest.format == 1:
        embedder = migrate_embedder_name(embedder)
    return manifest.model_copy(update={"embedder": embedder})


@contextmanager
def stage_model(model_directory: Path, manifest: ModelManifest) -> Iterator[Path]:
    """Yield a staging directory for the weights. An adapter that is not shipped is copied in."""
    with stage_writes(model_directory) as staging_directory:
        if is_adapter_directory(manifest.embedder):
            shutil.copytree(manifest.embedder, staging_directory / _BUNDLED_ADAPTER)
            manifest = manifest.model_copy(update={"embedder": _BUNDLED_ADAPTER})
        manifest.write_json(staging_directory / MANIFEST_FILE)
        yield staging_directory
