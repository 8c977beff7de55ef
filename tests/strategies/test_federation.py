"""The default federation: what it learns, what it sends, and how it fails."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import (
    LABELED_MESSAGES_A,
    LABELED_MESSAGES_B,
    STREAM_MESSAGES,
    UNLABELED_MESSAGES,
    generate_messages,
    read_jsonl,
    write_jsonl,
)
from flwr.app import ArrayRecord
from in_process_grid import LONG_GROUPS, SHORT_SCHEDULE, TEST_DEFAULTS, build_schedule
from safetensors.torch import load_file

from fedevent import EventDetector
from fedevent.common.defaults import GLOBAL_MODEL
from fedevent.common.run_config import LinkRunConfig
from fedevent.common.state_dicts import average_tensors, validate_tensors
from fedevent.data.messages import read_messages, read_predictions
from fedevent.detection.link_detector import LinkDetector
from fedevent.errors import FedEventError
from fedevent.features.graph import build_graph
from fedevent.federation.algorithm import ServerState
from fedevent.federation.payloads import PROXY_OUTPUTS, select_weights
from fedevent.federation.privacy import PrivacyAccount
from fedevent.federation.protocol import Upload
from fedevent.metrics import score_predictions
from fedevent.models.link_gat import LinkGAT
from fedevent.paper.event_gat import EventGAT
from fedevent.training.detector_model import DetectorModel
from fedevent.training.link_spec import LinkSpec
from fedevent.training.link_trainer import TrainConfig
from fedevent.training.synthetic import generate_synthetic_blocks
from strategies.algorithms.ensemble_distillation import EnsembleDistillation, distill_ensemble
from strategies.algorithms.fedevent import FedEvent

SPEC = LinkSpec(LinkRunConfig(initial_model="base"))


def generate_hashtag_events(event_counts, seed):
    """Return messages whose hashtag identifies the event, while their words form other clusters."""
    rows, rng = generate_messages(event_counts, seed=seed), np.random.default_rng(seed)
    for block in range(len(event_counts)):
        block_rows = [row for row in rows if row["block"] == block]
        events = rng.permutation([row["event"] for row in block_rows]).tolist()
        for row, event in zip(block_rows, events, strict=True):
            row |= {"event": event, "hashtags": [event.replace("-", "x")]}
    return rows


@pytest.mark.parametrize("strategy", ["fedevent", "fedavg", "pooled", "local"])
def test_unlabeled_client_finds_events_only_with_federation(
    federate, tiny_bert, tmp_path, strategy
):
    """Only the other client's labels show that events here follow hashtags and not words."""
    rows = generate_hashtag_events([5, 5, 5], seed=3)
    clients = {
        "labeled": generate_hashtag_events([12], seed=1),
        "unlabeled": [row | {"event": None} for row in rows],
    }
    settings = build_schedule(LONG_GROUPS, 8, 120) | {"supervision.half-weight-events": 1}
    settings |= {f"{group}.learning-rate": 0.03 for group in LONG_GROUPS}
    if (
        strategy == "fedevent"
    ):  # synthetic events follow words, so the filter would exclude the copy
        settings["min-relative-score"] = 0
    options = {"unlabeled": {"embedder": f"{tiny_bert}:1"}}
    run = federate(clients, strategy, options=options, **settings)
    labels = read_messages(write_jsonl(tmp_path / "labels.jsonl", rows))
    scores = score_predictions(read_predictions(run["unlabeled"].predictions_path), labels)
    assert [row["block"] for row in scores["blocks"]] == [1, 2]
    assert (scores["mean"]["ami"] > 0.6) == (strategy != "local")


