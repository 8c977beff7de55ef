import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import WORDS, write_jsonl
from stream_builder import build_stream
from transformers import AutoModel, AutoTokenizer, BertForMaskedLM

from fedevent import EventDetector
from fedevent.embedders.names import resolve_embedder_name
from fedevent.embedders.registry import load_embedder
from fedevent.errors import FedEventError
from fedevent.training import checkpoint
from mctm import losses
from mctm.augmentation import find_synonyms
from mctm.benchmark import ReferenceEncoder
from mctm.datasets import CooccurrenceIndex, TrainingCorpus, Triple, read_triples
from mctm.evaluation import DEVELOPMENT_DIRECTORY, EvaluationSuite
from mctm.experiments import TrialResult, run_experiments
from mctm.experts import compute_top_k_gates
from mctm.masking import tokenize_events
from mctm.objective import MCTMObjective
from mctm.recipe import Recipe, read_recipe
from mctm.teacher import compute_grain_targets
from mctm.training import MCTMTrainer, pretrain

ALL_LOSSES_RECIPE = "swcc+synonym-weight=1+negative-weight=1+teacher-weight=1+target-weight=1"


@pytest.fixture(scope="module")
def backbone(tiny_bert, tmp_path_factory):
    """`tiny_bert` with a masked-language head."""
    model_directory = tmp_path_factory.mktemp("masked")
    BertForMaskedLM.from_pretrained(tiny_bert).save_pretrained(model_directory)
    AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(model_directory)
    return str(model_directory)


@pytest.fixture
def triples_directory(tmp_path):
    rng = np.random.default_rng(0)
    events = [
        [" ".join(rng.choice(WORDS[:40], n)) for n in (1, 1 + row % 3, 1)] for row in range(40)
    ]
    write_jsonl(tmp_path / "chains.jsonl", [{"events": events[n : n + 4]} for n in range(0, 32, 4)])
    (tmp_path / "triples.tsv").write_text("".join("\t".join(event) + "\n" for event in events))
    return tmp_path


@pytest.fixture
def recipe_factory(backbone):
    return lambda text: read_recipe(text, {"backbone": backbone, "batch": 16, "steps": 5})


def test_masks_cover_whole_words_of_their_roles(backbone):
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    # The tokens are: [CLS] bad z ##z bag bed [SEP]
    (event,) = tokenize_events([Triple("bad", "zz bag", "bed")], tokenizer)
    rng = np.random.default_rng(0)

    def get_masked_positions(grain):
        return tuple(np.flatnonzero(event.build_mask(grain, rng)))

    assert (get_masked_positions("SP"), get_masked_positions("PO")) == ((1, 2, 3, 4), (2, 3, 4, 5))
    assert {get_masked_positions("R") for _ in range(50)} == {(1,), (2, 3), (4,), (5,)}


def test_contrastive_loss_uses_only_masked_negatives():
    anchors, positives = torch.eye(2), torch.tensor([[0.6, 0.8], [0, 1]])
    event_losses = losses.compute_contrastive_loss(
        anchors, positives, torch.tensor([[False, True], [False, False]]), 0.3
    )
    assert event_losses.tolist() == pytest.approx([math.log(1 + math.exp(-2)), 0])


def test_equal_grain_weights_give_equation_8():
    event_losses = torch.tensor([[1.0, 2, 4]])
    assert losses.combine_grain_losses(
        event_losses, torch.full((1, 3), 1 / 3)
    ).item() == pytest.approx(7)
    uneven_weights = torch.tensor([[0.5, 0.25, 0.25]])
    assert losses.combine_grain_losses(event_losses, uneven_weights).item() == pytest.approx(
        6 - math.log(1.5 * 0.75**2)
    )
    assert losses.combine_grain_losses(
        event_losses, uneven_weights, printed=True
    ).item() == pytest.approx(7 + math.log(32))


def test_top_k_gates_and_load_probabilities():
    gates, load_probabilities = compute_top_k_gates(
        torch.tensor([[math.log(3), 0, -1]]), torch.zeros(1, 3), torch.ones(1, 3), 2
    )
    assert gates[0].tolist() == pytest.approx([0.75, 0.25, 0])
    assert load_probabilities[0].tolist() == pytest.approx(
        [0.8413, 0.8413, 0.5], abs=1e-4
    )  # over -1, -1, 0
    assert losses.compute_squared_cv(torch.tensor([[1.0, 1], [2, 0]])).item() == pytest.approx(
        1 / 4
    )


