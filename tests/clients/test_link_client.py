"""The default preset's client: its label budget, and its validation of incremental rounds."""

import pytest
from conftest import LABELED_MESSAGES_A, WORDS, generate_messages, read_jsonl, write_jsonl
from in_process_grid import SHORT_SCHEDULE, load_weights

from clients.dataset import read_training_messages
from fedevent.detection.link_detector import LinkDetector
from fedevent.training.link_spec import LinkSpec
from simulations.plan import build_run_plan


def test_label_budget_keeps_whole_events_of_block_0(tmp_path):
    singletons = [{"text": "bad", "event": f"single-{index}", "block": 0} for index in range(50)]
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", LABELED_MESSAGES_A + singletons)
    (tmp_path / "federation.toml").write_text("[clients.b]\nlabel-budget = 'all'")
    settings = {"label_budget": 3, "labels": "stream"}
    plan = build_run_plan(tmp_path, tmp_path, "fedevent", settings, 1)
    limited, exempt = (read_training_messages(c).dropna(subset="event") for c in plan.sites)
    assert limited.groupby(["block", "event"]).size()[0].tolist() == [8, 8, 8]
    assert (len(limited), len(exempt)) == (24, len(LABELED_MESSAGES_A + singletons))


@pytest.mark.parametrize(("learning_rate", "is_rejected"), [(1e-5, False), (1e3, True)])
def test_client_rejects_an_update_that_validates_worse(federate, learning_rate, is_rejected):
    clients = {"a": [row for row in LABELED_MESSAGES_A if row["block"] < 2]}
    settings = {"incremental.learning-rate": learning_rate, "incremental.steps": 1}
    initial = load_weights(federate(clients, "local", initial_model="global")["a"])
    client = federate(clients, "local", labels="stream", initial_model="global", **settings)["a"]
    assert read_jsonl(client.loss_log_path)[3]["declined"] == is_rejected
    assert load_weights(client)["out.weight"].equal(initial["out.weight"]) == is_rejected


@pytest.mark.parametrize(
    ("chatter_block", "settings", "is_fitted"),
    [
        (0, {}, True),
        (0, {"label_budget": 0}, False),
        (1, {}, False),
        (1, {"labels": "stream"}, True),
    ],
)
def test_relevance_head_is_fitted_only_on_visible_chatter_labels(
    federate, chatter_block, settings, is_fitted
):
    chatter = [
        {"id": word, "text": word, "chatter": True, "block": chatter_block} for word in WORDS[:9]
    ]
    rows = generate_messages([3, 3])
    options = {"b": {"label-budget": "all"}}
    clients = {"a": rows + chatter, "b": rows}
    run = federate(clients, "fedavg", options=options, rounds=1, **SHORT_SCHEDULE, **settings)
    heads = [LinkDetector.load_model(run[name].model_directory).relevance for name in "ab"]
    assert [len(head.weights) > 0 for head in heads] == [is_fitted, False]


def test_link_rate_factor_applies_to_a_shared_model(federate):
    settings = SHORT_SCHEDULE | {"rounds": 1, "shared.link-rate-factor": 1e-9}
    run = federate({"a": LABELED_MESSAGES_A}, "fedavg", **settings)
    initial = LinkSpec(run.plan.server.method).build_model().state_dict()
    changes = {name: (load_weights(run["a"])[name] - initial[name]).abs().max() for name in initial}
    assert changes["out.weight"] < 1e-6 < changes["membership_scorer.output_weight"]
