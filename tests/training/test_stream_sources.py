import pytest
from conftest import write_jsonl

from fedevent.errors import FedEventError
from fedevent.training.stream_sources import read_labeled_messages

LABELS = {"fire": {"event": "fire"}, "vote": {"event": "vote"}, "chatter": {"chatter": True}}


@pytest.fixture
def paths(tmp_path):
    posts_by_file = {
        "a": [("fire", 0), ("chatter", 0), ("unlabeled", 0), ("vote", 1)],
        "b": [("fire", 0)],
    }
    return [
        write_jsonl(
            tmp_path / f"{name}.jsonl",
            [{"text": text, "block": block} | LABELS.get(text, {}) for text, block in posts],
        )
        for name, posts in posts_by_file.items()
    ]


def read_texts(*arguments):
    tables = read_labeled_messages(*arguments)
    return {path.stem: table["text"].tolist() for path, table in tables.items()}


def test_history_gives_block_0_and_stream_gives_every_block(paths):
    assert read_texts(paths[:1], [], []) == {"a": ["fire", "chatter"]}
    assert read_texts([], paths[:1], []) == {"a": ["fire", "chatter", "vote"]}


def test_excluded_file_and_its_events_are_left_out(paths):
    assert read_texts([], paths, paths[1:]) == {"a": ["chatter", "vote"]}
    with pytest.raises(FedEventError, match="no file to train on"):
        read_labeled_messages([], paths, paths)
