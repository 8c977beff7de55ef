"""Store replies on disk, so that a repeated request needs no recomputation."""

from pathlib import Path

from flwr.app import RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto

from fedevent.common.storage import stage_writes


def write_journal_entry(content: RecordDict, path: Path) -> None:
    """Write a message's `content` to `path` atomically."""
    with stage_writes(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(
            recorddict_to_proto(content).SerializeToString()
        )


def read_journal_entry(path: Path) -> RecordDict:
    """Read the content that `write_journal_entry` wrote to `path`."""
    return recorddict_from_proto(RecordDictProto.FromString(path.read_bytes()))
