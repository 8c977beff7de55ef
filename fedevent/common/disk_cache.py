"""An SQLite cache of values computed from texts, keyed by each text's hash."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from fedevent.errors import FedEventError


def get_cache_directory() -> Path:
    """Return `$FEDEVENT_CACHE`, by default FedEvent's directory in the user's cache."""
    directory = Path(os.environ.get("FEDEVENT_CACHE") or user_cache_path("fedevent"))
    return directory.expanduser().absolute()


def get_or_compute_values(
    table: Literal["vectors", "entities"],
    fingerprint: str,
    texts: Sequence[str],
    compute_values: Callable[[list[str]], Iterable[bytes]],
) -> list[bytes]:
    """Return a value per text, calling `compute_values` only for cache misses.

    `fingerprint` identifies `compute_values`: each fingerprint has its own database.
    """
    get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = get_cache_directory() / f"{table}-1-{_hash_text(fingerprint).hex()}.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=600)) as database:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} (digest BLOB PRIMARY KEY, value)")
            query = f"SELECT * FROM {table} WHERE digest = ?"
            distinct_texts = dict.fromkeys(texts)
            values = {
                text: value
                for text in distinct_texts
                for _, value in database.execute(query, [_hash_text(text)])
            }
            if missing_texts := [text for text in distinct_texts if text not in values]:
                values |= zip(missing_texts, compute_values(missing_texts), strict=True)
                with database:
                    rows = ((_hash_text(text), values[text]) for text in missing_texts)
                    database.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?)", rows)
    except sqlite3.Error as error:
        raise FedEventError(f"Cannot use the cache {path}: {error}. It can be deleted.") from error
    return [values[text] for text in texts]


def _hash_text(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