@pytest.mark.parametrize(
    ("settings", "model", "reply_count", "upload_count"),
    [
        (SHORT_SCHEDULE | {"min-relative-score": 0}, SPEC.build_model(), 21, 8),
        ({"preset": "paper", "maintain_every": 1}, EventGAT(66), 19, 4),
    ],
    ids=["default", "paper"],
)
def test_replies_hold_only_the_global_model_and_allowed_scalars(
    federate, tiny_adapter, tmp_path_factory, settings, model, reply_count, upload_count
):
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}
    scalars = {"num-blocks", "num-events", "num-examples", "num-features", "num-models"}
    copies = []

    def inspect_reply(reply):
        content = reply.content
        assert set(content) <= {"arrays", "metrics"}
        assert not content.config_records
        assert set(content["metrics"]) <= scalars
        assert all(type(value) is int for value in content["metrics"].values())
        if "arrays" in content:
            copy = content["arrays"].to_torch_state_dict()
            if isinstance(model, LinkGAT):  # one row for each public sentence, and for no post
                assert copy.pop(PROXY_OUTPUTS).shape == (2, TEST_DEFAULTS["lora.proxy-size"], 2)
            assert {name: weight.shape for name, weight in copy.items()} == shapes
            files = tmp_path_factory.getbasetemp().glob("clients*/run/*/model/[lg]*.safetensors")
            newest = max(files, key=lambda file: file.stat().st_mtime_ns)  # this client's GAT
            for private in load_file(newest).values():
                assert private.numel() < 32 or not any(map(private.equal, copy.values()))
            copies.append(copy)
        return reply

    clients = {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B, "c": UNLABELED_MESSAGES}
    run = federate(
        clients, embedder=tiny_adapter, labels="stream", reply_hook=inspect_reply, **settings
    )
    assert (len(run.replies), len(copies)) == (reply_count, upload_count)


def test_stream_labels_do_not_affect_a_history_run(federate):
    history_only = [row | {"event": None} if row["block"] else row for row in LABELED_MESSAGES_A]
    first_run, second_run = (
        federate({"a": rows, "b": LABELED_MESSAGES_B}, **SHORT_SCHEDULE)["a"].state
        for rows in (LABELED_MESSAGES_A, history_only)
    )
    for file in "predictions.jsonl", "model/link.safetensors":
        assert (first_run / file).read_bytes() == (second_run / file).read_bytes()


def test_block_is_detected_before_training(federate):
    run = federate(
        {"a": [row | {"block": row["block"] * 7} for row in LABELED_MESSAGES_A]}, labels="stream"
    )
    later = ["detect 1-1", "maintain 1", "detect 2-2", "maintain 2"]
    assert run.get_request_log("a") == ["pretrain 0", "teach 0", "maintain 0", *later]
    events = [reply.content["metrics"].get("num-events") for reply in run.replies[3:6]]
    assert events == [12, None, 2]  # two of block 1's four events are set aside to validate
    predictions = read_jsonl(run["a"].predictions_path)
    assert [row["id"] for row in predictions] == [
        row["id"] for row in LABELED_MESSAGES_A if row["block"]
    ]
    first, second = ({p["event"] for p in predictions if p["block"] == b} for b in (7, 14))
    assert first & second <= {None}  # no generated event spans two blocks


@pytest.mark.parametrize(
    "strategy", ["fedevent", "mcl+min-cluster-size=4", "kpgnn+min-cluster-size=4"]
)
def test_saved_model_reproduces_client_predictions(federate, tiny_adapter, strategy):
    client = federate({"a": LABELED_MESSAGES_A}, strategy, embedder=tiny_adapter)["a"]
    stream = pd.DataFrame([row for row in LABELED_MESSAGES_A if row["block"]])
    predictions = (
        EventDetector(client.model_directory).fit(stream).predictions_.drop(columns="confidence")
    )
    assert predictions["event"].nunique() > 1
    assert predictions.to_dict("records") == read_jsonl(client.predictions_path)


