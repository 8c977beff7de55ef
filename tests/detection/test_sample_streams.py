"""The shipped model on sample streams that are kept outside the repository."""

from pathlib import Path

import pandas as pd
import pytest

from fedevent import EventDetector

DIRECTORY = Path(__file__).parents[2].parent / "shared" / "cases" / "state"
pytestmark = pytest.mark.skipif(not DIRECTORY.is_dir(), reason=f"{DIRECTORY} is absent")


def detect_event_sizes(name):
    return EventDetector().fit(DIRECTORY / name).events()["size"].tolist()


def test_file_about_one_event_is_not_split():
    assert max(detect_event_sizes("single_event.csv"), default=0) >= 80


def test_retweets_add_no_events():
    sizes = detect_event_sizes("chatter_retweeted.csv")
    assert 0 < len(sizes) <= len(detect_event_sizes("chatter.csv"))


def test_one_post_per_day_forms_one_event():
    (size,) = detect_event_sizes("one_post_per_day.csv")
    assert size > len(pd.read_csv(DIRECTORY / "one_post_per_day.csv")) / 2