def test_sinkhorn_balances_assignments():
    assignments = losses.compute_sinkhorn_assignments(
        torch.tensor([[0.9, 0.1], [0.9, 0.6]]), Recipe()
    )
    assert assignments.argmax(dim=1).tolist() == [0, 1]
    assert assignments.sum(dim=1).tolist() == pytest.approx([1, 1])


def test_sinkhorn_iterations_improve_balance():
    cosines = torch.tensor([[0.9, 0.9, 0.1], [0.1, 0.8, 0.9], [0.1, 0.1, 0.9]])
    few, many = (
        losses.compute_sinkhorn_assignments(cosines, Recipe(sinkhorn_iterations=count))
        .sum(dim=0)
        .std()
        for count in (1, 20)
    )
    assert many < few / 2


def test_synonyms_exclude_inflections_and_dissimilar_phrases():
    vectors = np.array([[1, 0], [1, 0], [0.8, 0.6], [-1, 0]])
    synonyms = find_synonyms(["start", "started", "begin", "stop"], vectors, Recipe())
    assert synonyms == {"start": ["begin"], "started": ["begin"], "begin": ["start", "started"]}


def test_grain_targets_are_centered_weighted_sums():
    vectors = {"a b c": [3, 0], "b c": [0, 4], "c": [0, 1], "d e f": [0, 0], "e f": [0, 0]}
    vectors["f"] = [0, 0]
    embedder = SimpleNamespace(embed=lambda texts: np.array([vectors[text] for text in texts]))
    recipe = Recipe(target_phrase_weight=0.5, target_object_weight=2)
    targets = compute_grain_targets([Triple(*"abc"), Triple(*"def")], embedder, recipe)
    np.testing.assert_allclose(targets, [[0.6, 0.8], [-0.6, -0.8]])  # (3, 4) and 0, centered


def test_recipe_with_no_loss_is_rejected():
    with pytest.raises(FedEventError, match="every loss has a weight of 0"):
        read_recipe("default+target-weight=0")


def test_cooccurring_events_are_sampled_from_the_same_chain(triples_directory):
    events = list(read_triples(triples_directory / "triples.tsv"))
    sampled = CooccurrenceIndex(triples_directory / "chains.jsonl").sample_cooccurring_events(
        [events[5], events[39]], np.random.default_rng(0)
    )
    assert sampled[0] in (events[4], events[6], events[7])
    assert sampled[1] == events[39]


def test_optimized_step_matches_reference_and_trains_all_modules(
    triples_directory, recipe_factory, monkeypatch
):
    monkeypatch.setattr("fedevent.embedders.transformer.TOKENS_PER_BATCH", {"cpu": 100})
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # float32 on any processor
    optimized, reference = (
        MCTMTrainer(triples_directory, recipe_factory(ALL_LOSSES_RECIPE)),
        MCTMTrainer(triples_directory, recipe_factory(ALL_LOSSES_RECIPE), ReferenceEncoder),
    )
    for trainer in optimized, reference:
        trainer.objective.eval()
    torch.testing.assert_close(
        loss := next(optimized.iterate_losses(0)), next(reference.iterate_losses(0))
    )
    loss.backward()
    modules = [
        *(group.experts for group in optimized.objective.groups),
        optimized.objective.prototypes,
    ]
    assert all(module.weight.grad.abs().sum() > 0 for module in modules)
    weights = optimized.get_grain_weights().iloc[0]
    assert (weights.sum(), weights.min() > 0) == (pytest.approx(1), True)


@pytest.mark.parametrize("rank", [0, 4])
def test_resumed_run_matches_uninterrupted_run(
    triples_directory, recipe_factory, monkeypatch, rank
):
    recipe = recipe_factory(f"{ALL_LOSSES_RECIPE}+rank={rank}")
    pretrain(triples_directory, triples_directory / "uninterrupted", recipe)
    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    forward_calls, forward = [], MCTMObjective.forward

    def interrupt_fourth_step(*arguments):
        forward_calls.append(None)
        if len(forward_calls) == 4:
            raise KeyboardInterrupt
        return forward(*arguments)

    monkeypatch.setattr(MCTMObjective, "forward", interrupt_fourth_step)
    with pytest.raises(KeyboardInterrupt):
        pretrain(triples_directory, triples_directory / "resumed", recipe)
    with pytest.raises(FedEventError, match="other settings or data"):
        pretrain(triples_directory, triples_directory / "resumed", recipe_factory("paper"))
    pretrain(triples_directory, triples_directory / "resumed", recipe)
    assert len(forward_calls) == 4 + 2
    for name in "model.safetensors", "grains.csv":
        assert (triples_directory / "resumed" / name).read_bytes() == (
            triples_directory / "uninterrupted" / name
        ).read_bytes()


