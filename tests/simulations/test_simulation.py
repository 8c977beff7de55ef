"""End-to-end runs on Ray, through the command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    LABELED_MESSAGES_A,
    LABELED_MESSAGES_B,
    generate_messages,
    read_jsonl,
    write_jsonl,
)
from deployment_harness import wait_until, write_shadowing_modules
from safetensors.numpy import load_file
from sklearn.cluster import AgglomerativeClustering
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_mutual_info_score

from deployment.server_service import is_port_listening
from fedevent import EventDetector
from fedevent.common.defaults import GLOBAL_MODEL
from simulations import DEMO_DIRECTORY
from simulations.benchmark.deploy import find_free_port
from simulations.environment import build_isolated_environment
from simulations.launcher import create_ray_directory, start_process_group
from simulations.resources import allocate_resources, allocate_threads


def run_cli(*arguments, cwd):
    command = [sys.executable, "-m", "fedevent", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)


def compute_ami(true_labels, predictions):
    """Return the AMI, with each unassigned message as a singleton cluster."""
    labels = [
        f"singleton-{index}" if event is None else str(event)
        for index, event in enumerate(predictions)
    ]
    return adjusted_mutual_info_score(true_labels, labels)


def cluster_by_tfidf(block):
    """Cluster character n-grams with no model, but with the true number of events."""
    vectors = TfidfVectorizer(analyzer="char", ngram_range=(1, 3)).fit_transform(block["text"])
    clusterer = AgglomerativeClustering(
        block["event"].nunique(), metric="cosine", linkage="average"
    )
    return clusterer.fit_predict(vectors.toarray())


def test_demo_federates_and_outperforms_baselines(tmp_path, monkeypatch):
    write_shadowing_modules(tmp_path)
    (temporary_root := tmp_path / ("t" * 40)).mkdir()  # too long for Ray's sockets
    monkeypatch.setenv("TMPDIR", str(temporary_root))
    result = run_cli("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in result.stderr.splitlines())
    run_directory, client_names = tmp_path / "runs" / "demo", ["en", "vi", "zh"]
    rows = re.findall(r"^(\w+) alone +(\S+) .*\n\1 federated +(\S+) ", result.stdout, re.M)
    gains = {name: float(federated) - float(alone) for name, alone, federated in rows}
    assert [name for name, *_ in rows] == ["en", "small", "vi", "zh"]
    assert gains["small"] > 0.2
    output_names = {path.name for path in run_directory.iterdir()}
    assert output_names == {*gains, "global-model", "metrics.json", "report.html"}
    metrics = json.loads((run_directory / "metrics.json").read_text())

    shipped_weights = load_file(GLOBAL_MODEL / "link.safetensors")
    model_bytes = sum(weight.nbytes for weight in shipped_weights.values())
    assert metrics["bytes"] > 2 * len(client_names) * model_bytes  # a download and an upload each
    for name in client_names:
        stages = [entry["stage"] for entry in read_jsonl(run_directory / name / "losses.jsonl")]
        assert stages[-2:] == ["teach", "maintain"]
        weights = load_file(run_directory / name / "model" / "link.safetensors")
        assert any(not np.array_equal(weights[key], shipped_weights[key]) for key in weights)

    rng, scores, baseline_scores = np.random.default_rng(0), [], []
    for name in client_names:
        messages = pd.DataFrame(read_jsonl(DEMO_DIRECTORY / f"{name}.jsonl")).query("block > 0")
        predictions = {
            row["id"]: row["event"]
            for row in read_jsonl(run_directory / name / "predictions.jsonl")
        }
        assert list(predictions) == messages["id"].tolist()
        reported = {row["block"]: row["ami"] for row in metrics["clients"][name]["blocks"]}
        assert list(reported) == [1, 2]
        for block_index, block in messages.groupby("block"):
            events = [predictions[message_id] for message_id in block["id"]]
            ami = compute_ami(block["event"], events)
            assert reported[block_index] == pytest.approx(ami)
            # A permutation test, which a single cluster or all singletons would fail.
            shuffled_labels = (rng.permutation(block["event"]) for _ in range(50))
            chance_ami = max(compute_ami(labels, events) for labels in shuffled_labels)
            assert ami > chance_ami + 1e-6
            scores.append(ami)
            baseline_scores.append(compute_ami(block["event"], cluster_by_tfidf(block)))
    assert np.mean(scores) > np.mean(baseline_scores)


@pytest.mark.parametrize(
    ("embed_body", "options", "expected_error"),
    [
        ("return np.full((len(texts), 4), np.nan)", [], "a: The embedder must return"),
        ("time.sleep(500)", ["--timeout", "30"], "did not answer"),
    ],
    ids=["nan", "timeout"],
)
def test_failed_run_exits_nonzero_and_preserves_outputs(
    tmp_path, plugin, embed_body, options, expected_error
):
    write_jsonl(tmp_path / "clients" / "a.jsonl", generate_messages([4, 2]))
    settings = f"[clients.a]\nembedder = '{plugin('faulty', embed_body)}'"
    (tmp_path / "clients" / "federation.toml").write_text(settings)
    previous_metrics = [{"format": 1, "strategy": "local", "labels": "history"}]
    previous_metrics_path = write_jsonl(tmp_path / "run" / "metrics.json", previous_metrics)
    result = run_cli("simulate", "clients", "--out", "run", *options, cwd=tmp_path)
    assert result.returncode == 1
    assert expected_error in result.stderr
    assert list(previous_metrics_path.parent.iterdir()) == [previous_metrics_path]
    assert read_jsonl(previous_metrics_path) == previous_metrics


def test_failed_ray_start_exits_with_error(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "clients" / "a.jsonl", generate_messages([4, 2]))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", "not JSON")
    result = run_cli("simulate", "clients", "--out", "run", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: Cannot start Ray")


def test_flwr_run(tmp_path, tiny_bert):
    clients = {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B, "c": LABELED_MESSAGES_B}
    for name, rows in clients.items():  # three clients on Flower's default two nodes
        write_jsonl(tmp_path / "clients" / f"{name}.jsonl", rows)
    port = find_free_port()
    config = (
        f"data='{tmp_path / 'clients'}' out='{tmp_path / 'run'}' embedder='{tiny_bert}' "
        "strategy='fedkp' seed=3 set='rounds=2 tagger=false'"
    )
    scripts, project = Path(sys.executable).parent, Path(__file__).parents[2]
    superlink_command = [
        str(scripts / "flower-superlink"),
        "--insecure",
        "--simulation",
        "--port",
        str(port),
    ]
    with (
        create_ray_directory() as ray_directory,
        start_process_group(superlink_command, home_directory := Path(ray_directory)),
    ):
        (home_directory / ".flwr").mkdir(exist_ok=True)
        connection = f"[superlink.own]\naddress = '127.0.0.1:{port}'\ninsecure = true\n"
        (home_directory / ".flwr" / "config.toml").write_text(connection)
        wait_until(lambda: is_port_listening(port))
        command = [scripts / "flwr", "run", ".", "own", "--stream", "--run-config", config]
        environment = build_isolated_environment(home_directory)
        output = subprocess.check_output(command, cwd=project, env=environment, timeout=500)
        bundled_files = {
            file.name for file in (home_directory / ".flwr" / "apps").rglob("*") if file.is_file()
        }

    assert b"Report:" in output, output.decode()
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["strategy"], metrics["seed"], metrics["settings"]["rounds"]) == ("fedkp", 3, 2)
    assert [len(client["blocks"]) for client in metrics["clients"].values()] == [2, 1, 1]
    assert {name for name in bundled_files if not name.endswith(".pyc")} == {
        "flower_app.py",
        "pyproject.toml",
    }


def test_isolated_environment_disables_telemetry_and_cloud_probe(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    script = (
        "from os.path import expanduser\n"
        "from unittest.mock import patch\n"
        "from flwr.supercore import telemetry\n"
        "from ray._common.usage import usage_lib\n"
        "with patch.object(usage_lib, 'get_cloud_from_metadata_requests') as probe:\n"
        "    usage_lib.get_cluster_config_to_report(expanduser('~/ray_bootstrap_config.yaml'))\n"
        "print(telemetry.FLWR_TELEMETRY_ENABLED, usage_lib.usage_stats_enabled(), probe.called)"
    )
    environment = build_isolated_environment(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["0", "False", "False"]


@pytest.mark.parametrize(
    ("client_count", "core_count", "gpu_count", "expected_cpus", "expected_per_client"),
    [(3, 2, 0, 2, (1, 0)), (3, 16, 1, 15, (5, 0.33)), (3, 4, 2, 3, (1, 0.5)), (1, 2, 1, 2, (2, 1))],
)
def test_allocate_resources_divides_cores_and_gpus(
    client_count, core_count, gpu_count, expected_cpus, expected_per_client
):
    ray_resources, client_resources = allocate_resources(client_count, core_count, gpu_count)
    assert (ray_resources["num_cpus"], tuple(client_resources.values())) == (
        expected_cpus,
        expected_per_client,
    )


def test_detection_threads_follow_file_sizes():
    assert allocate_threads([70, 20, 10], 16) == [12, 4, 2]


def test_detect_on_ray_cluster_matches_local_detection(tmp_path, tiny_bert):
    file, port = write_jsonl(tmp_path / "a.jsonl", LABELED_MESSAGES_A), find_free_port()
    head_command = [str(Path(sys.executable).parent / "ray"), "start", "--head", "--block"]
    with create_ray_directory() as ray_directory:
        head_command += [
            f"--port={port}",
            "--num-cpus=2",
            "--include-dashboard=0",
            f"--temp-dir={ray_directory}",
        ]
        with start_process_group(head_command, home_directory := Path(ray_directory)):
            wait_until((home_directory / "ray_current_cluster").exists, 120)
            command = [sys.executable, "-m", "fedevent", "detect", file, "--out", tmp_path]
            command += ["--embedder", tiny_bert, "--ray", f"127.0.0.1:{port}"]
            write_shadowing_modules(tmp_path)
            environment = build_isolated_environment(home_directory)
            subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    predictions = [row["event"] for row in read_jsonl(tmp_path / "predictions.jsonl")]
    expected = EventDetector(embedder=tiny_bert).fit_predict(file)
    assert [-1 if event is None else event for event in predictions] == expected.tolist()
