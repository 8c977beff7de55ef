import math
import random

import pandas as pd
import pytest

from fedevent.data.messages import parse_messages
from fedevent.data.read_options import ReadOptions
from fedevent.errors import FedEventError

UNIX_TIME = 1710424920  # 2024-03-14 14:02 UTC
NAIVE_VALUES = [
    "2024-03-14 14:02",
    "2024/3/14 2:02 PM",
    "202403141402",
    "20240314140200",
    "14:02 14/03/2024",
    "14.03.24 14.02",
    "14-Mar-2024 02:02PM",
    "2:02 PM · Mar 14, 2024",
    "14 mars 2024 14:02",
    "2024年3月14日 下午2:02",
    "2024年03月14日 星期四 14时02分",
    "45365.584722222",
]
ZONED_VALUES = [
    "2024-03-14T14:02:00Z",
    "2024-03-14 22:02:00+0800",
    "2024-03-14 09:02:00 EST",
    "2024-03-14 19:32 IST",
    "2024-03-14 22:02 GMT+8",
    "Thu, 14 Mar 2024 14:02:00 +0000",
    "Thu Mar 14 22:02:00 +0800 2024",
    "Thu Mar 14 2024 15:02:00 GMT+0100 (Central European Standard Time)",
    *(str(UNIX_TIME * scale) for scale in (1, 10**3, 10**6, 10**9)),
]


def parse_times(values, **options):
    columns = {"text": ["a"] * len(values), "created_at": values}
    return parse_messages(columns, ReadOptions(**options))["time"].tolist()


def convert_to_unix(*values):
    return [pd.Timestamp(value, tz="UTC").timestamp() for value in values]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("zone", "offset"), [("UTC", 0), ("Asia/Shanghai", 8 * 3600)])
def test_formats_agree_in_any_row_order(seed, zone, offset):
    expected = dict.fromkeys(NAIVE_VALUES, UNIX_TIME - offset)
    expected |= dict.fromkeys(ZONED_VALUES, UNIX_TIME)
    values = random.Random(seed).sample(list(expected), len(expected))
    assert dict(zip(values, parse_times(values, timezone=zone), strict=True)) == expected


def test_twelve_hour_clock():
    values = [f"3/14/2024 {clock}" for clock in ("12:05 AM", "11:59:58 AM", "12:05 PM", "1:10 PM")]
    clocks = "00:05", "11:59:58", "12:05", "13:10"
    assert parse_times(values) == convert_to_unix(*(f"2024-03-14 {clock}" for clock in clocks))


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["03/04/2024", "13/04/2024"], {}, "2024-04-03"),
        (["03/04/2024", "03/13/2024"], {}, "2024-03-04"),
        (["03/05/24"], {"dayfirst": False}, "2024-03-05"),
        (["03/05/24"], {"dayfirst": True}, "2024-05-03"),
        (["24-03-05", "24-03-06"], {}, "2024-03-05"),
        (["2024/03/05 1:00 AM"], {"dayfirst": True}, "2024-03-05 01:00"),
        (["Tue Mar 05 08:00:00 CST 2024"], {"timezone": "Asia/Shanghai"}, "2024-03-05"),
        (["31 May 2024", "1 Jun 2024"], {}, "2024-05-31"),
    ],
)
def test_options_and_other_rows_resolve_ambiguity(values, options, expected):
    assert parse_times(values, **options)[:1] == convert_to_unix(expected)
    assert parse_times(values[::-1], **options)[-1:] == convert_to_unix(expected)


def test_contradictory_date_orders_are_rejected():
    with pytest.raises(FedEventError, match="line 3: '03/04/2024' could be day-first"):
        parse_times(["13/04/2024", "04/13/2024", "03/04/2024"])
    with pytest.raises(FedEventError, match="line 1: cannot read the time"):
        parse_times(["04/13/2024"], dayfirst=True)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
@pytest.mark.parametrize(
    "value",
    [
        *("", "0", "soon", "14:02", "2024-13-05", "0000-00-00 00:00:00", "0001-01-01T00:00:00Z"),
        *("1/1/0001 12:00:00 AM", "1970-01-01", "2026-03-14", "2099-01-01", "9999-12-31 23:59:59"),
    ],
)
def test_implausible_time_is_reported_and_changes_no_other_row(caplog, value, zone):
    records = [{"text": "a", "created_at": f"2024-03-1{day} 12:00"} for day in range(6)]
    options = ReadOptions(timezone=zone)
    messages = parse_messages([*records, {"text": "b", "created_at": value}], options)
    pd.testing.assert_frame_equal(messages[:6], parse_messages(records, options))
    assert messages.loc[6, ["time", "day"]].isna().all()
    assert [message.endswith("no time: line 7.") for message in caplog.messages] == [True]


def test_sparse_stream_has_no_outliers():
    values = ["2001", "2008", "2012", "2015", "2019", "2024"]
    assert parse_times(values) == convert_to_unix(*values)


def test_warning_length_is_bounded(caplog):
    parse_times(["2024-03-14", *[""] * 500])
    assert caplog.messages[0].endswith("line 11 and 490 more.")


def test_many_invalid_times_are_rejected_unless_column_was_inferred(caplog):
    with pytest.raises(FedEventError, match="line 2: cannot read the time 'soon'"):
        parse_times(["2024-03-14", *["soon"] * 6])
    assert math.isnan(parse_messages([{"text": "a", "date": "soon"}])["time"][0])
    assert "no time: line 1." in caplog.text


def test_x_ids_supply_missing_times():
    snowflake = (UNIX_TIME * 1000 - 1288834974657) * 2**22 + 12345
    assert parse_messages([{"id": snowflake, "text": "a"}])["time"][0] == UNIX_TIME


@pytest.mark.parametrize(
    "message_id",
    ["7", "5011958843573821", "112094380000000001", "7346100000000000001"],
    ids=["row_number", "weibo", "mastodon", "tiktok"],
)
def test_other_ids_supply_no_times(message_id):
    assert math.isnan(parse_messages([{"id": message_id, "text": "a"}])["time"][0])
