"""A timeline in an SQLite database, which takes small additions and can be read meanwhile."""

import json
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fedevent.data.text import normalize_text, separate_unspaced_characters
from fedevent.errors import FedEventError
from fedevent.tracking.timeline import LIST_COLUMNS, Timeline

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"FdEv")
LOCK_TIMEOUT_SECONDS = 600
CACHE_KIB = 256_000  # a transaction that outgrows the page cache blocks readers until it commits

_RESULT_COLUMNS = [
    *("block", "track", "event", "story", "confidence", "language", "is_encoded"),
    *("name", "corrected", "correction"),
]
_JSON_COLUMNS = ["id", *LIST_COLUMNS]
_COLUMNS = [
    *("key", "text", "label", "chatter", "user", "time", "day", "other_columns"),
    *("is_batch", "run_key", *_JSON_COLUMNS, *_RESULT_COLUMNS),
]
_DTYPES = {
    **dict.fromkeys(["key", "language", "run_key", "name", "correction"], str),
    **dict.fromkeys(["track", "event", "story"], "Int64"),
    **dict.fromkeys(["time", "day", "confidence"], float),
    **dict.fromkeys(["chatter", "is_batch", "is_encoded", "corrected"], bool),
    "block": np.int64,
}


class StateStore:
    """One connection to a state's database. `schema.sql` describes the tables.

    The database uses a rollback journal, not a write-ahead log, so that it is a single file, which
    can be replaced atomically and read from a read-only directory.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        connection.row_factory = sqlite3.Row
        connection.execute(f"PRAGMA cache_size = -{CACHE_KIB}")

    @classmethod
    @contextmanager
    def open_database(cls, path: Path | None, *, create: bool = False) -> Iterator[Self]:
        """Open the database at `path`, or a new one in memory if `path` is None."""
        uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}" if path else ":memory:"
        try:
            with closing(
                sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, autocommit=True, uri=True)
            ) as connection:
                store = cls(connection)
                if create or not path:
                    store._create_schema()
                version = map(store.get_value, ["PRAGMA application_id", "PRAGMA user_version"])
                if tuple(version) != (APPLICATION_ID, FORMAT):
                    raise FedEventError(f"{path} is not a state, or is from a newer FedEvent.")
                yield store
        except sqlite3.Error as error:
            raise FedEventError(f"Cannot use the state {path}: {error}.") from error

    @contextmanager
    def begin_transaction(self, *, write: bool = True) -> Iterator[None]:
        """Commit all of the block's writes or none, or give its reads one snapshot."""
        self.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self.connection.in_transaction:
                self.execute("ROLLBACK")

    def execute(self, sql: str, *parameters: Any) -> sqlite3.Cursor:
        """Run `sql`. A list parameter is passed as JSON, for `json_each`."""
        values = [json.dumps(value) if isinstance(value, list) else value for value in parameters]
        return self.connection.execute(sql, values)

    def get_value(self, sql: str, *parameters: Any) -> Any:
        """Return the first column of the first row, or None."""
        return next(iter(self.execute(sql, *parameters).fetchone() or []), None)

    def get_setting(self, name: str, default: Any = None) -> Any:
        value = self.get_value("SELECT value FROM settings WHERE name = ?", name)
        return default if value is None else json.loads(value)

    def set_setting(self, name: str, value: Any) -> None:
        self.execute("REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def get_origin(self) -> tuple[str, int]:
        """Return the id of this state, and a revision that every change to a message increments."""
        return self.get_setting("id"), self.get_setting("revision", 0)

    def get_next_event_id(self) -> int:
        return self.get_setting("next_event_id", 0)

    def read_messages(self, clause: str = "ORDER BY position", *parameters: Any) -> pd.DataFrame:
        """Return the timeline's messages that an SQL `clause` selects."""
        cursor = self.execute(f"SELECT {', '.join(_COLUMNS)} FROM messages {clause}", *parameters)
        cursor.row_factory = None
        values = np.array(cursor.fetchall(), object).reshape(-1, len(_COLUMNS))
        columns = dict(zip(_COLUMNS, values.T, strict=True))
        for name in _JSON_COLUMNS:
            items = json.loads(f"[{','.join(columns[name])}]")
            columns[name] = np.fromiter(items if name == "id" else map(tuple, items), object)
        return pd.DataFrame(
            {
                name: pd.Series(column, dtype=_DTYPES.get(name, object))
                for name, column in columns.items()
            },
            copy=False,
        )

    def read_messages_by_key(self, keys: Iterable[str]) -> pd.DataFrame:
        clause = "WHERE key IN (SELECT value FROM json_each(?)) ORDER BY position"
        return self.read_messages(clause, list(keys))

    def sample_messages(self, sql: str, ids: Iterable[int]) -> pd.DataFrame:
        """Return the messages whose positions `sql` selects, given each of `ids` in turn."""
        positions = [row[0] for id_ in ids for row in self.execute(sql, id_)]
        clause = "WHERE position IN (SELECT value FROM json_each(?)) ORDER BY position"
        return self.read_messages(clause, positions)

    def select_stored_keys(self, keys: Iterable[str]) -> list[str]:
        sql = "SELECT value FROM json_each(?) JOIN messages ON messages.key = value"
        return [key for (key,) in self.execute(sql, list(keys))]

    def write_messages(self, messages: pd.DataFrame) -> None:
        """Append the messages whose `key` is new, and update the results of the others."""
        is_stored = messages["key"].isin(self.select_stored_keys(messages["key"].tolist()))
        columns = f"({', '.join(_RESULT_COLUMNS)})"
        values = f"({', '.join(f'?{index + 2}' for index in range(len(_RESULT_COLUMNS)))})"
        self.connection.executemany(
            f"UPDATE messages SET {columns} = {values} "
            f"WHERE key = ?1 AND {columns} IS NOT {values}",
            convert_to_rows(messages.loc[is_stored, ["key", *_RESULT_COLUMNS]]),
        )
        self._insert_messages(messages[~is_stored])
        ids = messages[["event", "track", "story"]].to_numpy(float, na_value=-1)
        next_event_id = max(self.get_next_event_id(), int(ids.max(initial=-1)) + 1)
        self.set_setting("next_event_id", next_event_id)
        self.increment_revision()

    def delete_messages(self, keys: Iterable[str]) -> None:
        sql = "DELETE FROM messages WHERE key IN (SELECT value FROM json_each(?))"
        if self.execute(sql, list(keys)).rowcount:
            self.increment_revision()

    def increment_revision(self) -> None:
        self.set_setting("revision", self.get_origin()[1] + 1)

    def read_timeline(self) -> Timeline:
        with self.begin_transaction(write=False):
            return Timeline(
                self.read_messages(), self.get_setting("timeline", {}), self.get_origin()
            )

    def write_timeline(self, timeline: Timeline) -> None:
        """Make the stored messages and settings those of `timeline`."""
        stored_keys = {key for (key,) in self.execute("SELECT key FROM messages")}
        self.delete_messages(stored_keys.difference(timeline.messages["key"].tolist()))
        if len(timeline.messages):
            self.write_messages(timeline.messages)
        self.set_setting("timeline", timeline.settings)

    def _insert_messages(self, messages: pd.DataFrame) -> None:
        texts = np.array(
            [normalize_text(text) or text for text in messages["text"].tolist()], object
        )
        first_position = (
            self.get_value("SELECT seq FROM sqlite_sequence WHERE name = 'messages'") or 0
        ) + 1
        positions = range(first_position, first_position + len(messages))
        table = messages[_COLUMNS].assign(
            **{column: list(map(json.dumps, messages[column])) for column in _JSON_COLUMNS},
            text_hash=pd.util.hash_array(texts).view(np.int64),
            position=positions,
        )
        self.connection.executemany(
            f"INSERT INTO messages ({', '.join(table)}) VALUES ({', '.join('?' * table.shape[1])})",
            convert_to_rows(table),
        )
        self.connection.executemany(
            "INSERT INTO message_words (rowid, text) VALUES (?, ?)",
            zip(positions, map(separate_unspaced_characters, texts), strict=True),
        )

    def _create_schema(self) -> None:
        with self.begin_transaction():
            self.connection.executescript(Path(__file__).with_name("schema.sql").read_text("utf-8"))
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {FORMAT}")
            self.set_setting("id", uuid.uuid4().hex)


def convert_to_rows(table: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Return the rows as tuples of Python values, with None for a missing one."""
    return zip(*(table[name].to_numpy(object, na_value=None) for name in table), strict=True)
