"""The `mctm` embedder plug-in, which loads a model trained on triples or on posts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize

from fedevent.common.storage import VersionedRecord
from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.nuisance_projection import NuisanceProjection
from fedevent.embedders.registry import load_embedder
from fedevent.embedders.transformer import TransformerEmbedder
from fedevent.errors import FedEventError
from mctm.recipe import PostRecipe

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
POST_RECIPE_FILE, PROJECTION_FILE = "mctm-posts.json", "projection.safetensors"
REQUIRED_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


class PostRecipeRecord(VersionedRecord, frozen=True):
    """The stored recipe of a model trained on posts."""

    recipe: PostRecipe


@dataclass(frozen=True)
class ProjectedEmbedder:
    """A frozen `backbone` followed by `projection`. It reuses the backbone's cached vectors."""

    backbone: Embedder
    projection: NuisanceProjection

    @cached_property
    def fingerprint(self) -> str:
        content = self.backbone.fingerprint.encode() + self.projection.directions.tobytes()
        return hashlib.sha256(content).hexdigest()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit-length float32 rows, in input order."""
        return normalize(self.projection.project_embeddings(embed_with_cache(self.backbone, texts)))


def load_mctm_embedder(path: str | None = None) -> Embedder:
    """Load the model in the directory `path`.

    The default is the shipped model for posts. "english" and "minilm" are the shipped encoders of
    triples.
    """
    if path in ("english", "minilm"):
        return TransformerEmbedder.from_adapter(WEIGHTS_DIRECTORY / path)
    model_directory = WEIGHTS_DIRECTORY / "posts" if path is None else Path(path).expanduser()
    if path == "" or not model_directory.is_dir():
        raise FedEventError(
            f"{path!r} is not a directory. Expected the output of 'fedevent mctm train'."
        )
    has_post_recipe = (model_directory / POST_RECIPE_FILE).is_file()
    required_files = (PROJECTION_FILE,) if has_post_recipe else REQUIRED_FILES
    if missing_files := [name for name in required_files if not (model_directory / name).is_file()]:
        raise FedEventError(f"The model in {model_directory} lacks {', '.join(missing_files)}.")
    if not has_post_recipe:
        return TransformerEmbedder(str(model_directory))
    recipe = PostRecipeRecord.read_json(model_directory / POST_RECIPE_FILE).recipe
    return ProjectedEmbedder(
        load_backbone(recipe.backbone),
        NuisanceProjection.read_projection(model_directory / PROJECTION_FILE),
    )


def load_backbone(name: str) -> Embedder:
    """Load the embedder `name`, unless it is projected: a model could then refer to itself."""
    if isinstance(backbone := load_embedder(name), ProjectedEmbedder):
        raise FedEventError(f"The backbone {name!r} was trained on posts. Give its own backbone.")
    return backbone
