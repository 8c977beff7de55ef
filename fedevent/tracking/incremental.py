"""Detect the events of new messages in a time that does not depend on the size of the state.

New messages are clustered together with the latest stored ones. Their clusters are then matched
against the latest posts of the nearest tracks, which the track index retrieves.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedevent.clustering.profiles import sample_representatives
from fedevent.common.parallel import map_in_threads
from fedevent.data.blocks import assign_ids_and_blocks, merge_blocks
from fedevent.data.posts import add_normalized_text
from fedevent.data.timestamps import DAY
from fedevent.detection.base import BlockDetector
from fedevent.detection.matcher import ClusterMatcher
from fedevent.embedders.base import Embedder
from fedevent.tracking.store import StateStore
from fedevent.tracking.timeline import add_result_columns, resolve_tracks
from fedevent.tracking.track_index import compute_cosines, embed_groups
from fedevent.tracking.tracker import EventTracker

CONTEXT_SIZE = 400  # stored messages that are clustered with new ones
MAX_BATCH_SIZE = 2000  # new messages that are clustered together
MIN_INHERITED_COUNT = 3  # messages of a track in a cluster, unless the track is smaller
TRACKS_PER_CLUSTER = 2
MIN_TRACK_LIMIT = 40  # retrieved tracks; a large batch gets one for every ten messages


def cluster_batches(
    store: StateStore, messages: pd.DataFrame, detector: BlockDetector, embedder: Embedder
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Return each batch of the loader's `messages`, and the clusters of it and its context by key.

    Clustering is lazy, and needs neither a transaction nor an open `store`.
    """
    context = store.read_messages("ORDER BY position DESC LIMIT ?", CONTEXT_SIZE)[::-1]
    added = add_result_columns(messages)
    sequence = pd.concat([context, added] if len(context) else [added]).set_index("key", drop=False)
    starts = range(0, len(messages), MAX_BATCH_SIZE)

    def cluster_window(start: int) -> pd.DataFrame:
        start += len(context)
        window = sequence.iloc[max(0, start - CONTEXT_SIZE) : start + MAX_BATCH_SIZE]
        window = add_normalized_text(window.rename_axis(None))
        return detector.cluster_block(window, embedder) if len(window) else window.assign(cluster=0)

    batches = (messages.iloc[start : start + MAX_BATCH_SIZE] for start in starts)
    return zip(batches, map_in_threads(cluster_window, starts), strict=True)


def assign_blocks(store: StateStore, messages: pd.DataFrame) -> pd.DataFrame:
    """Return `messages` with ids and blocks, and renumber the stored blocks of any later days."""
    rows = store.execute(
        """WITH RECURSIVE blocks (number) AS (
            SELECT min(block) FROM messages UNION ALL
            SELECT (SELECT min(block) FROM messages WHERE block > number) FROM blocks
            WHERE number NOT NULL
        )
        SELECT number, (SELECT min(day) FROM messages WHERE block = number) FROM blocks UNION
        SELECT number, (SELECT max(day) FROM messages WHERE block = number) FROM blocks"""
    )
    days = pd.DataFrame(map(tuple, rows), columns=["block", "day"], dtype=float).dropna(
        subset="block"
    )
    days = days.assign(key="", time=days["day"] * DAY).astype({"block": np.int64})
    first_id = store.get_value("SELECT ifnull(max(position), 0) FROM messages")
    messages, renumbered = merge_blocks(
        messages.set_axis(range(first_id, first_id + len(messages))), days
    )
    if (is_moved := renumbered["block"] != days["block"]).any():
        store.execute(
            "UPDATE messages SET block = value ->> 1 FROM json_each(?) WHERE block = value ->> 0",
            np.unique(np.c_[days["block"], renumbered["block"]][is_moved], axis=0).tolist(),
        )
    return messages


def track_batch(
    store: StateStore,
    batch: pd.DataFrame,
    clusters: pd.DataFrame,
    matcher: ClusterMatcher,
    min_block: int = 0,
) -> pd.DataFrame:
    """Return `batch` and its context as a timeline's messages, with their results, by key.

    Only the clusters with a new message are tracked, and their stored messages can move. Tracks
    that ended before `min_block` are not continued.
    """
    context = store.read_messages_by_key(clusters.index.difference(batch["key"]))
    added = add_result_columns(batch)
    table = pd.concat([context, added] if len(context) else [added])
    table = table.set_axis(table["key"].to_numpy(object))
    is_new = table["key"].isin(batch["key"])
    clusters = clusters[clusters.index.isin(table.index)]
    clusters = clusters[clusters["cluster"].isin(clusters["cluster"][is_new[clusters.index]])]
    past = _retrieve_tracks(store, clusters, matcher, min_block)
    previous_results = pd.concat([past, table], ignore_index=True)
    table = _release_minorities(store, _convert_to_tracks(table), clusters["cluster"])
    past = past[~past["key"].isin(table["key"][table["event"].isna()])]  # or they match themselves
    if len(clusters):
        tracker = EventTracker(matcher, store.get_next_event_id())
        tracker.track_block(add_normalized_text(_convert_to_tracks(past)), None)
        results = tracker.track_block(
            table.assign(normalized_text=clusters["normalized_text"]), clusters
        )
        table = results.assign(is_encoded=results["is_encoded"] | table["is_encoded"])
    return resolve_tracks(table, previous_results, is_new)


