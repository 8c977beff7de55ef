import csv
import gzip
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow
import pytest
from conftest import write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from fedevent.data import extraction
from fedevent.data import messages as messages_module
from fedevent.data.field_parsers import MAX_CHARACTERS
from fedevent.data.messages import parse_messages, read_fields, read_messages, write_messages
from fedevent.data.read_options import ReadOptions
from fedevent.errors import FedEventError


def write_and_read_messages(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_messages(tmp_path / name, **options)


def test_id_defaults_to_row_number_and_block_to_zero(tmp_path):
    messages = write_and_read_messages(tmp_path, "a.jsonl", '{"text": "one"}\n\n{"text": "two"}\n')
    assert messages[["id", "text", "block"]].to_numpy().tolist() == [[0, "one", 0], [1, "two", 0]]


@pytest.mark.parametrize(
    "table",
    [
        "id,text,event,hashtags\n007,\"Lũ, lụt\",3,\"['a', 'b']\"\n8,地震,,\n",
        "\ufeffID;Text;Event;Hashtags\r\n007;Lũ, lụt;3.0;#a #b\r\n8;地震;N/A;\r\n;;;\r\n",
        "Export of 2 March\n\nid\t text \tevent\thashtags\n007\tLũ, lụt\t3\ta,b\n8\t地震\n",
    ],
)
def test_csv_dialects_match_json_lines(tmp_path, table):
    rows = [
        {"id": "007", "text": "Lũ, lụt", "event": 3, "hashtags": ["a", "b"]},
        {"id": "8", "text": "地震"},
    ]
    expected = read_messages(write_jsonl(tmp_path / "a.jsonl", rows))
    pd.testing.assert_frame_equal(write_and_read_messages(tmp_path, "a.csv", table), expected)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), max_size=5))
def test_csv_round_trips_any_text(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(
            [("id", "text"), (0, "a"), *enumerate(texts)]
        )
    assert read_messages(path)["text"].tolist() == ["a", *texts]


def test_each_day_after_history_is_one_block(tmp_path):
    days = "text,created_at\n" + "".join(f"a,2024-03-0{day}T23:00:00\n" for day in (9, 1, 2, 5, 5))
    assert write_and_read_messages(tmp_path, "a.csv", days)["block"].tolist() == [3, 0, 1, 2, 2]
    assert write_and_read_messages(tmp_path, "a.csv", days, history_days=7)["block"].tolist() == [
        2,
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    "timestamp",
    ["1970-01-14T08:00:00+08:00", "14/01/1970 00:00", "Wed Jan 14 00:00:00 +0000 1970"],
)
def test_time_formats_agree(tmp_path, timestamp):
    assert (
        write_and_read_messages(tmp_path, "a.csv", f"text,created_at\na,{timestamp}")["time"][0]
        == 13 * 86_400
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", " \n", "is empty"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "id,text\n1,\n", "empty in every row"),
        ("a.csv", "id,body\n1,a\n", "no 'text' column"),
        ("a.jsonl", '{"body": "a"}', "no 'text' field"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": "b"}', "not valid JSON"),
        ("a.json", '["a"]', "expected an object"),
        ("a.csv", "text\ncafé".encode("latin-1"), "not UTF-8.*--encoding"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), "not UTF-8.*--encoding"),
        ("a.csv", "id,text\n7,a\n1.76489E+18,b\n", "line 3: 'id' was rounded"),
        ("a.csv", "id;text\n1,76489E+18;a\n", "line 2: 'id' was rounded"),
        ("a.csv", "id,text\n" + "1764890000000120000,a\n" * 3, "line 2: 'id' was rounded"),
        ("a.csv", "text,event,chatter\na,,1\nb,x,1\n", "line 3: 'chatter' is true, but 'event'"),
        ("a.csv", "text,created_at\na,soon\n", "line 2: cannot read the time 'soon'"),
        ("a.csv", "id,text\n1,a,b\n", "line 2: 3 cells under 2 headings"),
        ("a.csv", "text,block\na,first\n", "line 2: 'block' must be a non-negative integer"),
        ("a.csv", "text,block\na,1\nb,\n", "line 3: no 'block'"),
        ("a.csv", "text,created_at\na,03/04/2024\n", "day-first or month-first"),
        pytest.param("a.csv", "text\n" + "a" * (MAX_CHARACTERS + 1), "the limit is", id="long"),
    ],
)
def test_invalid_input_error_names_cause(tmp_path, name, content, cause):
    with pytest.raises(FedEventError, match=cause):
        write_and_read_messages(tmp_path, name, content)