@pytest.mark.parametrize(
    "settings", [SHORT_SCHEDULE, {"preset": "paper"}], ids=["default", "paper"]
)
def test_local_has_no_upload_or_download(federate, settings):
    run = federate(
        {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B}, "local", labels="stream", **settings
    )
    assert not any(m.content.get("arrays") for m in run.requests + run.replies)
    assert run.cost.bytes < 2000


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [("fedevent", SHORT_SCHEDULE), ("fedevent+preset=paper", {}), ("fedqs", {}), ("clkd", {})],
)
def test_clients_with_tiny_blocks(federate, strategy, settings):
    def truncate_blocks(size):
        rows = [
            row for b in (0, 1) for row in [r for r in STREAM_MESSAGES if r["block"] == b][:size]
        ]
        return [*rows, STREAM_MESSAGES[-1] | {"block": 3}]

    clients = {f"small{size}": truncate_blocks(size) for size in (0, 1, 2, 9)}
    run = federate(
        {"labeled": LABELED_MESSAGES_A, **clients},
        strategy,
        labels="stream",
        maintain_every=1,
        **settings,
    )
    assert [len(read_jsonl(run[name].predictions_path)) for name in clients] == [1, 2, 3, 10]


def test_distillation_beats_averaging_on_permuted_weights():
    teacher, permuted = (DetectorModel(LinkDetector.load_model()) for _ in range(2))
    with torch.no_grad():  # the same function with its hidden units reversed, and a higher bias
        for weight in permuted.pair.weight, permuted.pair.bias, permuted.post[-1].weight:
            weight.copy_(weight.flip(0))
        permuted.out.weight.copy_(permuted.out.weight.flip(1))
        permuted.out.bias += 2
    student = distill_ensemble(
        LinkSpec(LinkRunConfig()),
        [teacher, permuted],
        [1, 1],
        TrainConfig(8, 100, 0.003),
        np.random.default_rng(0),
    )
    means = {n: (w + permuted.state_dict()[n]) / 2 for n, w in teacher.state_dict().items()}
    graphs = [
        build_graph(*block) for block in generate_synthetic_blocks(6, np.random.default_rng(1))
    ]

    def compute_error(model):
        errors = []
        for graph in graphs:
            expected = average_tensors(
                [teacher.predict_probabilities(graph), permuted.predict_probabilities(graph)],
                [1, 1],
            )
            errors.append((model.predict_probabilities(graph) - expected).abs().mean())
        return np.mean(errors)

    assert compute_error(student) < 0.6 * min(
        map(compute_error, [teacher, permuted, LinkSpec(LinkRunConfig()).build_model(means)])
    )


def test_client_exception_fails_the_run_and_is_redacted(federate, plugin):
    options, reasons = {"b": {"embedder": plugin("raises", "raise KeyError(texts[0])")}}, []

    def record_reason(reply):
        reasons.extend([reply.error.reason] if reply.has_error() else [])
        return reply

    with pytest.raises(FedEventError, match=r"^Client b failed: KeyError\.\nb: Trace") as failure:
        federate(
            {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B},
            options=options,
            reply_hook=record_reason,
        )
    assert reasons == ["KeyError"]  # the rest of the message was read from the client's own disk
    assert any(row["text"] in str(failure.value) for row in LABELED_MESSAGES_B)


@pytest.mark.parametrize("strategy", ["fedevent", "fedmedian"])
@pytest.mark.parametrize(
    ("bias", "cause"), [([math.nan], "hold NaN"), ([0.0, 0], "have the wrong")]
)
def test_invalid_weights_fail_the_run(federate, strategy, bias, cause):
    def corrupt_reply(reply):
        if "arrays" in reply.content:
            weights = reply.content["arrays"].to_torch_state_dict()
            reply.content["arrays"] = ArrayRecord(weights | {"out.bias": torch.tensor(bias)})
        return reply

    with pytest.raises(FedEventError, match=f"client a {cause}"):
        federate({"a": LABELED_MESSAGES_A}, strategy, reply_hook=corrupt_reply)


@pytest.mark.parametrize("kind", ["query", "train", "evaluate"])
def test_missing_reply_fails_the_run(federate, kind):
    def drop_reply(reply):
        lost = reply.metadata.message_type == kind and reply.metadata.group_id == "1"
        return None if lost else reply

    with pytest.raises(FedEventError, match=r"Client b .*did not answer"):
        federate({"a": LABELED_MESSAGES_A, "b": UNLABELED_MESSAGES}, reply_hook=drop_reply)


