"""Loading encoders: the cache, revisions, incomplete checkpoints and sentence heads."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import PreTrainedModel

from fedevent.common.defaults import MINILM
from fedevent.detection.link_detector import LinkDetector
from fedevent.embedders.registry import load_embedder
from fedevent.embedders.sentence_head import load_sentence_head
from fedevent.embedders.transformer import TransformerEmbedder
from fedevent.errors import FedEventError

TEXTS = ["bad bag", "bed bat ban bid"]
E5 = "intfloat/e5-small-v2"


@pytest.fixture(autouse=True)
def _use_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


def save_sentence_encoder(backbone, directory, **pooling_options):
    layers = [
        modules.Transformer(backbone),
        modules.Pooling(64, **pooling_options),
        modules.Dense(64, 8),
        modules.Normalize(),
    ]
    encoder = SentenceTransformer(modules=layers, prompts={"query": "bed bid "}, device="cpu")
    encoder.save(str(directory), create_model_card=False)
    return encoder


def test_cached_encoders_load_without_contacting_the_hub():
    script = (
        "from fedevent.embedders.registry import load_embedder\n"
        f"for name in 'mbert', {E5!r}: load_embedder(name).embed(['a'])"
    )
    exec(script)  # fills the cache
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_hub:
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{unresponsive_hub.getsockname()[1]}"
        }
        subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=200)
        assert not select.select([unresponsive_hub], [], [], 0)[0]


def test_fingerprint_depends_on_revision():
    pinned, other = TransformerEmbedder(MINILM), TransformerEmbedder(MINILM, revision="0" * 40)
    assert pinned.fingerprint != other.fingerprint


@pytest.mark.parametrize("prefix", ["pooler.", "encoder.layer.1.output."])
def test_only_pooler_weights_may_be_missing(tiny_bert, tmp_path, prefix):
    weights_path = Path(shutil.copytree(tiny_bert, tmp_path / "bert"), "model.safetensors")
    weights = {k: w.clone() for k, w in load_file(weights_path).items() if not k.startswith(prefix)}
    save_file(weights, weights_path)
    embedder = load_embedder(str(weights_path.parent))
    if prefix == "pooler.":
        np.testing.assert_array_equal(embedder.embed(TEXTS), load_embedder(tiny_bert).embed(TEXTS))
    else:
        with pytest.raises(FedEventError, match=r"lacks 4 weights, such as 'encoder\.layer\.1"):
            embedder.embed(TEXTS)


def test_encoder_without_tokenizer_files_is_rejected(tiny_bert, tmp_path):
    shutil.copytree(tiny_bert, tmp_path / "bert", ignore=shutil.ignore_patterns("tok*", "vocab*"))
    with pytest.raises(FedEventError, match="Cannot load the embedder"):
        load_embedder(str(tmp_path / "bert")).embed(TEXTS)


def test_hub_kernels_are_disabled(tiny_bert, monkeypatch):
    requests = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, on, *a: requests.append(on))
    load_embedder(tiny_bert).build_peft_model()
    assert requests == [False]


@pytest.mark.parametrize(
    "pooling_options", [{"pooling_mode": "cls"}, {"pooling_mode": "mean", "include_prompt": False}]
)
def test_sentence_encoder_matches_sentence_transformers(tiny_bert, tmp_path, pooling_options):
    encoder = save_sentence_encoder(tiny_bert, tmp_path, **pooling_options)
    expected = encoder.encode(TEXTS, prompt_name="query")
    np.testing.assert_allclose(load_embedder(str(tmp_path)).embed(TEXTS), expected, atol=1e-5)


def test_e5_gets_its_query_prompt():
    assert load_sentence_head(E5, load_embedder(E5).revision).prompt == "query: "


def test_format_1_model_and_adapter_keep_mean_pooling(tiny_bert, tmp_path):
    save_sentence_encoder(tiny_bert, name := str(tmp_path / "encoder"), pooling_mode="cls")
    embedder = load_embedder(name)
    adapter = embedder.save_adapter(embedder.build_peft_model(), tmp_path / "adapter")
    assert adapter.embed(TEXTS).shape == (2, 8)
    LinkDetector.load_model().replace_embedder(name).save_model(tmp_path / "model")
    assert LinkDetector.load_model(tmp_path / "model").embedder == name

    manifests = {
        "adapter/embedder.json": {"model": name, "layers": None},
        "model/model.json": {"embedder": name, "clusterer": "average", "paper": None},
    }
    for path, manifest in manifests.items():
        (tmp_path / path).write_text(json.dumps({"format": 1, **manifest}))
    LinkDetector.load_model(tmp_path / "model").replace_embedder(name).save_model(
        tmp_path / "resaved"
    )
    expected = load_embedder(tiny_bert).embed(TEXTS)
    for stored_name in (
        str(tmp_path / "adapter"),
        LinkDetector.load_model(tmp_path / "resaved").embedder,
    ):
        np.testing.assert_allclose(load_embedder(stored_name).embed(TEXTS), expected, atol=1e-6)
