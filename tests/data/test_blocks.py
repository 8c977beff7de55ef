"""Block numbers from days, for one input and across inputs."""

import numpy as np
import pandas as pd
import pytest

from fedevent.data.blocks import assign_ids_and_blocks, merge_blocks

YEAR_2099 = 47_200  # days since 1970


def build_messages(days, prefix="m", label=None):
    days = pd.Series(days, dtype=float)
    keys = [f"{prefix}{index}" for index in days.index]
    columns = {"key": keys, "id": None, "block": None, "event": label}
    return pd.DataFrame(columns | {"day": days, "time": days * 86_400})


@pytest.mark.parametrize(
    ("days", "history_days", "expected"),
    [
        ([9, 5, 7, 5], 1, [2, 0, 1, 0]),
        ([1, 2, 3, 4, 5], 7, [0, 0, 1, 2, 3]),
        ([np.nan, 5, 7, np.nan, 5], 1, [0, 0, 1, 1, 0]),
        ([np.nan, np.nan], 1, [0, 0]),
        ([5, YEAR_2099, 7], 1, [0, 0, 1]),
        ([YEAR_2099, YEAR_2099 + 1], 1, [0, 1]),
    ],
)
def test_blocks_follow_date_order(days, history_days, expected):
    messages = assign_ids_and_blocks(build_messages(days), history_days=history_days)
    assert messages["block"].tolist() == expected
    assert messages["id"].tolist() == list(range(len(days)))


def test_future_time_is_cleared_with_a_warning(caplog, monkeypatch):
    monkeypatch.setattr("fedevent.data.blocks.logger.handlers", [caplog.handler])
    messages = assign_ids_and_blocks(build_messages([5, YEAR_2099, 7]))
    assert messages["time"].isna().tolist() == [False, True, False]
    assert "1 message(s) because it is in the future. The first has id 1." in caplog.text


@pytest.mark.parametrize(
    ("days", "expected", "expected_stored"),
    [
        ([7, 9], [1, 2], [0, 1]),
        ([6, 2], [2, 0], [1, 3]),
        ([np.nan, np.nan], [2, 2], [0, 1]),
        ([np.nan], [1], [0, 1]),
        ([YEAR_2099, YEAR_2099], [1, 1], [0, 1]),
    ],
)
def test_new_days_are_inserted_in_date_order(days, expected, expected_stored):
    stored = assign_ids_and_blocks(build_messages([5, 7], "stored"))
    messages, stored = merge_blocks(build_messages(days), stored)
    assert (messages["block"].tolist(), stored["block"].tolist()) == (expected, expected_stored)


def test_repeated_undated_input_keeps_its_block():
    stored = assign_ids_and_blocks(build_messages([np.nan, np.nan]))
    messages, _ = merge_blocks(build_messages([np.nan] * 3), stored)
    assert messages["block"].tolist() == [0, 0, 1]


def test_blocks_stored_in_arrival_order_are_sorted():
    stored = build_messages([5, 9, 7], "stored").assign(block=[0, 1, 2])
    messages, stored = merge_blocks(build_messages([9]), stored)
    assert (messages["block"].tolist(), stored["block"].tolist()) == ([2], [0, 2, 1])


@pytest.mark.parametrize(("label", "expected"), [("flood", [0, 0, 1, 2]), (None, [1, 1, 2, 3])])
def test_labeled_history_stays_block_zero(label, expected):
    stored = assign_ids_and_blocks(build_messages([5, 7, 8, 9], "stored", label), history_days=7)
    messages, stored = merge_blocks(build_messages([2, 6]), stored, history_days=7)
    assert (messages["block"].tolist(), stored["block"].tolist()) == ([0, expected[0]], expected)