@pytest.mark.parametrize("strategy", ["fedevent", "local", "fedavg", "kpgnn"])
def test_run_without_labels_is_rejected(federate, strategy):
    with pytest.raises(FedEventError, match="2 labeled events in block 0"):
        federate({"a": UNLABELED_MESSAGES}, strategy)


def test_client_with_invalid_upload_is_excluded_above_quorum(federate):
    def corrupt_reply(reply):
        if "arrays" in reply.content and reply.metadata.group_id == "1":
            reply.content["arrays"] = ArrayRecord([np.array([math.nan])])
        return reply

    run = federate(
        {"a": LABELED_MESSAGES_A, "b": LABELED_MESSAGES_B, "c": UNLABELED_MESSAGES},
        reply_hook=corrupt_reply,
        min_sites=2,
    )
    assert run.get_request_log("b") == ["pretrain 0"]
    assert run.get_request_log("c") == ["teach 0", "maintain 0", "detect 1-2"]
    with pytest.raises(FedEventError, match=r"no global model.* client b have the wrong"):
        federate(
            {"a": UNLABELED_MESSAGES, "b": LABELED_MESSAGES_B},
            reply_hook=corrupt_reply,
            min_sites=1,
        )


@pytest.mark.parametrize("name", ["out.weight", "membership_scorer.output_weight"])
def test_filter_excludes_model_with_an_inverted_part(name):
    trained, inverted = SPEC.build_model(), SPEC.build_model()
    inverted.state_dict()[name].neg_()
    rng, filter_models = np.random.default_rng(0), EnsembleDistillation().filter_client_models
    assert filter_models(SPEC, {"a": inverted, "b": trained}, inverted, rng) == ["b"]
    assert filter_models(SPEC, {"a": inverted}, trained, rng) == []


def test_excluded_client_does_not_teach_the_adapter():
    algorithm, inverted = FedEvent(filter_blocks=2), SPEC.build_model()
    inverted.out.weight.data.neg_()
    download = algorithm.initialize_download(SPEC, np.random.default_rng(0))
    outputs = torch.zeros(2, 2, len(download[PROXY_OUTPUTS][0]), 1)
    outputs[0, 0, 0] = outputs[1, 0, 1] = 1  # each client changes one sentence of its own
    uploads = {
        "a": Upload(SPEC.build_model().state_dict() | {PROXY_OUTPUTS: outputs[0]}, 9, 9),
        "b": Upload(inverted.state_dict() | {PROXY_OUTPUTS: outputs[1]}, 9, 9),
    }
    result = algorithm.aggregate_uploads(ServerState(SPEC, SPEC.config, download), uploads)
    assert result[PROXY_OUTPUTS][0, :2].square().sum(dim=1).tolist() == pytest.approx([1, 0])


@pytest.mark.parametrize("strategy", ["fedevent", "averaging", "fedavg", "local"])
def test_unlabeled_client_learns_to_ignore_style_only_with_federation(federate, plugin, strategy):
    """Each vector has a large component for style, in a direction that each embedder chooses."""
    body = (
        "import zlib; draw = lambda key, size: np.random.default_rng(zlib.crc32(key.encode()))"
        ".normal(size=size); "
        "return np.array([np.r_[sum(draw(w, 12) for w in t.split()) / len(t.split()), "
        "draw(t, 1)][::{}] for t in texts])"
    )
    forward, backward = plugin("forward", body.format(1)), plugin("backward", body.format(-1))
    options = {"a": {"embedder": forward}, "b": {"embedder": forward}}
    if strategy != "fedavg":  # which needs one embedder
        options["b"] = {"embedder": backward}
    settings = SHORT_SCHEDULE | {"adapter-steps": 20, "lora.learning-rate": 0.05}
    run = federate(
        {"a": LABELED_MESSAGES_A, "b": UNLABELED_MESSAGES}, strategy, options=options, **settings
    )
    adapter = LinkDetector.load_model(run["b"].model_directory).adapter
    gains = np.linalg.norm(adapter.project_embeddings(np.eye(13)), axis=1)
    style_gain = gains[-1 if strategy == "fedavg" else 0]
    assert (style_gain < 0.8 * np.median(gains)) == (strategy != "local")
    if strategy != "local":
        assert LinkDetector.load_model(run.plan.run_directory / "global-model").adapter.rank


