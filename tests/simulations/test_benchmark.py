"""The benchmark's inputs, failure reports and scores. No test asserts a speed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import generate_messages, read_jsonl, write_jsonl
from sample_posts import TABLE

from fedevent.errors import FedEventError
from simulations.benchmark import runner
from simulations.benchmark.baselines import run_centered_linkage
from simulations.benchmark.inputs import resize_stream
from simulations.benchmark.processes import measure_process
from simulations.benchmark.runner import run_benchmark


def test_resize_stream_cycles_with_new_event_labels():
    stream = pd.DataFrame({"text": ["aa bb cc", "dd ee ff"], "event": "x", "time": [0.0, 9]})
    messages = resize_stream(stream.assign(block=1), 40, block_size=25, add_hashtag=True)
    assert messages["event"].tolist()[:4] == ["x/0", "x/0", "x/1", "x/1"]
    assert messages["time"].tolist()[:4] == [0, 9, 10, 19]
    assert messages["block"].value_counts().tolist() == [25, 15]
    assert messages["text"].str.endswith(" #everywhere").sum() == 8
    assert {"aa ee ff", "dd bb cc"} < set(messages["text"])


@pytest.mark.parametrize(
    ("code", "failure"),
    [("pass", None), ("exit(3)", "status 3"), ("import time; time.sleep(60)", "out of time")],
)
def test_measure_process_reports_failure(code, failure):
    assert (
        measure_process(["-c", code], timeout=0.5 if failure == "out of time" else 60)[2] == failure
    )


def test_benchmark_scores_method_on_withheld_labels(tmp_path):
    messages = TABLE.assign(block=(TABLE["language"] == "en").astype(int))
    file = write_jsonl(tmp_path / "a.jsonl", messages.to_dict("records"))
    (result,) = run_benchmark(file, ["api"], [0], timeout=600)
    assert (result.messages, result.failure) == (10, None)
    assert result.scores["a"]["ami"] > 0.8
    with pytest.raises(FedEventError, match="Unknown method 'simulate'"):
        next(run_benchmark(file, ["simulate"], [0], timeout=600))


def test_loaded_benchmark_scores_the_input_and_not_the_warm_up(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", TABLE.query("language == 'en'").to_dict("records"))
    (result,) = run_benchmark(file, ["api"], [0], is_loaded=True, timeout=600)
    assert result.failure is None
    assert result.scores["a"]["ami"] > 0.8
    with pytest.raises(FedEventError, match="Unknown method 'detect'"):
        next(run_benchmark(file, ["detect"], [0], is_loaded=True, timeout=600))


@pytest.fixture
def received_inputs(monkeypatch):
    """Record each process's arguments and input rows, in place of running it."""
    inputs = []

    def record_process(arguments, timeout):
        path = Path(next(argument for argument in arguments if argument.startswith("/")))
        inputs.append((arguments, read_jsonl(path / "a.jsonl" if path.is_dir() else path)))
        return 0, 0, "not run"

    monkeypatch.setattr(runner, "measure_process", record_process)
    monkeypatch.setattr(runner, "find_spec", lambda name: True)
    return inputs


def test_methods_receive_no_scored_label(tmp_path, received_inputs):
    chatter = [{"id": block, "text": "hello", "block": block, "chatter": True} for block in (0, 1)]
    write_jsonl(tmp_path / "a.jsonl", generate_messages([2, 2]) + chatter)
    list(run_benchmark(tmp_path, ["linkage", "simulate"], [0], timeout=1))
    (linkage_arguments, linkage_rows), (_, federation_rows) = received_inputs
    assert linkage_arguments[-2:] == ["0.8", "10"]
    assert (len(linkage_rows), len(federation_rows)) == (17, 34)
    for row in linkage_rows + federation_rows:
        assert bool(row["event"] or row["chatter"]) == (row["block"] == 0)


@pytest.mark.usefixtures("received_inputs")
@pytest.mark.parametrize(
    ("event_counts", "expected"), [([2, 2], True), ([0, 2], False), ([2], False)]
)
def test_federations_are_defaults_only_with_history_and_later_blocks(
    tmp_path, event_counts, expected
):
    write_jsonl(tmp_path / "a.jsonl", generate_messages(event_counts))
    methods = {result.method for result in run_benchmark(tmp_path, [], [0], timeout=1)}
    assert ("detect" in methods, "simulate" in methods) == (True, expected)


def test_linkage_gives_small_clusters_no_event():
    clusters = run_centered_linkage([], np.eye(2)[[0, 0, 0, 1, 1]], cut=0.8, min_size=3)
    assert (clusters >= 0).tolist() == [True] * 3 + [False] * 2
    assert run_centered_linkage([], np.ones((1, 2)), cut=0.8, min_size=1).tolist() == [0]