def test_saved_model_loads_in_transformers_and_as_plugin(
    triples_directory, recipe_factory, backbone, lexical_model
):
    pretrain(
        triples_directory,
        model_directory := triples_directory / "model",
        recipe_factory("paper+learning-rate=0.01"),
    )
    name = resolve_embedder_name("mctm:model", triples_directory)
    tokens = AutoTokenizer.from_pretrained(model_directory)(["bad bag"], return_tensors="pt")
    cls_state = (
        AutoModel.from_pretrained(model_directory)(**tokens)
        .last_hidden_state[0, 0]
        .detach()
        .numpy()
    )
    vector = load_embedder(name).embed(["bad bag"])[0]
    assert vector @ cls_state / np.linalg.norm(cls_state) > 0.999
    assert vector @ load_embedder(backbone).embed(["bad bag"])[0] < 0.99
    detector = EventDetector(lexical_model, embedder=name)
    assert detector.fit_predict(build_stream({14: {0: 6, 1: 4}})).tolist() == [0, 1] * 4 + [0, 0]
    (model_directory / "tokenizer.json").unlink()
    with pytest.raises(FedEventError, match=r"model lacks tokenizer\.json"):
        load_embedder(name)


def test_masked_language_loss_requires_a_head(triples_directory, tiny_bert, backbone):
    with pytest.raises(FedEventError, match="no masked-language head"):
        MCTMTrainer(triples_directory, read_recipe("paper", {"backbone": tiny_bert}))
    trainer = MCTMTrainer(
        triples_directory, read_recipe("paper", {"backbone": tiny_bert, "head": backbone})
    )
    assert next(trainer.iterate_losses(0)).isfinite()


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [(b"a\tb", "got 2 parts"), (b"a\t \tc", "the predicate"), (b"\xff", "UTF-8")],
)
def test_malformed_triple_error_names_the_line(tmp_path, line, expected_error):
    valid_content = b'\xef\xbb\xbfSubject\tPredicate\tObject\r\nhe\tsaid "no"\tit\t\r\n\r\n'
    (file := tmp_path / "triples.tsv").write_bytes(valid_content)
    assert list(read_triples(file)) == [("he", 'said "no"', "it")]
    file.write_bytes(valid_content + line)
    with pytest.raises(FedEventError, match=f"line 4: .*{expected_error}"):
        read_triples(file)


def test_evaluation_matches_hand_computed_scores(tmp_path):
    angles = {"a": 0, "b": 10, "c": 50, "d": 120}

    def format_lines(*rows):
        return "\n".join(
            "|".join(f"{w}|x|x" if w in angles else w for w in r.split()) for r in rows
        )

    (tmp_path / "hard.txt").write_text(format_lines("a b a c", "a b a b"))  # a tie is wrong
    (tmp_path / "hard_extend.txt").write_text(
        format_lines("a d a c", "a c b d", "b c a d", "a b c d")
    )
    (tmp_path / "transitive.txt").write_text(format_lines("a b 7", "a c 1", "a d 2"))
    a, b, c, d = ([word, "x", "x"] for word in angles)
    write_jsonl(tmp_path / "mcnc.jsonl", [{"context": [a, d], "choices": [b, c], "answer": 1}])

    def embed(texts):
        radians = np.radians([angles[text[0]] for text in texts])
        return np.stack([np.cos(radians), np.sin(radians)], axis=1)

    expected = {"hard": 50, "hard_extend": 75, "transitive": 0.5, "mcnc": 100}
    assert EvaluationSuite(tmp_path).score_embedder(embed) == pytest.approx(expected)