def test_weight_strategy_shares_no_adapter_between_different_embedders(federate, plugin):
    options = {"b": {"embedder": plugin("narrow", "return np.ones((len(texts), 4))")}}
    run = federate({"a": LABELED_MESSAGES_A, "b": UNLABELED_MESSAGES}, "fedavg", options=options)
    assert set(run.get_uploads(1)[0][0]) == set(SPEC.build_model().state_dict())


def test_unlabeled_client_alone_keeps_the_initial_model(federate, lexical_model):
    clients = {"a": LABELED_MESSAGES_A, "b": UNLABELED_MESSAGES}
    run = federate(clients, "local", initial_model=str(lexical_model))
    for name in "link", "pair_scorer", "membership_scorer":
        expected = (lexical_model / f"{name}.safetensors").read_bytes()
        assert (run["b"].model_directory / f"{name}.safetensors").read_bytes() == expected
        assert (run["a"].model_directory / f"{name}.safetensors").read_bytes() != expected
    with pytest.raises(FedEventError, match=r"missing has no model\.json"):
        federate(clients, initial_model="missing")


@pytest.mark.parametrize(
    ("initial_model", "expected"), [("base", 200 / 205), ("global", 200 / 1600)]
)
def test_initial_model_teaches_beside_the_uploads(initial_model, expected):
    config = LinkRunConfig(initial_model=initial_model)
    spec, algorithm, rng = LinkSpec(config), FedEvent(), np.random.default_rng(0)
    server = ServerState(spec, config, algorithm.initialize_download(spec, rng))
    initial, uploaded = spec.build_model(), spec.build_model()
    with torch.no_grad():
        uploaded.membership_scorer.output_bias -= 2
    upload = Upload({**server.global_payload, **uploaded.state_dict()}, 1000, 200)
    result = spec.build_model(select_weights(algorithm.aggregate_uploads(server, {"a": upload})))
    examples = spec.generate_proxy_examples(initial, 3, rng).memberships.features
    before, target, after = (
        sum(model.membership_scorer.predict_probabilities(x).sum() for x in examples)
        for model in (initial, uploaded, result)
    )
    assert (after - before) / (target - before) == pytest.approx(expected, abs=0.08)


def test_stored_global_model_of_a_link_gat_alone_is_migrated():
    spec, algorithm = LinkSpec(LinkRunConfig()), FedEvent()
    stored = {name: 2 * w for name, w in load_file(GLOBAL_MODEL / "link.safetensors").items()}
    download = algorithm.migrate_download(spec, stored)
    validate_tensors(download, algorithm.get_download_shapes(spec), "the last run")
    assert all(download[name].equal(weight) for name, weight in stored.items())


def test_epsilon_adds_noise_and_buckets_counts(federate):
    first_run, second_run = (
        federate({"a": LABELED_MESSAGES_A}, epsilon=1, **SHORT_SCHEDULE) for _ in range(2)
    )
    assert {v for reply in first_run.replies for v in reply.content["metrics"].values()} == {
        0,
        2,
        10,
    }
    first_upload, second_upload = (
        run.replies[1].content["arrays"]["out.weight"].numpy() for run in (first_run, second_run)
    )
    assert np.std(first_upload - second_upload) > 0.25  # each has noise of 0.37, whatever the seed
    assert PrivacyAccount.read_json(first_run["a"].privacy_account_path).upload_count == 2
    uploads = [*first_run.get_uploads(1), *first_run.get_uploads(2)]
    assert [payload[PROXY_OUTPUTS].numel() for payload, _ in uploads] == [0, 0]
