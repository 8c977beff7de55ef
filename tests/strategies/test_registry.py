"""Strategy names, nested settings and the loading of users' classes."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from conftest import LABELED_MESSAGES_A, write_jsonl

import strategies
from fedevent.common.run_config import LinkRunConfig
from fedevent.errors import FedEventError
from simulations.plan import RunCost, build_run_plan
from simulations.run import write_metrics
from strategies.algorithms.fedevent import FedEvent
from strategies.registry import build_server_algorithm, resolve_server_config
from strategies.unread_settings import check_settings_read

DEFAULTS = LinkRunConfig()


@pytest.fixture
def build_plan(tmp_path):
    write_jsonl(tmp_path / "clients" / "a.jsonl", LABELED_MESSAGES_A)
    return lambda strategy: build_run_plan(tmp_path / "clients", tmp_path, strategy, {}, 1)


def test_dotted_setting_overrides_one_field_of_its_group():
    settings = {"specialize.steps": 7, "next_ensemble.learning_rate": 0.5}
    config = resolve_server_config("fedevent", settings, ["a"])
    assert config.method.specialize == replace(DEFAULTS.specialize, steps=7)
    expected = replace(FedEvent().next_ensemble, learning_rate=0.5)
    assert build_server_algorithm(config).next_ensemble == expected


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        ("fedevent+pretrain.steps=0", "pretrain.steps: Input should be greater than 0"),
        ("fedevent+pretrain.step=9", r"no setting 'pretrain.step'.* pretrain.steps, .* refine.\*"),
        ("fedevent+pretrain=9", "no setting 'pretrain'"),
        ("fedavg+first-ensemble.steps=9", "no setting 'first-ensemble.steps'"),
        ("ditto+personal-mu=-1", "personal-mu: Input should be greater than 0"),
        ("ditto+exchange=copy", "does not take exchange=copy"),
        ("fedevent.federation.algorithm:Algorithm", "must implement plan_incremental_rounds"),
    ],
)
def test_invalid_setting_is_rejected_by_name(build_plan, strategy, cause):
    with pytest.raises(FedEventError, match=cause):
        build_plan(strategy)


@pytest.mark.parametrize(
    ("strategies", "settings", "unread_name"),
    [
        (["fedevent"], {"rounds": 5}, "rounds"),
        (["fedevent", "fedavg"], {"rounds": 5}, None),
        (["fedevent+rounds=5", "fedavg"], {}, "rounds"),
        (["scaffold", "fedavg"], {"pretrain.steps": 5}, "pretrain.steps"),
        (["local"], {"sample_fraction": 0.5}, "sample-fraction"),
        (["fedavg"], {"clip": 1}, "clip"),
        (["fedavg"], {"clip": 1, "epsilon": 1}, None),
        (
            ["fedevent"],
            {"initial-model": "base", "initial-model-weight": 9},
            "initial-model-weight",
        ),
        (["fedevent"], {"initial-model": "global", "initial-model-weight": 9}, None),
        (["kpgnn"], {"anchor-weight": 2}, "anchor-weight"),
    ],
)
def test_setting_that_no_run_reads_is_rejected(strategies, settings, unread_name):
    configs = [resolve_server_config(strategy, settings, ["a"]) for strategy in strategies]
    error = pytest.raises(FedEventError, match=f"would not read the setting '{unread_name}'")
    with error if unread_name else nullcontext():
        check_settings_read(configs, settings)


def test_metrics_record_nested_and_algorithm_settings(build_plan, tmp_path):
    write_metrics(build_plan("ditto+shared.steps=9"), RunCost(seconds=1, bytes=1), tmp_path)
    settings = json.loads((tmp_path / "metrics.json").read_bytes())["settings"]
    assert [settings[name] for name in ("shared.steps", "shared.blocks")] == [
        9,
        DEFAULTS.shared.blocks,
    ]
    assert settings["personal-mu"] == 0.1


def test_fingerprint_depends_on_nested_settings(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", LABELED_MESSAGES_A)
    default, restated, changed = (
        build_run_plan(tmp_path, tmp_path, "fedevent", settings, 1).compute_fingerprint()
        for settings in ({}, {"pretrain.steps": DEFAULTS.pretrain.steps}, {"pretrain.steps": 1})
    )
    assert default == restated != changed


def test_user_file_takes_precedence_over_the_strategies_package(tmp_path, monkeypatch):
    code = "from flwr.serverapp.strategy import FedAvg\nclass Mine(FedAvg): pass"
    (tmp_path / "strategies.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    algorithm = build_server_algorithm(resolve_server_config("strategies:Mine", {}, ["a"]))
    assert type(algorithm.strategy).__name__ == "Mine"
    assert sys.modules["strategies"] is strategies
