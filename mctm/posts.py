"""Adapt an embedder to unlabelled posts, with mutual nearest neighbors as same-event pairs."""

from itertools import batched
from pathlib import Path

import numpy as np
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from tqdm import tqdm

from fedevent.common.signatures import check_files_replaceable
from fedevent.common.storage import check_paths_absent, stage_writes
from fedevent.data.messages import parse_messages
from fedevent.data.posts import add_normalized_text
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.nuisance_projection import NuisanceProjection
from fedevent.errors import FedEventError
from mctm.embedder import POST_RECIPE_FILE, PROJECTION_FILE, PostRecipeRecord, load_backbone
from mctm.recipe import RECIPE_FILE, RECIPE_SIGNATURE, PostRecipe

_POSTS_PER_CACHE_WRITE = 2000  # the most that an interrupted run encodes again


def pretrain_on_posts(path: Path, output_directory: Path, recipe: PostRecipe) -> None:
    """Fit a projection to the posts in `path`. A repeated call resumes from the vector cache."""
    check_paths_absent(output_directory, [RECIPE_FILE])  # a model of triples
    check_files_replaceable(output_directory, {POST_RECIPE_FILE: RECIPE_SIGNATURE})
    if not (output_directory / POST_RECIPE_FILE).exists():
        check_paths_absent(output_directory, [PROJECTION_FILE])
    backbone = load_backbone(recipe.backbone)
    batches = list(batched(_sample_texts(path, recipe), _POSTS_PER_CACHE_WRITE, strict=False))
    vectors = np.concatenate(
        [embed_with_cache(backbone, batch) for batch in tqdm(batches, "Encoding", disable=None)]
    )
    scatter = compute_neighbor_scatter(vectors, recipe.neighbor_count)
    projection = NuisanceProjection.from_scatter(scatter, len(scatter) - 1, recipe.ridge)
    with stage_writes(output_directory) as staging_directory:
        projection.write_projection(staging_directory / PROJECTION_FILE)
        PostRecipeRecord(recipe=recipe).write_json(staging_directory / POST_RECIPE_FILE)


def compute_neighbor_scatter(vectors: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the (D, D) mean outer product of the differences between mutual nearest neighbors."""
    graph = kneighbors_graph(normalize(vectors - vectors.mean(axis=0)), neighbor_count)
    mutual_graph = graph.multiply(graph.T).astype(np.float32)
    laplacian_product = np.asarray(mutual_graph.sum(axis=1)) * vectors - mutual_graph @ vectors
    return 2 * vectors.T @ laplacian_product / mutual_graph.nnz


def _sample_texts(path: Path, recipe: PostRecipe) -> list[str]:
    """Return at most `recipe.sample_size` distinct normalized texts."""
    texts = sorted(set(add_normalized_text(parse_messages(path))["normalized_text"]))
    indices = np.random.default_rng(recipe.seed).permutation(len(texts))[: recipe.sample_size]
    if len(indices) <= recipe.neighbor_count:
        raise FedEventError(
            f"Training needs more distinct posts than neighbor-count={recipe.neighbor_count}, "
            f"but the sample of {path} has {len(indices)}."
        )
    return [texts[index] for index in indices]
