"""Run a baseline on each block of a file.

The arguments are the input file, output directory, method, `linkage`'s cut, and a minimum size.
All baselines use MiniLM, loaded once: through sentence-transformers in float32 or, with the suffix
`-fast`, through FedEvent's encoder in this machine's fastest precision.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.metrics.pairwise import cosine_distances

from fedevent.common.defaults import MINILM
from fedevent.data.messages import read_messages
from fedevent.output.writers import write_predictions


def run_bertopic(block: pd.DataFrame, vectors: np.ndarray) -> np.ndarray:
    from bertopic import BERTopic

    return np.array(
        BERTopic(language="multilingual").fit_transform(block["text"].tolist(), vectors)[0]
    )


def run_hdbscan(_: pd.DataFrame, vectors: np.ndarray) -> np.ndarray:
    from hdbscan import HDBSCAN

    clusterer = HDBSCAN(min_cluster_size=10, min_samples=1, metric="precomputed")
    return clusterer.fit_predict(cosine_distances(vectors).astype(float))


def run_centered_linkage(
    _: pd.DataFrame, vectors: np.ndarray, cut: float, min_size: int
) -> np.ndarray:
    """Return the clusters at the cosine distance `cut`, with -1 for those below `min_size`."""
    clusters = np.zeros(len(vectors), int)
    if len(vectors) > 1:
        distances = squareform(cosine_distances(vectors - vectors.mean(axis=0)), checks=False)
        clusters = fcluster(linkage(distances, "average"), cut, "distance")
    return _remove_small_clusters(clusters, min_size)


def run_hisevent_on_block(block: pd.DataFrame, vectors: np.ndarray, min_size: int) -> np.ndarray:
    """Return HISEvent's clusters, with -1 for those below `min_size`. Copies are one node."""
    from fedevent.data.posts import add_normalized_text, merge_duplicates
    from fedevent.paper.entities import build_attribute_matrix
    from simulations.benchmark.hisevent import run_hisevent

    posts, post_indices = merge_duplicates(add_normalized_text(block))
    first_rows = np.unique(post_indices, return_index=True)[1]
    order = np.argsort(first_rows)  # subgraphs are consecutive posts, so keep the input's order
    clusters = run_hisevent(vectors[first_rows[order]], build_attribute_matrix(posts)[order])
    return _remove_small_clusters(clusters[np.argsort(order)][post_indices], min_size)


def _remove_small_clusters(clusters: np.ndarray, min_size: int) -> np.ndarray:
    return np.where(np.bincount(clusters)[clusters] >= min_size, clusters, -1)


@cache
def _load_encoder(*, is_fast: bool) -> Callable[[list[str]], Any]:
    if is_fast:
        from fedevent.embedders.registry import load_embedder

        return load_embedder("minilm").embed
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM).encode


def main(input_path: str, output_directory: str, method: str, cut: str, min_size: str) -> None:
    clusterers: dict[str, Callable[[pd.DataFrame, np.ndarray], np.ndarray]] = {
        "bertopic": run_bertopic,
        "hdbscan": run_hdbscan,
        "linkage": partial(run_centered_linkage, cut=float(cut), min_size=int(min_size)),
        "hisevent": partial(run_hisevent_on_block, min_size=int(min_size)),
    }
    name, _, speed_suffix = method.partition("-")
    encode_texts = _load_encoder(is_fast=bool(speed_suffix))
    messages = read_messages(Path(input_path))
    events = pd.Series(-1, messages.index, "Int64")
    for _, block in messages.groupby("block"):
        events[block.index] = clusterers[name](block, encode_texts(block["text"].tolist()))
    write_predictions(
        messages.assign(event=events.where(events >= 0)),
        Path(output_directory, "predictions.jsonl"),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
