"""Algorithms that users write, loaded from files outside the package."""

import re
from pathlib import Path

import pytest
import torch
from conftest import LABELED_MESSAGES_A, generate_messages
from in_process_grid import SHORT_SCHEDULE, load_weights

from fedevent.errors import FedEventError

CLIENTS = {"a": LABELED_MESSAGES_A, "b": generate_messages([6, 3], seed=4)}
MANUAL_PATH = Path(__file__).parents[2] / "docs" / "strategies.md"

# Uploads one row per labeled event, and downloads the other client's rows.
ROW_EXCHANGE = """
import torch
from fedevent.federation.algorithm import ClientResult, PerClient
from fedevent.federation.protocol import UploadKind
from strategies.algorithms.weight_averaging import WeightAveraging

class RowExchange(WeightAveraging):
    upload_kind = UploadKind.ANCHORS
    column_count: int = 2

    def get_upload_shapes(self, spec):
        return {"rows": (None, 2)}

    def initialize_download(self, spec, rng):
        return {"rows": torch.zeros(12, 2)}

    def train_global_model(self, client, download):
        event_count = client.count_training_data()[1]
        return ClientResult(payload={"rows": torch.ones(event_count, self.column_count)})

    def aggregate_uploads(self, server, uploads):
        return PerClient(a=uploads["b"].payload, b=uploads["a"].payload)

    def load_global_model(self, client, download):
        client.save_model(client.spec.build_model())
        return ClientResult()

class MislabeledExchange(RowExchange):
    upload_kind = UploadKind.WEIGHTS

    def initialize_download(self, spec, rng):
        return {"rows": torch.zeros(1, 2)}
"""


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    (tmp_path / "exchange.py").write_text(ROW_EXCHANGE)
    monkeypatch.chdir(tmp_path)


def write_manual_example(heading):
    """Write a section's code to the file that its command names, and return `module:Class`."""
    section = MANUAL_PATH.read_text("utf-8").partition(f"## {heading}\n")[2]
    reference = re.search(r"--strategy (\w+:\w+)", section)[1]
    code = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    Path(f"{reference.partition(':')[0]}.py").write_text(code)
    return reference


def test_manual_flower_strategy_weights_clients_by_events(federate):
    run = federate(
        CLIENTS, write_manual_example("Use a Flower strategy"), power=2, **SHORT_SCHEDULE
    )
    (first, _), (second, _) = run.get_uploads(2)
    expected = (12**2 * first["out.bias"] + 6**2 * second["out.bias"]) / (12**2 + 6**2)
    torch.testing.assert_close(load_weights(run["a"])["out.bias"], expected)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_manual_algorithm_changes_the_loss_and_the_aggregation(federate, preset):
    reference, norms = write_manual_example("Write an algorithm"), []
    assert reference.startswith("strategies:")
    for l1_weight in 0, 1000:
        run = federate(CLIENTS, reference, preset=preset, l1_weight=l1_weight)
        (first, first_count), (second, second_count) = run.get_uploads(2)
        assert first_count != second_count
        for name, weight in load_weights(run["a"]).items():
            torch.testing.assert_close(weight, (first[name] + second[name]) / 2)
        norms.append(sum(weight.abs().sum() for weight in first.values()))
    assert norms[1] < 0.99 * norms[0]


def test_uploads_may_differ_in_shape_and_downloads_by_client(federate):
    run = federate(CLIENTS, "exchange:RowExchange", **SHORT_SCHEDULE)
    assert [len(payload["rows"]) for payload, _ in run.get_uploads(1)] == [12, 6]
    downloads = [request.content["arrays"]["rows"].shape for request in run.requests[2:6]]
    assert downloads == [(12, 2), (12, 2), (6, 2), (12, 2)]


def test_executor_rejects_an_upload_of_the_wrong_shape(federate):
    with pytest.raises(FedEventError, match=r"client a .* \(12, 3\), expected \(None, 2\)"):
        federate(CLIENTS, "exchange:RowExchange", column_count=3)


def test_upload_kind_without_a_guarantee_is_withheld_under_epsilon(federate):
    run = federate(CLIENTS, "exchange:RowExchange", epsilon=1)
    assert not any("arrays" in reply.content for reply in run.replies)
    assert run.get_request_log("a")[-1] == "detect 1-2"


def test_upload_that_is_not_an_update_is_withheld_under_epsilon(federate):
    with pytest.raises(FedEventError, match="no global model in round 1"):
        federate(CLIENTS, "exchange:MislabeledExchange", epsilon=1)
