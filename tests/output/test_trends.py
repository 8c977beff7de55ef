"""Trends from hand-written message times."""

import numpy as np
import pandas as pd
import pytest

from fedevent.output.trends import compute_trends

THREE_DAYS = {  # hours since midnight of the first day
    "growing": [9, 33, 33, 57, 57, 57],
    "fading": [9, 33, 33, 33, 57, 57],
    "steady": [9, 33, 33, 57, 57],
    "quiet": [9, 33],
    "new": [57, 58],
}


def compute_named_trends(hours_by_event, block_hours=24):
    rows = [(event, hour) for event, hours in hours_by_event.items() for hour in hours]
    table = pd.DataFrame(rows, columns=["event", "hour"])
    messages = table.assign(
        time=table["hour"] * 3600.0,
        day=table["hour"] // 24,
        block=(table["hour"] // block_hours).ffill(),
    )
    return compute_trends(messages).to_dict()


@pytest.mark.parametrize(
    "extra_hours", [[], [-72], [24 * 365], [24 * 365 * 75, 24 * 365 * 76], [np.nan]]
)
def test_isolated_times_change_no_trend(extra_hours):
    trends = compute_named_trends(THREE_DAYS | {None: extra_hours})
    assert trends == {name: name for name in THREE_DAYS}


def test_undated_members_change_no_trend():
    trends = compute_named_trends(THREE_DAYS | {"steady": [*THREE_DAYS["steady"], np.nan]})
    assert trends["steady"] == "steady"


@pytest.mark.parametrize("earlier_hours", [[], [9, 10], [-40, -20, 9, 10]])
def test_event_that_began_two_hours_before_half_past_midnight_is_new(earlier_hours):
    crash_hours = [*np.arange(22.5, 24, 1 / 6), 24.1, 24.3, 24.5]
    assert compute_named_trends({"crash": crash_hours, "old": earlier_hours})["crash"] == "new"


@pytest.mark.parametrize("end_hour", [30, 49, 60, 72, 73])
def test_constant_rate_is_steady_at_any_time_of_day(end_hour):
    assert compute_named_trends({"a": range(end_hour)}) == {"a": "steady"}


def test_windows_without_messages_are_skipped():
    assert compute_named_trends({"a": [9, 9, 177, 177, 345, 345]}) == {"a": "steady"}


def test_window_is_as_long_as_a_given_block():
    hours = {"a": range(0, 24 * 15, 12), "b": [0, 24 * 2, 24 * 10, 24 * 11]}
    assert compute_named_trends(hours, block_hours=24 * 7) == {"a": "steady", "b": "growing"}


def test_blocks_are_compared_without_times():
    events, blocks = list("aaabbbcd"), [0, 1, 1, 0, 0, 1, 0, 1]
    messages = pd.DataFrame({"event": events, "block": blocks, "time": np.nan, "day": np.nan})
    assert compute_trends(messages).tolist() == ["growing", "fading", "quiet", "new"]
