"""`simulate` and `compare` replace only their own earlier results. No test starts Ray."""

import tarfile
from pathlib import Path

import pytest
from conftest import UNLABELED_MESSAGES, generate_messages, write_jsonl
from matplotlib.figure import Figure

from fedevent.errors import FedEventError
from simulations.compare import compare
from simulations.compare.plots import check_figures_replaceable, write_figures
from simulations.compare.trial import Trial
from simulations.plan import build_run_plan
from simulations.run import check_run_directory, simulate, write_run_outputs


@pytest.fixture
def client_directory(tmp_path):
    return write_jsonl(tmp_path / "clients" / "a.jsonl", generate_messages([4, 2])).parent


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *[("simulate", name) for name in ("metrics.json", "report.html", "a", "a/events.csv")],
        *[("compare", name) for name in ("results.md", "blocks.csv", "tsne/local.png")],
    ],
)
def test_foreign_file_is_not_replaced(tmp_path, client_directory, command, name):
    path = write_jsonl(tmp_path / "out" / name, [{"format": 1}])
    arguments = client_directory, tmp_path / "out"
    with pytest.raises(FedEventError, match=f"Refusing to replace .*/out/{name.split('/')[0]}"):
        simulate(*arguments) if command == "simulate" else compare(*arguments, ["local"])
    assert path.read_text() == '{"format": 1}\n'


def test_own_results_are_replaceable_until_a_foreign_file_appears(federate, tmp_path):
    run = federate({"a": UNLABELED_MESSAGES}, "mcl")
    write_run_outputs(run.plan, run.cost, run_directory := run["a"].state.parent)
    write_figures(trials := [Trial("mcl", "all", 0, run_directory, run.plan)], tmp_path)
    check_run_directory(run_directory, run.plan)
    check_figures_replaceable(trials, tmp_path)

    (run_directory / "a" / "events.csv").write_text("date,venue\n")
    with pytest.raises(FedEventError, match=r"events\.csv"):
        check_run_directory(run_directory, run.plan)
    Figure().savefig(tmp_path / "blocks.png")
    with pytest.raises(FedEventError, match=r"blocks\.png"):
        check_figures_replaceable(trials, tmp_path)


def test_results_of_format_1_are_replaceable_and_gain_f1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    clients, study = tmp_path / "clients", tmp_path / "study"
    run_directory = study / "runs" / "fedevent" / "budget-all" / "seed-0"
    check_run_directory(run_directory, build_run_plan(clients, run_directory, "local", {}, 1))
    encoder = "google-bert/bert-base-multilingual-cased:1"
    for _ in range(2):
        summary = compare(clients, study, ["fedevent"], seeds=1, figures=False, embedder=encoder)
        assert summary["f1"].between(0.5, 1).tolist() == [True, True]
