import csv
import json
import logging
import subprocess
import sys

import pandas as pd
import pytest
from conftest import (
    LABELED_MESSAGES_A,
    LABELED_MESSAGES_B,
    UNLABELED_MESSAGES,
    generate_messages,
    read_jsonl,
    write_jsonl,
)
from stream_builder import build_stream, cluster_by_label

from fedevent import EventDetector
from fedevent.cli.detect import parse_columns
from fedevent.cli.main import run_command_line


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command in this process, and return its exit status or message, and its output."""

    # These would change process-wide state beyond the test.
    monkeypatch.setattr("simulations.cli.configure_logging", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.excepthook", sys.excepthook)
    monkeypatch.setattr("logging._logRecordFactory", logging.getLogRecordFactory())

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedevent", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            run_command_line()
        return exit_info.value.code, capsys.readouterr().out

    return run_command


def test_train_detect_and_score(run_cli, tiny_bert, tmp_path):
    rows, model = generate_messages([10, 5]), tmp_path / "model"
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    write_jsonl(tmp_path / "streams" / "b.jsonl", generate_messages([6, 6], seed=1))
    one_event = [{"text": word, "event": "other"} for word in ("bad", "bag")]  # too few to train on
    excluded = write_jsonl(tmp_path / "streams" / "c.jsonl", one_event)
    command = "train", file, "--stream", excluded.parent, "--out", model, "--embedder", tiny_bert
    assert "c.jsonl needs 2 labeled events" in run_cli(*command)[0]
    assert "links.steps" in run_cli(*command, "--set", "steps=1")[0]
    settings = (
        "links.blocks=15 links.steps=200 scorer.steps=200 scorer.batch-size=128 "
        "scorer-block-counts=[20,40] profile-block-count=10"
    )
    options = [f"--set={setting}" for setting in settings.split()]
    assert run_cli(*command, "--exclude", excluded, *options)[0] == 0
    assert run_cli("detect", file, "--out", tmp_path, "--model", model)[0] == 0
    predictions = read_jsonl(tmp_path / "predictions.jsonl")
    assert [(p["id"], p["block"]) for p in predictions] == [(r["id"], r["block"]) for r in rows]
    _, output = run_cli("score", tmp_path / "predictions.jsonl", file, "--json")
    assert json.loads(output)["blocks"][1]["ami"] > 0.6  # after seconds of training


def test_formulas_are_escaped_in_csv_outputs(run_cli, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("fedevent.tracking.timeline.map_in_threads", cluster_by_label)
    post = "=1+1 <script>alert(1)</script>"
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": post}] * 2)
    run_cli("detect", file, "--out", tmp_path, "--embedder", tiny_bert)
    (event,) = read_csv(tmp_path / "events.csv")
    assert (event["event"], event["size"], event["example"]) == ("0", "2", "'" + post)
    assert [row["text"] for row in read_csv(tmp_path / "messages.csv")] == ["'" + post] * 2


def test_state_and_corrections(run_cli, lexical_model, tmp_path, monkeypatch):
    monkeypatch.setattr("fedevent.tracking.timeline.map_in_threads", cluster_by_label)
    rows, out = generate_messages([4, 4]), tmp_path / "out"
    files = [
        write_jsonl(tmp_path / f"{block}.jsonl", [row for row in rows if row["block"] == block])
        for block in (0, 1)
    ]
    options = "--out", out, "--state", tmp_path / "state"
    assert run_cli("detect", files[0], *options, "--model", lexical_model)[0] == 0
    assert run_cli("detect", files[1], *options)[0] == 0
    first_outputs = {file.name: file.read_bytes() for file in out.iterdir()}
    assert run_cli("detect", files[1], *options)[0] == 0
    assert {file.name: file.read_bytes() for file in out.iterdir()} == first_outputs
    assert len(read_csv(out / "events.csv")) == 8

    table = pd.read_csv(out / "messages.csv", dtype=str).assign(id="1.2E+18")  # as Excel saves it
    table.loc[63, "event"] = "Flood"
    table[::-1].to_excel(tmp_path / "fixed.xlsx", index=False)
    assert run_cli("detect", files[1], *options, "--corrections", tmp_path / "fixed.xlsx")[0] == 0
    assert read_jsonl(out / "predictions.jsonl")[-1]["event"] == 8
    assert {row["event"]: row["name"] for row in read_csv(out / "events.csv")}["8"] == "Flood"


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), ("", "is empty"), ("a\n1", "no 'text' column")]
)
def test_invalid_file_is_rejected_without_output(run_cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.csv").write_text(content)
    message, _ = run_cli("detect", tmp_path / "a.csv", "--out", tmp_path / "out")
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_results_never_replace_the_input(run_cli, tmp_path):
    (file := tmp_path / "events.csv").write_text("text\na\n")
    assert "would replace" in run_cli("detect", file, "--out", tmp_path)[0]
    assert file.read_text() == "text\na\n"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no client's file"),
        ({"a.csv": ""}, "a.csv is empty"),
        ({"a.csv": "text\na", "a.jsonl": '{"text": "a"}'}, "both name the client a"),
        ({"a.csv": "text\na", "federation.toml": "[clients.b]"}, "client b, which has no file"),
        ({"a.csv": "text\na", "federation.toml": "[clients.a]\nlabels = 3"}, "clients.a.labels"),
        ({"a.csv": "text\na", "federation.toml": "[clients"}, "not valid TOML"),
    ],
)
def test_invalid_federation_is_rejected_before_the_run(run_cli, tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cause in run_cli("simulate", tmp_path, "--out", tmp_path / "run")[0]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--strategy fedmean", "no strategy 'fedmean'. Choose from fedevent, local, pooled"),
        ("--set preset=big", "no preset 'big'. Choose from default, paper"),
        ("--set margin=3", "no setting 'margin'. Its settings are: adapter-steps, aggregator"),
        ("--strategy fedprox --set mu=1", "proximal-mu"),
        ("--strategy fedprox --set proximal-mu=lots", "'proximal-mu' is wrong"),
        ("--preset paper --set batch-size=0", "batch-size: Input should be greater"),
        ("--preset paper --set loss=cosine", "'pairwise', 'triplet' or 'none'"),
        ("--preset paper --clusterer average", "hdbscan"),
        ("--set finetune=labels", "need a strategy that shares weights"),
        ("--preset paper --set adapt=true", "shares weights, or 'local'"),
        ("--set rounds", "NAME=VALUE"),
        ("--set timeout=3", "an option, not a setting"),
        ("--strategy krum", "at least 3 clients, and only 2"),
        ("--strategy flwr.serverapp.strategy:Bulyan+num-malicious-nodes=1", "at least 7 clients"),
        ("--strategy flwr.serverapp.strategy:QFedAvg", "client_learning_rate"),
        ("--strategy no_such_module:Mine", "No module named 'no_such_module'"),
        ("--strategy pathlib:Path", "not a subclass"),
    ],
)
def test_invalid_option_is_rejected_before_the_run(run_cli, tmp_path, options, cause):
    for name, rows in {
        "a": LABELED_MESSAGES_A,
        "b": LABELED_MESSAGES_B,
        "c": UNLABELED_MESSAGES,
    }.items():
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    assert cause in run_cli("simulate", tmp_path, "--out", tmp_path / "run", *options.split())[0]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--strategies local,krum", "at least 3 clients"),
        ("--strategies local,local", "listed twice"),
        ("--budgets 3,most", "not 'most'"),
        ("--budgets 3,1", "2 labeled events"),
    ],
)
def test_compare_validates_every_run_first(run_cli, tmp_path, options, cause):
    write_jsonl(tmp_path / "a.jsonl", LABELED_MESSAGES_A)
    assert cause in run_cli("compare", tmp_path, "--out", tmp_path / "out", *options.split())[0]
    assert not (tmp_path / "out").exists()


def test_detect_writes_only_warnings_to_standard_error(tiny_bert, tmp_path):
    stream = build_stream({14: {0: 4}})
    stream.loc[3, "created_at"] = "2099-03-14T09:00:00"
    stream.to_csv(file := tmp_path / "a.csv", index=False)
    command = [sys.executable, "-m", "fedevent", "detect", file, "--out", tmp_path / "out"]
    result = subprocess.run([*command, "--embedder", tiny_bert], capture_output=True, text=True)
    assert result.returncode == 0
    (warning,) = result.stderr.splitlines()
    assert "created_at" in warning


def test_state_remembers_options_and_applies_corrections(
    run_cli, lexical_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedevent.tracking.timeline.map_in_threads", cluster_by_label)
    monkeypatch.chdir(tmp_path)
    for day in 14, 15:
        stream = build_stream({day: {0: 3, 1: 2}}).rename(columns={"text": "body"})
        stream.to_csv(f"{day}.csv", index=False)
    options = "--out", "out", "--state", "state"
    read_options = "--timezone", "Asia/Shanghai", "--column", "text=body"
    assert run_cli("detect", "14.csv", *options, *read_options, "--model", lexical_model)[0] == 0
    assert run_cli("detect", "14.csv", *options)[0] == 0
    table = pd.read_csv("out/messages.csv")
    assert (len(table), table["created_at"][0]) == (5, "2024-03-14 01:00:00+00:00")
    table.assign(event="Fire").to_csv("out/messages.csv", index=False)
    assert run_cli("detect", "15.csv", *options, "--corrections", "out/messages.csv")[0] == 0
    (event,) = read_csv(tmp_path / "out" / "events.csv")
    assert (event["name"], event["size"]) == ("Fire", "10")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("detect a.csv --out out --state .", "model/model.json"),
        ("detect a.csv --out out --state .", ".lock"),
        ("detect a.csv --out .", "messages.csv"),
        ("train a.csv --out model", "model/model.json"),
        ("align a.csv --out model", "model/adapter_config.json"),
    ],
)
def test_user_file_is_rejected_before_any_work(run_cli, tmp_path, monkeypatch, arguments, name):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("{}")
    assert name.partition("/")[0] in run_cli(*arguments.split())[0]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]
    assert file.read_text() == "{}"


def test_errors_and_logs_escape_terminal_controls(run_cli, tmp_path, caplog):
    (file := tmp_path / "a\x1b[2J\x9b.csv").write_text("body\n1\n")
    assert r"a\x1b[2J\x9b.csv" in run_cli("detect", file, "--out", tmp_path / "out")[0]
    logging.getLogger("library").warning("post %s", "\x1b]0;title\x07")
    assert caplog.messages == [r"post \x1b]0;title\x07"]


def test_repeated_column_options_are_all_kept():
    assert parse_columns(["text=title", "text=a=b"]) == [("text", "title"), ("text", "a=b")]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fedevent", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "simulate" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "flwr"}


def test_watch_search_predict_digest_and_export(run_cli, lexical_model, monkeypatch, tmp_path):
    monkeypatch.setattr("fedevent.cli.desk.configure_logging", lambda: None)
    rows = build_stream({14: dict.fromkeys(range(3), 10)}, "00:00").drop(columns="created_at")
    rows, state = rows.to_dict("records"), ("--state", tmp_path / "state")
    inbox = write_jsonl(tmp_path / "inbox" / "a.jsonl", rows[2:]).parent
    assert "not a saved state" in run_cli("search", "x", *state)[0]
    assert "http or https" in run_cli("watch", inbox, *state, "--webhook", "hook")[0]
    status, output = run_cli("watch", inbox, *state, "--once", "--model", lexical_model)
    events = {
        row["event"]: alert["event"]
        for alert in map(json.loads, output.splitlines())
        for row in rows
        if row["id"] in alert["ids"]
    }
    assert (status, sorted(events.values())) == (0, [0, 1, 2])
    assert run_cli("watch", inbox, *state, "--once") == (0, "")
    assert "--timezone" in run_cli("watch", inbox, *state, "--timezone", "Asia/Tokyo")[0]

    stored, expected = (state[1] / "state.sqlite").read_bytes(), events[rows[2]["event"]]
    matches = json.loads(run_cli("search", rows[2]["text"], *state, "--json")[1])
    assert [matches[0]["event"], len(matches)] == [expected, 3]
    file = write_jsonl(tmp_path / "new.jsonl", [*rows[:3], {"text": "zzz yyy"}])
    predictions = map(json.loads, run_cli("predict", file, *state)[1].splitlines())
    labels = [events[row["event"]] for row in rows[:3]]
    assert [row["event"] for row in predictions] == [*labels, None]
    assert run_cli("digest", *state, "--since", "1h", "--limit", 2)[1].count("## ") == 2
    assert "--since must be a time" in run_cli("digest", *state, "--since", "soon")[0]
    assert run_cli("export", *state, "--out", tmp_path / "out")[0] == 0
    assert len(read_csv(tmp_path / "out" / "messages.csv")) == 28
    assert (state[1] / "state.sqlite").read_bytes() == stored

    detector = EventDetector.load(state[1])
    assert detector.predict(file).tolist() == [*labels, -1]
    assert detector.search(rows[2]["text"], limit=1)["event"].tolist() == [expected]
    detector.correct(pd.DataFrame({"id": [rows[2]["id"]], "event": "Flood"}))
    assert detector.search("flood")["title"][0] == "Flood"
