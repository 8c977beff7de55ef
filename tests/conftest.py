import json
import os
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from embedder_plugins import write_embedder_plugin
from hypothesis import settings
from scripted_models import build_lexical_detector
from transformers import BertConfig, BertModel, BertTokenizer

from fedevent.common.environment import NO_TELEMETRY_ENVIRONMENT
from fedevent.embedders.transformer import TransformerEmbedder

os.environ.update(NO_TELEMETRY_ENVIRONMENT)  # before any test imports Flower
os.environ.setdefault("OMP_NUM_THREADS", "1")  # two test processes share the machine
torch.set_num_threads(1)
pytest_plugins = ["in_process_grid"]
settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "bdgklmnprt"]


def generate_messages(event_counts, size=8, seed=0, vocabulary=WORDS[30:]):
    """Return `size` posts per event, each with 5 of the event's 8 words and 3 common words."""
    rng = np.random.default_rng(seed)
    rows = []
    for block, event_count in enumerate(event_counts):
        for event in range(event_count):
            event_words = rng.choice(vocabulary, 8, replace=False)
            for _ in range(size):
                words = [*rng.choice(event_words, 5, replace=False), *rng.choice(WORDS[:30], 3)]
                text = " ".join(rng.permutation(words))
                rows.append({"text": text, "event": f"event-{block}-{event}", "block": block})
    return [{"id": f"m{index}", **rows[index]} for index in rng.permutation(len(rows))]


LABELED_MESSAGES_A, LABELED_MESSAGES_B = (
    generate_messages([12, 4, 4], seed=1),
    generate_messages([10, 4], seed=2),
)
STREAM_MESSAGES = generate_messages([5, 5, 5], seed=3)
UNLABELED_MESSAGES = [row | {"event": None} for row in STREAM_MESSAGES]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["FEDEVENT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The directory of a real, untrained, two-layer BERT."""
    directory = tmp_path_factory.mktemp("bert")
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *WORDS]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
    )
    BertModel(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_adapter(tiny_bert, tmp_path_factory):
    """The directory of a new LoRA adapter for `tiny_bert`."""
    directory = tmp_path_factory.mktemp("adapter")
    embedder = TransformerEmbedder(tiny_bert)
    embedder.save_adapter(embedder.build_peft_model(), directory)
    return str(directory)


@pytest.fixture(scope="session")
def lexical_model(tiny_bert, tmp_path_factory):
    """The directory of a model whose scorers have hand-set weights."""
    directory = tmp_path_factory.mktemp("lexical_model")
    build_lexical_detector(tiny_bert).save_model(directory)
    return directory


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Install an embedder plug-in, whose `embed` has the given body, here and in subprocesses."""

    def install_plugin(name, embed_body):
        plugin_directory = tmp_path / "plugins"
        write_embedder_plugin(plugin_directory, name, embed_body)
        monkeypatch.syspath_prepend(plugin_directory)
        monkeypatch.setenv("PYTHONPATH", str(plugin_directory))
        return name

    return install_plugin
