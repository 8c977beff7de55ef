"""Keep a state's `events` and `tracks` tables up to date with its messages."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedevent.embedders.base import Embedder
from fedevent.output.event_table import describe_events
from fedevent.tracking.store import StateStore, convert_to_rows
from fedevent.tracking.track_index import embed_groups, is_sample_stale, update_tracks

SAMPLE_SIZE = 50  # distinct posts per event
_DESCRIPTION_COLUMNS = [
    *("title", "keywords", "languages", "confidence"),
    *("places", "country", "latitude", "longitude"),
]


def has_stale_summaries(store: StateStore, embedder: Embedder) -> bool:
    has_changes = store.get_value("SELECT EXISTS (SELECT * FROM changes)")
    return has_changes or store.get_setting("fingerprint") != embedder.fingerprint


def update_summaries(store: StateStore, embedder: Embedder) -> dict[int, int]:
    """Summarize what has changed, and return the previous size of each changed event."""
    if not has_stale_summaries(store, embedder):
        return {}
    changes = store.execute("DELETE FROM changes RETURNING event, track").fetchall()
    tracks = {track for _, track in changes} - {-1}
    if store.get_setting("fingerprint") != embedder.fingerprint:
        tracks.update(track for (track,) in store.execute("DELETE FROM tracks RETURNING track"))
        store.execute("DELETE FROM event_vectors")
        store.set_setting("fingerprint", embedder.fingerprint)
    update_tracks(store, tracks, embedder)
    events = sorted({event for event, _ in changes} - {-1})
    previous_sizes = {
        event: store.get_value("SELECT size FROM events WHERE event = ?", event) or 0
        for event in events
    }
    stale_events = update_event_totals(store, events)
    sample = store.sample_messages(
        f"SELECT position FROM messages WHERE event = ? GROUP BY text_hash LIMIT {SAMPLE_SIZE}",
        stale_events,
    )
    if len(sample):
        write_descriptions(store, describe_events(sample))
    _embed_events(store, stale_events, embedder)
    return previous_sizes


def update_event_totals(store: StateStore, events: Iterable[int]) -> list[int]:
    """Update the events' names, sizes and ranges. Return those that need a new description."""
    stale_events = []
    for event in events:
        size, start, end = store.execute(
            "SELECT count(*), min(time), max(time) FROM messages WHERE event = ?", event
        ).fetchone()
        if not size:
            store.execute("DELETE FROM events WHERE event = ?", event)
            store.execute("DELETE FROM event_vectors WHERE event = ?", event)
            continue
        sampled_size = store.get_value(
            """INSERT INTO events (event, story, name, size, start, end)
            SELECT event, story, name, ?, ?, ? FROM messages WHERE event = ? LIMIT 1
            ON CONFLICT DO UPDATE SET (story, name, size, start, end) =
                (excluded.story, excluded.name, excluded.size, excluded.start, excluded.end)
            RETURNING sampled_size""",
            *(size, start, end, event),
        )
        if is_sample_stale(size, sampled_size):
            stale_events.append(event)
    return stale_events


def write_descriptions(store: StateStore, descriptions: pd.DataFrame) -> None:
    """Store the result of `describe_events`, which is indexed by event."""
    assignments = ", ".join(f"{column} = ?" for column in _DESCRIPTION_COLUMNS)
    store.connection.executemany(
        f"UPDATE events SET sampled_size = size, {assignments} WHERE event = ?",
        convert_to_rows(descriptions[_DESCRIPTION_COLUMNS].assign(event=descriptions.index)),
    )


def _embed_events(store: StateStore, stale_events: list[int], embedder: Embedder) -> None:
    """Embed the descriptions of `stale_events`, and of the events that have no vector."""
    rows = store.execute(
        """SELECT event, keywords, places, title FROM events
        WHERE event IN (
            SELECT event FROM events EXCEPT SELECT event FROM event_vectors
            UNION SELECT value FROM json_each(?)
        )""",
        stale_events,
    )
    texts = {event: ", ".join(filter(None, parts)) for event, *parts in rows}
    if texts:
        vectors = embed_groups(pd.Series(texts), pd.Series(list(texts)), embedder)
        store.connection.executemany(
            "REPLACE INTO event_vectors VALUES (?, ?)",
            zip(
                vectors.index.tolist(),
                map(np.ndarray.tobytes, vectors.to_numpy(np.float16)),
                strict=True,
            ),
        )