ROWS = [
    {
        "id": 1234567890123456789,
        "text": "Lũ",
        "created_at": "2024-04-03T01:00:00Z",
        "entities": ["Maria"],
    },
    {"id": 7, "text": "2024", "created_at": "2024-04-03T20:00:00Z", "event": 3},
]


def test_parquet_gzip_and_written_messages_match_json_lines(tmp_path):
    expected = read_messages(file := write_jsonl(tmp_path / "a.jsonl", ROWS))
    assert (expected["id"][0], expected["entities"][0]) == (1234567890123456789, ("Maria",))
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
    write_messages(expected, tmp_path / "b.jsonl")
    for name in "a.parquet", "a.jsonl.gz", "b.jsonl":
        pd.testing.assert_frame_equal(read_messages(tmp_path / name), expected)


def test_workbook_skips_title_rows_and_other_sheets(tmp_path):
    table = pd.DataFrame(ROWS).assign(id=[str(ROWS[0]["id"]), 7], text=["Lũ", 2024])
    table["created_at"] = [datetime(2024, 4, 3, 1), datetime(2024, 4, 3, 20)]
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="Notes")
        table.rename(columns=str.upper).to_excel(workbook, startrow=2, startcol=1, index=False)
    actual, expected = (
        read_messages(f) for f in (tmp_path / "a.xlsx", write_jsonl(tmp_path / "a.jsonl", ROWS))
    )
    pd.testing.assert_frame_equal(actual.drop(columns="id"), expected.drop(columns="id"))
    assert actual["id"].tolist() == ["1234567890123456789", 7]
    pd.DataFrame(ROWS).to_excel(tmp_path / "rounded.xlsx")
    with pytest.raises(FedEventError, match="line 2: 'id' was rounded"):
        read_messages(tmp_path / "rounded.xlsx")


def test_options_set_columns_encoding_timezone_and_date_order(tmp_path):
    content = "Tweet,When,text\n地震,03/04/2024 09:00,x\n台风,04/04/2024 04:00,y\n".encode("gbk")
    columns = {"text": "tweet", "Created At": "When"}
    options = ReadOptions.from_options(
        columns=columns, encoding="gbk", timezone="Asia/Shanghai", dayfirst=True
    )
    actual = write_and_read_messages(tmp_path, "a.csv", content, options=options)
    expected = read_messages(write_jsonl(tmp_path / "a.jsonl", ROWS))
    assert (actual["text"].tolist(), actual["time"].tolist()) == (
        ["地震", "台风"],
        [*expected["time"]],
    )
    assert (actual["block"].tolist(), expected["block"].tolist()) == ([0, 1], [0, 0])  # local days


@pytest.mark.parametrize(
    "options", [{"encoding": "utf-9"}, {"timezone": "Mars/Olympus"}, {"columns": {"body": "a"}}]
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(FedEventError, match=next(iter(options))):
        ReadOptions.from_options(**options)


@pytest.mark.parametrize(
    "name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.zip", "a.zst", "a.xz", "a.bz2"]
)
def test_corrupt_file_error_names_path(tmp_path, name):
    with pytest.raises(FedEventError, match=f"Cannot read .*{name}"):
        write_and_read_messages(tmp_path, name, "text\na\n")


COLUMNS = {"id": ["a", "b"], "text": ["one", "two"]}
RECORDS = [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        RECORDS,
        {"data": RECORDS},
        {"a": {"text": "one"}, "b": {"text": "two"}},
        pd.DataFrame(COLUMNS).to_dict(),
        pyarrow.table(COLUMNS),
        pyarrow.record_batch(COLUMNS),
    ],
)
def test_in_memory_sources_match_data_frame(source):
    pd.testing.assert_frame_equal(parse_messages(source), parse_messages(pd.DataFrame(COLUMNS)))


