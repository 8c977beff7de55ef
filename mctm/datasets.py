"""Read events from files of any size, keeping only each line's byte offset in memory."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedevent.errors import FedEventError
from mctm.recipe import Recipe

MAX_PART_LENGTH = 300  # characters


class Triple(NamedTuple):
    """An event. Each part is one or more words, separated by single spaces."""

    subject: str
    predicate: str
    object: str

    def __str__(self) -> str:
        return " ".join(self)


def parse_triple(parts: Any) -> Triple:
    """Return the event with these `parts`, or raise ValueError."""
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"an event must be a list of three strings, got {parts!r:.60}")
    if len(parts) != 3:
        raise ValueError(f"expected a subject, a predicate and an object, got {len(parts)} parts")
    event = Triple(*(" ".join(part.split()) for part in parts))
    for role, part in zip(Triple._fields, event, strict=True):
        if not 0 < len(part) <= MAX_PART_LENGTH:
            raise ValueError(
                f"the {role} must have 1 to {MAX_PART_LENGTH} characters, got {len(part)}"
            )
    return event


class IndexedLineFile[Item]:
    """Random access to a UTF-8 file with one item per line. The constructor validates each line.

    Args:
        parse: Returns a line's item or None to skip the line, or raises ValueError.
    """

    def __init__(self, path: Path, parse: Callable[[str], Item | None]) -> None:
        self.path, self._parse = path, parse
        offsets, offset, digest = array("q"), 0, hashlib.sha256()
        if not path.is_file():
            raise FedEventError(f"{path} is missing.")
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                try:
                    if self._parse_line(line) is not None:
                        offsets.append(offset)
                except UnicodeDecodeError as error:
                    raise FedEventError(f"{path}, line {line_number}: not UTF-8 text.") from error
                except (ValueError, RecursionError) as error:
                    raise FedEventError(f"{path}, line {line_number}: {error}.") from error
                offset += len(line)
                digest.update(line)
        if not offsets:
            raise FedEventError(f"{path} is empty.")
        self._offsets, self.digest = offsets, digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Item]:
        return self.read_items(range(len(self)))

    def read_items(self, indices: Iterable[int]) -> Iterator[Item]:
        """Yield the items at `indices`, reading them from disk."""
        with self.path.open("rb") as file:
            for index in indices:
                file.seek(self._offsets[index])
                if (item := self._parse_line(file.readline())) is not None:
                    yield item

    def _parse_line(self, line: bytes) -> Item | None:
        text = line.decode().removeprefix("\ufeff").rstrip()
        return self._parse(text) if text else None


def read_triples(path: Path) -> IndexedLineFile[Triple]:
    """Open a tab-separated file with a subject, a predicate and an object on each line."""

    def parse_row(line: str) -> Triple | None:
        event = parse_triple(line.split("\t"))
        return None if tuple(map(str.lower, event)) == Triple._fields else event  # a header

    return IndexedLineFile(path, parse_row)


def parse_json_field(line: str, name: str) -> Any:
    """Return the field `name` of the JSON object in `line`."""
    try:
        return json.loads(line)[name]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"expected a JSON object with '{name}'") from error


def parse_triples(events: Any) -> list[Triple]:
    """Parse a non-empty JSON list of events."""
    if not (isinstance(events, list) and events):
        raise ValueError("expected a non-empty list of events")
    return [parse_triple(event) for event in events]


class CooccurrenceIndex:
    """Maps each event to the chains that contain it, in a file of `{"events": [...]}` lines."""

    def __init__(self, path: Path) -> None:
        self.lines = IndexedLineFile(
            path, lambda line: parse_triples(parse_json_field(line, "events"))
        )
        entries = (
            (_hash_event(event), row) for row, chain in enumerate(self.lines) for event in chain
        )
        self._index = np.fromiter(entries, [("key", np.uint64), ("row", np.int64)])
        self._index.sort(order=["key", "row"])
        self._keys = np.ascontiguousarray(self._index["key"])

    def sample_cooccurring_events(
        self, events: Sequence[Triple], rng: np.random.Generator
    ) -> list[Triple]:
        """Sample an event from a chain of each of `events`, or the event itself if it has none."""
        sampled_events = []
        for event in events:
            key = np.uint64(_hash_event(event))
            rows = self._index["row"][
                self._keys.searchsorted(key) : self._keys.searchsorted(key, "right")
            ]
            chains = self.lines.read_items(rng.permutation(rows)[:1])
            candidates = [other for chain in chains for other in chain if other != event] or [event]
            sampled_events.append(candidates[rng.integers(len(candidates))])
        return sampled_events


class TrainingCorpus:
    """The triples at `path`, which is a file or holds `triples.tsv`, and their `chains.jsonl`."""

    def __init__(self, path: Path) -> None:
        self.triples = read_triples(path if path.is_file() else path / "triples.tsv")
        if len(self.triples) < 2:
            raise FedEventError(f"{self.triples.path} needs at least 2 triples, but has 1.")

    @cached_property
    def chains(self) -> CooccurrenceIndex:
        return CooccurrenceIndex(self.triples.path.parent / "chains.jsonl")

    def compute_run_digest(self, recipe: Recipe) -> str:
        """Return a digest of `recipe` and of the files that it trains on."""
        chains_digest = self.chains.lines.digest if recipe.cooccurrence_weight else None
        sources = [recipe.dump_digest_json(), self.triples.digest, chains_digest]
        return hashlib.sha256(str(sources).encode()).hexdigest()


def _hash_event(event: Triple) -> int:
    return int.from_bytes(hashlib.blake2b("\t".join(event).encode(), digest_size=8).digest())