def predict_events(
    store: StateStore, messages: pd.DataFrame, detector: BlockDetector, embedder: Embedder
) -> pd.DataFrame:
    """Return the `id` of each message, and its `event`, `story` and `confidence` if it is known."""
    results = [store.read_messages_by_key(messages["key"])]
    added = messages[~messages["key"].isin(results[0]["key"])].drop_duplicates("key")
    matcher = detector.build_matcher(embedder)
    for batch, clusters in cluster_batches(store, added.assign(block=0), detector, embedder):
        with store.begin_transaction(write=False):
            table = track_batch(store, batch, clusters, matcher)
            results.append(table[(table["event"] < store.get_next_event_id()).fillna(False)])
    known = pd.concat(results).drop_duplicates("key").set_index("key")
    return assign_ids_and_blocks(messages).join(
        known[["event", "story", "confidence"]], on="key", suffixes=("_label", "")
    )[["id", "event", "story", "confidence"]]


def _convert_to_tracks(messages: pd.DataFrame) -> pd.DataFrame:
    """Return the tracker's input, whose `event` is the track."""
    return messages.assign(
        event=messages["track"].astype(float),
        story=messages["story"].astype(float),
        is_fixed=messages["corrected"],
    )


def _release_minorities(
    store: StateStore, table: pd.DataFrame, clusters: pd.Series
) -> pd.DataFrame:
    """Clear the track of the messages from which their cluster must not inherit it.

    Otherwise one stray post would join a new event to an old one. The pair scorer decides instead,
    unless the cluster has most of the track's messages in `table`, or the user corrected the track.
    """
    tracks, clusters = table["event"], clusters.reindex(table.index)
    rows = store.execute(
        """SELECT value, (SELECT count(*) FROM messages WHERE track = value),
        EXISTS (SELECT * FROM messages WHERE track = value AND corrected) FROM json_each(?)""",
        table["track"].dropna().unique().tolist(),
    ).fetchall()
    sizes = tracks.map({track: size for track, size, _ in rows}).astype(float)
    is_fixed = table["corrected"] | tracks.isin([row[0] for row in rows if row[2]])
    counts = tracks.groupby([tracks, clusters]).transform("size")
    is_majority = 2 * counts > tracks.map(tracks.value_counts())
    is_inherited = is_majority & (counts >= sizes.clip(upper=MIN_INHERITED_COUNT))
    is_kept = is_fixed | clusters.isna() | is_inherited
    return table.assign(event=tracks.where(is_kept), is_fixed=is_fixed)


def _retrieve_tracks(
    store: StateStore, clusters: pd.DataFrame, matcher: ClusterMatcher, min_block: int
) -> pd.DataFrame:
    """Return the latest messages of the tracks that are nearest to `clusters`."""
    posts = clusters[clusters["is_encoded"] | clusters["cluster"].duplicated(keep=False)]
    nearest = []
    if len(posts):
        # The tracker's profiles take the same vectors, so retrieval encodes nothing more.
        _, rows = sample_representatives(
            posts["cluster"].to_numpy(),
            posts["normalized_text"].to_numpy(object),
            posts["is_encoded"].to_numpy(bool),
            matcher.config.profile_size,
        )
        posts = posts.iloc[np.unique(rows)]
        queries = embed_groups(posts["normalized_text"], posts["cluster"], matcher.embedder)
        sql = "SELECT track, vector FROM tracks WHERE last_block >= ? AND vector NOT NULL"
        tracks, cosines = compute_cosines(store.execute(sql, min_block), queries.to_numpy())
        if rank := min(TRACKS_PER_CLUSTER, len(tracks)):
            rows = np.unique(np.argpartition(-cosines, rank - 1, axis=0)[:rank])
            limit = max(MIN_TRACK_LIMIT, len(clusters) // 10)
            nearest = tracks[rows[np.argsort(-cosines[rows].max(axis=1))[:limit]]].tolist()
    sql = "SELECT position FROM messages WHERE track = ? ORDER BY position DESC LIMIT "
    return store.sample_messages(f"{sql}{matcher.config.profile_size}", nearest)