def test_shipped_encoder_outperforms_backbone_on_hard_pairs():
    suite = EvaluationSuite(DEVELOPMENT_DIRECTORY)
    suite.hard_items = {"hard_extend": suite.hard_items["hard_extend"][-30:]}
    suite.rated_pairs, suite.cloze_items = suite.rated_pairs[:2], suite.cloze_items[:1]
    mctm_scores, backbone_scores = (
        suite.score_embedder(load_embedder(name).embed)
        for name in ("mctm:english", f"mean:{read_recipe('default').backbone}")
    )
    assert mctm_scores["hard_extend"] > backbone_scores["hard_extend"] + 15


def test_experiments_write_outputs_and_reuse_results(triples_directory, backbone):
    shutil.copytree(DEVELOPMENT_DIRECTORY, triples_directory, dirs_exist_ok=True)
    settings = {"backbone": backbone, "steps": 2, "batch": 4}
    options = {"recipe": "paper", "settings": settings, "seed_count": 1, "worker_count": 1}
    options["evaluation_directory"] = triples_directory
    tables = run_experiments(
        triples_directory, triples_directory / "out", ["ablations", "experts"], **options
    )
    assert len(tables.splitlines()) == (2 + 10) + 1 + (2 + 5)
    assert {"experts.png", "grains.png"} < {
        file.name for file in (triples_directory / "out").iterdir()
    }
    runs = [json.loads(file.read_text()) for file in (triples_directory / "out" / "runs").iterdir()]
    assert len(runs) == 14  # the sweep's nine experts equal the full model

    result_paths = list((triples_directory / "out" / "runs").iterdir())
    mtimes = [path.stat().st_mtime_ns for path in result_paths]
    studies = ["ablations", "experts"]
    assert (
        run_experiments(triples_directory, triples_directory / "out", studies, **options) == tables
    )
    assert [path.stat().st_mtime_ns for path in result_paths] == mtimes


@pytest.mark.parametrize(
    "override",
    [
        "task-loss-scale=1",
        "balance-loss-scale=0",
        "auxiliary-temperature=1",
        "expert-width=4",
        "min-gate-noise=5",
        "prototype-count=3",
        "prototype-entropy-ratio=1",
        "sinkhorn-epsilon=0.001",
        "augmentation-sample-size=10",
        "phrases-per-role=5",
        "synonyms-per-phrase=1",
        "min-synonym-cosine=1",
        "negative-subject-probability=0.9",
        "target-weight=2",
    ],
)
def test_secondary_setting_changes_loss_and_digest(triples_directory, recipe_factory, override):
    base_recipe = f"{ALL_LOSSES_RECIPE}+min-synonym-cosine=0"
    base, changed = (
        MCTMTrainer(triples_directory, recipe_factory(text))
        for text in (base_recipe, f"{base_recipe}+{override}")
    )
    assert next(base.iterate_losses(0)) != next(changed.iterate_losses(0))
    assert base.digest != changed.digest


def test_negative_role_probabilities_above_one_are_rejected():
    with pytest.raises(FedEventError, match=r"sum to at most 1, got 1\.05"):
        read_recipe("default+negative-subject-probability=1")


def test_format_1_digest_and_result_are_accepted(tmp_path):
    (tmp_path / "triples.tsv").write_bytes(b"a\tb\tc\nd\te\tf\n")
    recipe = read_recipe("paper")
    assert (
        TrainingCorpus(tmp_path).compute_run_digest(recipe).startswith("844172abbd116258")
    )  # from 0.1.0
    stored_recipe = json.loads(recipe.dump_digest_json())
    stored = {"format": 1, "recipe": stored_recipe, "scores": {"hard": 50}, "grain_weights": {}}
    (result_path := tmp_path / "result.json").write_text(json.dumps(stored))
    assert TrialResult.read_json(result_path).recipe == recipe


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "grains.csv", "mctm.json", "mctm-posts.json"]
)
def test_pretrain_replaces_only_its_own_files(triples_directory, recipe_factory, name):
    output_directory, recipe = triples_directory / "out", recipe_factory("default")
    path = write_jsonl(output_directory / name, ["foreign"])
    with pytest.raises(FedEventError, match=f"Refusing to replace .*{name}"):
        pretrain(triples_directory, output_directory, recipe)
    assert path.read_text() == '"foreign"\n'
    if name == "mctm.json":
        path.unlink()
        for _ in range(2):
            pretrain(triples_directory, output_directory, recipe)
        assert path.exists()
