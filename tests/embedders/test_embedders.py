import numpy as np
import pytest
import torch
from conftest import WORDS
from transformers import AutoTokenizer

from fedevent.embedders.cache import embed_with_cache
from fedevent.embedders.centering import REFERENCE_SENTENCES
from fedevent.embedders.int8 import Int8Linear, supports_int8
from fedevent.embedders.names import ENCODER_ALIASES
from fedevent.embedders.registry import load_embedder
from fedevent.embedders.transformer import select_device_and_dtype
from fedevent.errors import FedEventError
from fedevent.training.adapter_alignment import (
    apply_procrustes_rotation,
    read_sentence_pairs,
    train_alignment_adapter,
)


class RecordingEmbedder:
    def __init__(self, fingerprint):
        self.fingerprint, self.embedded_texts = fingerprint, []

    def embed(self, texts):
        self.embedded_texts += texts
        return np.array([[len(text), 1.0] for text in texts])


def test_embeddings_are_batch_invariant(tiny_bert):
    embedder = load_embedder(tiny_bert)
    texts = ["bad", "bad bag bat ban bed", "bat bed"]
    unbatched = np.vstack([embedder.embed([text]) for text in texts])
    np.testing.assert_allclose(embedder.embed(texts), unbatched, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(unbatched, axis=1), 1, rtol=1e-5)


def test_layer_count_changes_vectors_and_fingerprint(tiny_bert):
    shallow, deep = load_embedder(f"{tiny_bert}:1"), load_embedder(tiny_bert)
    assert shallow.fingerprint != deep.fingerprint
    assert not np.array_equal(shallow.embed(["bad"]), deep.embed(["bad"]))
    with pytest.raises(FedEventError, match="only 2 layers"):
        load_embedder(f"{tiny_bert}:3").embed(["bad"])


@pytest.mark.parametrize(("flag", "dtype"), [("avx2", torch.float32), ("amx_bf16", torch.bfloat16)])
def test_bfloat16_is_selected_only_with_native_support(monkeypatch, flag, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert select_device_and_dtype()[1] == dtype


@pytest.mark.skipif(not supports_int8(), reason="needs AVX2")
def test_int8_quantizes_with_per_token_scales():
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[63.0, -21.4]]), "bias": torch.tensor([0.5])})
    tokens = torch.tensor([[127.0, 10.4], [-0.127, 0.0106], [0, 0]])
    expected = [127 * 63 - 10 * 21 + 0.5, -0.127 * 63 - 0.011 * 21 + 0.5, 0.5]
    assert Int8Linear(layer)(tokens)[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.skipif(
    not supports_int8() or torch.cuda.is_available(), reason="needs AVX2 and no GPU"
)
@pytest.mark.parametrize("alias", ENCODER_ALIASES)
def test_int8_embeddings_match_float32_and_are_batch_invariant(alias):
    int8_embedder, float32_embedder = load_embedder(alias), load_embedder(ENCODER_ALIASES[alias])
    float32_embedder.use_int8, float32_embedder.dtype = False, torch.float32
    vectors = int8_embedder.embed(REFERENCE_SENTENCES)
    assert (
        0.995 < (vectors * float32_embedder.embed(REFERENCE_SENTENCES)).sum(axis=1).min() < 0.99999
    )
    assert np.array_equal(
        vectors, np.vstack([int8_embedder.embed([text]) for text in REFERENCE_SENTENCES])
    )


def test_granite_is_tokenized_as_by_its_own_class():
    embedder = load_embedder("granite")
    tokenizer = embedder.tokenizer
    reference = AutoTokenizer.from_pretrained(
        embedder.model, revision=embedder.revision, local_files_only=True
    )
    texts = ["", " Lũ  lụt\n洪水 ", "flood\u200b", "a <mask> b</s>", "word " * 200]
    options = {"truncation": True, "max_length": 96, "padding": True}
    assert tokenizer(texts, **options)["input_ids"] == reference(texts, **options)["input_ids"]


def test_granite_is_pooled_as_its_own_library_pools_it():
    from sentence_transformers import SentenceTransformer

    embedder = load_embedder("granite")
    reference = SentenceTransformer(embedder.model, revision=embedder.revision, device="cpu")
    expected = reference.float().encode(REFERENCE_SENTENCES[:2], normalize_embeddings=True)
    assert (embedder.embed(REFERENCE_SENTENCES[:2]) * expected).sum(axis=1).min() > 0.995


def test_plugin_is_loaded_by_name(plugin):
    name = plugin("sevens", "return np.full((len(texts), 1), 7.0)")
    assert load_embedder(name).embed(["a"]).tolist() == [[7]]


def test_cache_encodes_each_text_once_per_fingerprint():
    first, same_fingerprint, other = (
        RecordingEmbedder("one"),
        RecordingEmbedder("one"),
        RecordingEmbedder("two"),
    )
    assert embed_with_cache(first, ["a", "bb", "a"])[:, 0].tolist() == [1, 2, 1]
    assert embed_with_cache(same_fingerprint, ["ccc", "bb"])[:, 0].tolist() == [3, 2]
    embed_with_cache(other, ["a"])
    assert (first.embedded_texts, same_fingerprint.embedded_texts, other.embedded_texts) == (
        ["a", "bb"],
        ["ccc"],
        ["a"],
    )


def test_procrustes_rotation_preserves_cosines():
    teacher = torch.tensor([[1.0, 0], [-1, 0], [0.6, 0.8], [-0.6, -0.8]])
    rotated = apply_procrustes_rotation(
        teacher, torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
    )
    torch.testing.assert_close(rotated @ rotated.T, teacher @ teacher.T)


@pytest.mark.parametrize("use_teacher", [False, True])
def test_alignment_improves_retrieval_on_synthetic_language(tiny_bert, tmp_path, use_teacher):
    sentences = np.random.default_rng(0).integers(8, size=(600, 4))
    lines = [
        "\t".join(
            " ".join(WORDS[word_index + shift] for word_index in sentence) for shift in (0, 8)
        )
        for sentence in sentences
    ]
    (corpus := tmp_path / "pairs.tsv").write_text("\n".join(lines))
    teacher = load_embedder(f"{tiny_bert}:1") if use_teacher else None
    (result,) = train_alignment_adapter(
        load_embedder(tiny_bert), [corpus], tmp_path / "a", teacher=teacher, steps=200
    )
    assert result.accuracy_before < 0.1
    assert result.accuracy_after > 0.3


def test_missing_translation_error_names_the_line(tmp_path):
    (corpus := tmp_path / "pairs.tsv").write_text("a\tb\nc\n")
    with pytest.raises(FedEventError, match="line 2"):
        read_sentence_pairs(corpus)


@pytest.mark.parametrize("name", ["mbert", "mbert-12", "mbert-paper"])
def test_shipped_adapters_match_translations(name):
    english = ["The river flooded the town.", "Our team won the match.", "Prices rose again."]
    translations = ["河水淹没了小镇。", "Đội của chúng tôi đã thắng trận.", "物价又上涨了。"]
    embedder = load_embedder(name)
    cosines = embedder.embed(translations) @ embedder.embed(english).T
    assert cosines.diagonal().min() > cosines[~np.eye(3, dtype=bool)].max() + 0.2
