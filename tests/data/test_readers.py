"""Containers, encodings, JSON streaming and delimited text."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from compression import zstd

import pandas as pd
import pytest

from fedevent.data import containers, json_reader
from fedevent.data.messages import parse_messages
from fedevent.data.readers import list_message_files, split_stem_and_suffix
from fedevent.errors import FedEventError

RECORDS = [{"id": "1", "text": "Lũ lụt"}, {"id": "2", "text": "地震"}]
CSV = "id,text\n1,Lũ lụt\n2,地震\n"
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_and_parse(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_messages(tmp_path / name)


FILES = {
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "a.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "RS_2024-03.zst": zstd.compress(JSON_LINES.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.parquet.gz": gzip.compress(pd.DataFrame(RECORDS).to_parquet()),
    "a.zip": create_zip({"a/b.csv": CSV, "__MACOSX/a/._b.csv": "\0", "notes.txt": "x"}),
    "days.zip": create_zip({"2.json": json.dumps(RECORDS[1]), "1.csv": "id,text\n1,Lũ lụt"}),
    "utf16.csv": ("\ufeff" + CSV.replace("\n", "\r\n")).encode("utf-16-be"),
    "excel.txt": CSV.replace(",", "\t").encode("utf-16"),
    "commas.txt": CSV,
    "concatenated.csv": "\ufeffid,text\r1,Lũ lụt\r\ufeffid,text\r2,地震",
}


@pytest.mark.parametrize("chunk_bytes", [7, containers.CHUNK_BYTES])
@pytest.mark.parametrize("name", FILES)
def test_container_matches_records(tmp_path, monkeypatch, name, chunk_bytes):
    monkeypatch.setattr(containers, "CHUNK_BYTES", chunk_bytes)
    messages = write_and_parse(tmp_path, name, FILES[name])
    pd.testing.assert_frame_equal(messages, parse_messages(RECORDS))


def test_plain_text_has_one_post_per_line_unless_it_is_a_table(tmp_path):
    messages = write_and_parse(tmp_path, "a.txt", "Call, text, or write\n\nb\tc\n")
    assert messages["text"].tolist() == ["Call, text, or write", "b\tc"]
    with pytest.raises(FedEventError, match="--column text=NAME"):
        write_and_parse(tmp_path, "a.txt", "id\tbody\n1\ta\n")


def test_json_document_larger_than_record_limit_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "CHUNK_BYTES", 500)
    monkeypatch.setattr(json_reader, "MAX_RECORD_CHARACTERS", 2000)
    records = [{"id": index, "text": f"post {index}"} for index in range(400)]
    document = {"about": "", "chats": {"list": [{"id": 7, "messages": records}]}, "count": 1.5}
    messages = write_and_parse(tmp_path, "a.json", json.dumps(document))
    assert messages[["id", "text"]].to_dict("records") == records
    with pytest.raises(FedEventError, match="line 1: the limit is 2,000"):
        write_and_parse(tmp_path, "a.json", json.dumps({"text": "a" * 9000}))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.json.gz", "a.parquet.gz"])
def test_decompression_stops_at_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(containers, "MIN_DECOMPRESSED_LIMIT_BYTES", 1000)
    truncated = gzip.compress(b" " * 10**7)[:-20]  # reading to the end would raise EOFError
    with pytest.raises(FedEventError, match="decompresses to more than"):
        write_and_parse(tmp_path, name, truncated)


@pytest.mark.parametrize("name", ["a.zip", "a.xlsx"])
def test_oversized_archive_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.setattr(containers, "MIN_DECOMPRESSED_LIMIT_BYTES", 1000)
    with pytest.raises(FedEventError, match="decompresses to more than"):
        write_and_parse(tmp_path, name, create_zip({"a.csv": " " * 10**6}))


@pytest.mark.parametrize(
    "texts",
    [
        ['"opens', "between", 'closes"', "after"],
        ['"opens', 'closes"'],
        ['"A phrase" and more', "after"],
        ["before", '"never closed', "after"],
    ],
)
@pytest.mark.parametrize("row_format", ["{0}\t{1}", "{1}\t{0}"])
def test_stray_quotes_in_tsv_are_text(tmp_path, caplog, texts, row_format):
    lines = [row_format.format(*row) for row in [("id", "text"), *enumerate(texts)]]
    assert write_and_parse(tmp_path, "a.tsv", "\n".join(lines))["text"].tolist() == texts
    assert "unbalanced quotes were read as text: line" in caplog.text


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_valid_quoting_keeps_line_breaks(tmp_path, caplog, delimiter):
    texts = ['Toll rises to\n1,000, "officials" say', "a, b\n\nc, d"]
    content = pd.DataFrame({"id": [1, 2], "text": texts}).to_csv(sep=delimiter, index=False)
    assert write_and_parse(tmp_path, "a.csv", content)["text"].tolist() == texts
    assert not caplog.text


@pytest.mark.parametrize(
    "content",
    [
        'id,user,text\n1,ann,"opens\n2,bob,between\n3,cy,closes"\n',
        'text,created_at\n"opens,2024-03-14\ncloses",2024-03-15\n',
    ],
)
def test_stray_quotes_in_csv_are_rejected(tmp_path, content):
    with pytest.raises(FedEventError, match="line 2: an unbalanced quote merges"):
        write_and_parse(tmp_path, "a.csv", content)


def test_list_message_files_includes_plain_text_on_request(tmp_path):
    expected = ["a.json", "b.csv.xz", "c-2024.03.zip", "d.zst"]
    for name in [*expected, "e.txt", "README.txt", "f.tar.gz", ".g.csv", "~$h.xlsx", "i.toml"]:
        (tmp_path / name).touch()
    paths = list_message_files(tmp_path)
    assert [path.name for path in paths] == expected
    assert [split_stem_and_suffix(path)[0] for path in paths] == ["a", "b", "c-2024.03", "d"]
    assert list_message_files(tmp_path, include_plain_text=True) == [*paths, tmp_path / "e.txt"]
