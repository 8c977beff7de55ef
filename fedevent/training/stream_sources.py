"""Read and embed the files that `fedevent train` learns from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fedevent.common.defaults import HISTORY_DAYS, MIN_LABELED_EVENT_COUNT
from fedevent.data.language_id import identify_languages
from fedevent.data.messages import read_messages
from fedevent.data.posts import add_normalized_text, build_unique_posts
from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.centering import compute_reference_vector
from fedevent.embedders.nuisance_projection import NuisanceProjection, compute_within_event_scatter
from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.errors import FedEventError
from fedevent.training.dataset import PostDataset
from fedevent.training.stream_sampler import StreamSource

MAX_POST_COUNT = 20_000  # of one file
NUISANCE_RIDGE = 0.8  # times the mean variance
BETWEEN_FILE_WEIGHT = 0.25  # in the scatter that the nuisance projection equalizes


def read_labeled_messages(
    history_files: Sequence[Path], stream_files: Sequence[Path], excluded_files: Sequence[Path]
) -> dict[Path, pd.DataFrame]:
    """Return the messages with an `event` or `chatter`: block 0 of a history, and all of a stream.

    An excluded file is left out, and so is every event that has the name of one of its events.
    """
    excluded_events = {
        event for path in excluded_files for event in read_messages(path)["event"].dropna()
    }
    tables = {}
    for path in *history_files, *stream_files:
        if any(map(path.samefile, excluded_files)):
            continue
        messages = read_messages(path, history_days=1 if path in stream_files else HISTORY_DAYS)
        if path not in stream_files:
            messages = messages[messages["block"] == 0]
        is_labeled = messages["event"].notna() | messages["chatter"]
        tables[path] = messages[is_labeled & ~messages["event"].isin(excluded_events)]
    if not tables:
        raise FedEventError("There is no file to train on. Give FILES or --stream.")
    return tables


def build_sources(
    tables: dict[Path, pd.DataFrame], chatter_files: Sequence[Path], embedder: Embedder
) -> tuple[list[StreamSource], RelevanceHead, NuisanceProjection]:
    """Return a source for each table, and a head and a projection fitted on all of them."""
    datasets, periods = [], []
    for path, messages in tables.items():
        labels = messages.drop_duplicates("text")["event"]
        if (labels.value_counts() > 1).sum() < MIN_LABELED_EVENT_COUNT:
            raise FedEventError(
                f"{path} needs {MIN_LABELED_EVENT_COUNT} labeled events to train on, in block 0 "
                "unless it is given as --stream."
            )
        dataset, own_periods = _embed_messages(messages, embedder)
        datasets.append(dataset)
        periods.append(own_periods)
    chatter_sets = [
        _embed_messages(read_messages(path).assign(event=None), embedder)[0]
        for path in chatter_files
    ]
    pools = [*chatter_sets, *filter(len, map(PostDataset.select_unlabeled, datasets))]

    scatters = [
        compute_within_event_scatter(labeled.vectors, labeled.posts.events)
        for labeled in map(PostDataset.select_labeled, datasets)
    ]

    def fit_head(training_sets: Sequence[PostDataset]) -> RelevanceHead:
        sets = *training_sets, *chatter_sets
        return RelevanceHead.fit_head([(other.vectors, other.posts.events) for other in sets])

    means = np.stack([dataset.vectors.mean(axis=0) for dataset in datasets])

    def fit_projection(is_used: np.ndarray) -> NuisanceProjection:
        """Files differ in language and style, which must not separate an event's posts either."""
        if not is_used.any():
            return NuisanceProjection()
        between_files = compute_within_event_scatter(means[is_used], np.zeros(is_used.sum()))
        scatter = np.mean(scatters, axis=0, where=is_used[:, None, None])
        scatter += BETWEEN_FILE_WEIGHT * (between_files - scatter)
        return NuisanceProjection.from_scatter(scatter, len(scatter) // 3, NUISANCE_RIDGE)

    def select_chatter(dataset: PostDataset) -> PostDataset | None:
        language = _get_main_language(dataset)
        same_language = (pool for pool in pools if _get_main_language(pool) == language)
        return dataset.select_unlabeled() or max(same_language, key=len, default=None)

    reference_vector = compute_reference_vector(embedder)
    sources = []
    for index, dataset in enumerate(datasets):
        others = [*datasets[:index], *datasets[index + 1 :]]
        sources.append(
            StreamSource(
                dataset,
                periods[index],
                select_chatter(dataset),
                reference_vector,
                (fit_head(others), fit_head([*others, dataset.select_half_of_events()])),
                fit_projection(np.arange(len(datasets)) != index),
            )
        )
    return sources, fit_head(datasets), fit_projection(np.ones(len(datasets), bool))


def _embed_messages(messages: pd.DataFrame, embedder: Embedder) -> tuple[PostDataset, np.ndarray]:
    """Return the distinct posts and their periods: blocks, or days if there is only one block."""
    messages = add_normalized_text(messages).sort_values(["block", "time"], kind="stable")
    messages = messages.tail(MAX_POST_COUNT)
    posts, post_indices = build_unique_posts(messages)
    column = "block" if messages["block"].nunique() > 1 else "day"
    periods = messages[column].groupby(post_indices).min().fillna(0).to_numpy(int)
    posts = replace(posts, languages=identify_languages(posts.texts.tolist()))
    return PostDataset(posts, embed_with_cache(embedder, posts.texts.tolist())), periods


def _get_main_language(dataset: PostDataset) -> str:
    return str(pd.Series(dataset.posts.languages).mode()[0])
