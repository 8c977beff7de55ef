"""Everything that release 0.1.0 stored still opens.

`fixtures/format-1.tar.xz` was written by that release, from generated posts and one layer of mBERT.
Never regenerate it. Its keys belong to no real deployment.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import generate_messages, read_jsonl, write_jsonl
from safetensors.torch import load_file
from sklearn.metrics import adjusted_rand_score

from deployment.deployed_client import DeployedClient
from deployment.server_store import ServerStore
from deployment.site_store import SiteStore
from fedevent import EventDetector
from fedevent.common.defaults import GLOBAL_MODEL, MINILM
from fedevent.detection.link_detector import LinkDetector
from fedevent.embedders.registry import load_embedder
from fedevent.federation.privacy import PrivacyAccount
from fedevent.live.desk import Desk
from fedevent.output.search import search_events
from fedevent.tracking.state import read_state
from fedevent.tracking.store import convert_to_rows
from fedevent.tracking.timeline import Timeline
from simulations.compare import compare

ARCHIVE_PATH = Path(__file__).parent / "fixtures" / "format-1.tar.xz"
ENCODER = "google-bert/bert-base-multilingual-cased:1"


@pytest.fixture
def stored_directory(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def messages(stored_directory):
    return pd.DataFrame(read_jsonl(stored_directory / "clients" / "a.jsonl"))


@pytest.mark.parametrize(("prefix", "name"), [("", "adapter"), ("mctm:", "mctm")])
def test_embedder_gives_its_recorded_vectors(stored_directory, prefix, name):
    expected = json.loads((stored_directory / f"{name}-vectors.json").read_bytes())
    vectors = load_embedder(f"{prefix}{stored_directory / name}").embed(list(expected))
    np.testing.assert_allclose(vectors[:, :8], list(expected.values()), atol=0.005)


def test_model_keeps_the_mctm_encoder_that_it_was_trained_on(stored_directory):
    manifest_path = stored_directory / "model" / "model.json"
    manifest_path.write_text(
        json.dumps(json.loads(manifest_path.read_text()) | {"embedder": "mctm"})
    )
    embedder = load_embedder(LinkDetector.load_model(manifest_path.parent).embedder)
    assert (embedder.model, embedder.adapter.name) == (MINILM, "minilm")


def test_model_detects_the_events_of_its_texts(stored_directory, messages):
    model_directory, block = stored_directory / "model", messages.query("block == 0")
    labels = EventDetector(model_directory).fit_predict(block["text"].tolist())
    assert adjusted_rand_score(block["event"], labels) > 0.9


def test_model_is_saved_with_its_weights_and_the_shipped_scorers(stored_directory, tmp_path):
    model_directory = stored_directory / "model"
    LinkDetector.load_model(model_directory).save_model(tmp_path / "resaved")
    for name in "pair_scorer", "membership_scorer":
        shipped, resaved = (
            load_file(directory / f"{name}.safetensors")
            for directory in (GLOBAL_MODEL, tmp_path / "resaved")
        )
        assert all(weight.equal(resaved[key]) for key, weight in shipped.items())
    for name in "link", "nuisance", "adapter/adapter_model":
        original, resaved = (
            load_file(directory / f"{name}.safetensors")
            for directory in (model_directory, tmp_path / "resaved")
        )
        assert all(weight.equal(resaved[key]) for key, weight in original.items())


def test_state_keeps_its_messages_events_and_names(stored_directory, messages):
    detector = EventDetector.load(stored_directory / "state")
    expected = read_jsonl(stored_directory / "found" / "predictions.jsonl")
    assert detector.predictions_[["id", "block", "event"]].to_dict("records") == expected
    detector.partial_fit(messages.drop(columns=["block", "event"]))
    detector.save(stored_directory / "state")
    assert not (stored_directory / "state" / "timeline.parquet").exists()
    reloaded = EventDetector.load(stored_directory / "state")
    predictions = reloaded.predictions_[["id", "block", "event"]].to_dict("records")
    assert len(predictions) == len(messages)
    assert all(row in predictions for row in expected)
    assert reloaded.events().set_index("event")["name"][3] == "Flood"


def test_desk_migrates_a_state_with_every_column(stored_directory):
    directory = stored_directory / "state"
    expected = Timeline.read_parquet(directory / "timeline.parquet").messages
    detector = LinkDetector.load_model(directory / "model")
    desk = Desk(directory, detector, load_embedder(detector.embedder))
    desk.migrate_state()
    actual = read_state(directory).messages[list(expected)]
    assert list(convert_to_rows(actual)) == list(convert_to_rows(expected))
    with desk.open_reader() as store:
        assert list(search_events(store, "flood", desk.embedder, limit=1)) == [3]


def test_comparison_reuses_its_runs(stored_directory):
    study_directory = stored_directory / "study"
    expected = pd.read_csv(study_directory / "results.csv")
    strategies = expected["strategy"].unique().tolist()
    summary = compare(
        stored_directory / "clients", study_directory, strategies, seeds=1, embedder=ENCODER
    )
    for column in "ami", "seconds":
        assert summary[column].tolist() == pytest.approx(expected[column].tolist())
    for client_directory in study_directory.glob("runs/*/*/*/a"):
        timeline = Timeline.read_parquet(client_directory / "timeline.parquet")
        predictions = timeline.get_predictions(timeline.messages)[["id", "block", "event"]]
        assert predictions.to_dict("records") == read_jsonl(client_directory / "predictions.jsonl")


def test_deployment_keeps_its_keys_runs_privacy_account_and_events(stored_directory):
    server = ServerStore.from_deployment_directory(stored_directory / "federation")
    assert list(server.read_site_keys()) == ["en"]
    assert [(job.state, job.offline_timeout) for job in server.list_runs()] == [("done", 120)]
    assert "out.weight" in load_file(server.get_global_model_path(1))

    site = DeployedClient(SiteStore(stored_directory / "federation" / "sites" / "en"))
    assert PrivacyAccount.load_account(site.config.privacy_account_path).upload_count == 2
    expected = read_jsonl(site.config.predictions_path)
    new_rows = [row | {"id": f"new-{row['id']}"} for row in generate_messages([0, 0, 0, 2], seed=5)]
    write_jsonl(site.store.path / "inbox" / "new.jsonl", new_rows)
    site.process_pending_inputs()
    predictions = pd.DataFrame(read_jsonl(site.config.predictions_path))[["id", "block", "event"]]
    assert len(predictions) == len(expected) + len(new_rows)
    assert predictions[: len(expected)].to_dict("records") == expected