@pytest.mark.parametrize(
    "convert", [list, iter, pd.Series, np.array, lambda texts: pyarrow.chunked_array([texts])]
)
def test_sequence_of_texts_keeps_every_row(convert):
    options = ReadOptions(columns={"text": "body"})
    assert parse_messages(convert(["a", None, ""]), options)["text"].tolist() == ["a", "", ""]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("posts.csv", "got str"),
        ({"id": [1], "text": ["a", "b"]}, "equal lengths"),
        ({"body": ["a"]}, "no 'text' field"),
        ([], "no rows"),
    ],
)
def test_invalid_in_memory_source_error_names_cause(source, cause):
    with pytest.raises(FedEventError, match=cause):
        parse_messages(source)


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["Post.Title", "post.parts.0"], "user": "by.name"},
        [("text", "Post.Title"), ("user", "by.name"), ("text", "post.parts.0")],
    ],
)
def test_dotted_paths_are_resolved_and_joined(columns):
    records = [
        {"post": {"title": "Fire", "parts": ["at the mill"]}, "by.name": "ann"},
        {"post": {"title": "Flood", "parts": []}},
    ]
    messages = parse_messages(records, ReadOptions(columns=columns))
    assert messages[["text", "user"]].to_numpy().tolist() == [
        ["Fire at the mill", "ann"],
        ["Flood", None],
    ]
    with pytest.raises(FedEventError, match=r"no 'post\.titel' field"):
        parse_messages(records, ReadOptions(columns={"text": ["post.title", "post.titel"]}))


def test_optional_field_of_unexpected_shape_is_reported_and_ignored(caplog):
    record = {"text": "a", "id": {"$oid": "f0"}, "created_at": [1], "hashtags": "['cut", "user": {}}
    message = parse_messages([record]).iloc[0]
    assert message[["id", "hashtags", "user"]].tolist() == ["f0", (), None]
    assert "invalid values of 'created_at': line 1." in caplog.text
    assert "invalid values of 'hashtags': line 1." in caplog.text


def test_chatter_round_trips_and_is_not_hashed(tmp_path):
    content = "text,chatter\na,TRUE\nb,1.0\nc,Yes\nd,WAHR\ne,FALSE\nf,0\ng,\n"
    messages = write_and_read_messages(tmp_path, "a.csv", content)
    assert messages["chatter"].dtype == bool
    assert messages["chatter"].tolist() == [True] * 4 + [False] * 3
    assert messages["key"].tolist() == parse_messages(list("abcdefg"))["key"].tolist()
    write_messages(messages.assign(event=["fire", *[None] * 6]), tmp_path / "b.jsonl")
    expected = [False, *messages["chatter"][1:]]
    assert read_messages(tmp_path / "b.jsonl")["chatter"].tolist() == expected


X_ID = "1764890000000000101"


@pytest.mark.parametrize(
    ("record", "expected"),
    [  # The expected keys were computed by release 0.1.0.
        ({"text": "a"}, "me5aad84490c1d0f7"),
        ({"id": X_ID, "text": "a"}, "m62d094a74263fabe"),
        ({"id": X_ID, "text": "a", "createdAt": "2024-03-14T14:02:00Z"}, "m62d094a74263fabe"),
        (
            {"id": X_ID, "text": "a", "author_id": "9", "author.username": "ann"},
            "m62d094a74263fabe",
        ),
        ({"id": X_ID, "text": "a", "retweeted_status": {"full_text": "a b"}}, "m62d094a74263fabe"),
        (
            {"tweet_id": X_ID, "text": "a", "created_at": "2024-03-14T14:02:00.123Z"},
            "maf3453d295c30714",
        ),
        (
            {"text": "a", "user": "ann", "created_at": "Thu Mar 14 14:02:07 +0000 2024"},
            "m6b526562a6c0da19",
        ),
    ],
)
def test_inferred_fields_do_not_change_stored_keys(record, expected):
    assert parse_messages([record])["key"][0] == expected


def test_inferred_time_distinguishes_messages_without_id():
    keys = {parse_messages([{"text": "a", "date": f"2024-03-0{day}"}])["key"][0] for day in (1, 2)}
    assert len(keys) == 2


def test_rounded_ids_are_allowed_in_other_tables():
    table = read_fields([{"event": "a", "id": "1.76489E+18"}], ["event", "id"])
    assert table.to_dict("index") == {1: {"event": "a", "id": "1.76489E+18"}}


def test_oversized_block_is_rejected_before_input_is_exhausted(monkeypatch):
    monkeypatch.setattr(messages_module, "MAX_BLOCK_SIZE", 10)
    monkeypatch.setattr(extraction, "BATCH_ROWS", 4)
    records = ({"text": "a", "created_at": "2024-03-01"} for _ in range(100))
    with pytest.raises(FedEventError, match="The limit is 10"):
        parse_messages(records)
    assert len(list(records)) == 100 - 12
    records = [{"text": "a", "created_at": f"2024-03-0{day}"} for day in (1, 2, 3) * 10]
    assert len(parse_messages(records)) == 30
