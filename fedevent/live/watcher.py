"""Add the messages of a directory, a file or a pipe to a state as they arrive."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedevent.data.containers import read_file_signature
from fedevent.data.follower import (
    InvalidLinesError,
    LastRow,
    LineCursor,
    parse_valid_lines,
    read_new_lines,
    read_pipe,
    read_whole_file,
)
from fedevent.data.read_options import ReadOptions
from fedevent.data.readers import JsonLines, list_message_files
from fedevent.data.timestamps import compute_day_indices
from fedevent.errors import FedEventError
from fedevent.live.alerts import record_alerts, record_splits
from fedevent.live.desk import Desk
from fedevent.output.summaries import update_summaries
from fedevent.tracking.incremental import assign_blocks, cluster_batches, track_batch

POLL_SECONDS = 0.2
LINE_SUFFIXES = (".jsonl", ".ndjson")

logger = logging.getLogger(__name__)


@dataclass
class Watcher:
    """Its generators yield after each commit and while idle, so that a caller can send alerts.

    A batch, its summaries and its alerts are one transaction, and a stored `key` is skipped. So
    after a crash, reading the source again loses and duplicates nothing.
    """

    desk: Desk
    options: ReadOptions
    alert_size: int
    error_count: int = 0
    _signatures: dict[Path, str] = field(default_factory=dict)  # of the files as last read

    def follow_pipe(self, descriptor: int) -> Iterator[None]:
        for lines in read_pipe(descriptor, "Standard input", timeout=1):
            yield from self._add_lines(lines)
            yield

    def follow_path(self, source: Path, *, once: bool) -> Iterator[None]:
        """A file other than JSON Lines is read when it is unchanged between two polls."""
        previous: dict[Path, str] = {}
        while True:
            paths = (
                list_message_files(source, include_plain_text=True) if source.is_dir() else [source]
            )
            for path in paths:
                try:
                    signature = read_file_signature(path)
                    is_stable, previous[path] = previous.get(path) == signature, signature
                    has_lines = path.suffix.lower() in LINE_SUFFIXES
                    if signature != self._signatures.get(path) and (once or is_stable or has_lines):
                        self._signatures[path] = signature
                        yield from self._read_lines(path) if has_lines else self._read_file(path)
                except FileNotFoundError:
                    continue  # renamed since it was listed
            yield
            if once:
                return
            time.sleep(POLL_SECONDS)

    def add_messages(self, messages: pd.DataFrame) -> Iterator[None]:
        """Detect and store the new ones of the loader's `messages`, in time order."""
        desk, matcher = self.desk, self.desk.detector.build_matcher(self.desk.embedder)
        is_copy = messages["id"].notna() & messages.duplicated(
            ["id", "block", "time", "user", "text"]
        )
        messages = messages[~is_copy].drop_duplicates("key")
        if messages["time"].isna().all():
            messages = messages.assign(time=time.time())
            messages["day"] = compute_day_indices(messages["time"], self.options.timezone)
        with desk.open_reader() as store:
            messages = messages[~messages["key"].isin(store.select_stored_keys(messages["key"]))]
            if messages.empty:
                return
            messages = messages.sort_values(["time", "block"], kind="stable")
            batches = cluster_batches(store, messages, desk.detector, desk.embedder)
        for batch, clusters in batches:
            with desk.open_writer() as store:
                batch = batch[~batch["key"].isin(store.select_stored_keys(batch["key"]))]
                if batch.empty:  # another process has added them
                    continue
                batch = assign_blocks(store, batch)
                min_block = int(batch["block"].min()) - matcher.config.max_inactive_blocks
                results = track_batch(store, batch, clusters, matcher, min_block)
                record_splits(store, results, self.alert_size)
                store.write_messages(results)
                previous_sizes = update_summaries(store, desk.embedder)
                record_alerts(store, results.loc[batch["key"]], previous_sizes, self.alert_size)
            logger.info("Stored messages: %d", len(batch))
            yield

    def _add_lines(self, lines: JsonLines) -> Iterator[None]:
        tables, errors = parse_valid_lines(lines, self.options)
        self._report_errors(errors)
        if tables:
            messages = pd.concat(tables, ignore_index=True)
            for _, rows in messages.groupby(messages["block"].isna()):
                yield from self.add_messages(rows)

    def _read_lines(self, path: Path) -> Iterator[None]:
        setting = f"cursor:{path.absolute()}"
        with self.desk.open_reader() as store:
            cursor = LineCursor(**store.get_setting(setting, {}))
        try:
            for lines, next_cursor in read_new_lines(path, cursor):
                yield from self._add_lines(lines)
                with self.desk.open_writer() as store:
                    store.set_setting(setting, next_cursor.model_dump())
        except (InvalidLinesError, PermissionError) as error:
            self._report_errors([str(error)])

    def _read_file(self, path: Path) -> Iterator[None]:
        setting, signature = f"file:{path.absolute()}", self._signatures[path]
        with self.desk.open_reader() as store:
            stored_signature, previous = store.get_setting(setting, [None, None])
            if signature == stored_signature:
                return
            try:
                messages, last_row, truncated_keys = read_whole_file(
                    path,
                    self.options,
                    previous and LastRow(**previous),
                    lambda key: bool(store.select_stored_keys([key])),
                )
            except (FedEventError, OSError) as error:
                self._report_errors([str(error)])
                return
        with self.desk.open_writer() as store:
            store.delete_messages(truncated_keys)
            store.set_setting(setting, [None, last_row and last_row.model_dump()])
        yield from self.add_messages(messages)
        with self.desk.open_writer() as store:
            store.set_setting(setting, [signature, last_row and last_row.model_dump()])

    def _report_errors(self, errors: Iterable[str]) -> None:
        for error in errors:
            logger.error("%s", error)
            self.error_count += 1
