"""Train a LoRA adapter on parallel text, so that translations get the same vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fedevent.common.settings import Settings
from fedevent.common.storage import stage_writes
from fedevent.data.readers import read_text
from fedevent.data.text import normalize_text
from fedevent.embedders.base import Embedder
from fedevent.embedders.transformer import TransformerEmbedder
from fedevent.errors import FedEventError
from fedevent.training.loop import run_training_loop, seed_generators
from fedevent.training.losses import compute_alignment_loss, compute_cosine_distillation_loss

SentencePair = tuple[str, str]  # English, then its translation


class AlignmentConfig(Settings):
    """The hyperparameters of adapter alignment."""

    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 2e-3
    distillation_weight: NonNegativeFloat = 8.0
    procrustes_sample_size: PositiveInt = 2000
    max_held_out_pairs: PositiveInt = 500  # per corpus
    max_english_length: PositiveInt = 200  # characters: longer sentences are unlike posts


DEFAULT_CONFIG = AlignmentConfig()
MIN_PAIR_COUNT = 20  # a tenth is held out, and retrieval needs two candidates


@dataclass(frozen=True)
class RetrievalResult:
    """Top-1 retrieval accuracy on a corpus's held-out pairs, before and after training."""

    corpus: str
    pair_count: int
    accuracy_before: float
    accuracy_after: float


def train_alignment_adapter(
    student: TransformerEmbedder,
    files: Sequence[Path],
    output_directory: Path,
    *,
    teacher: Embedder | None,
    steps: int,
    rank: int = 8,
    modules: Sequence[str] = (),
    seed: int = 0,
    config: AlignmentConfig = DEFAULT_CONFIG,
) -> list[RetrievalResult]:
    """Train and save an adapter for `student`, and return its accuracy on held-out pairs.

    The contrastive losses use frozen English reference vectors: `teacher`'s if given, which adds a
    cosine distillation loss, and otherwise those of `student` before training.
    """
    rng = seed_generators(seed)
    held_out, pairs = _split_pairs({file: read_sentence_pairs(file) for file in files}, rng, config)
    pairs = pairs[: steps * config.batch_size]
    english = [pair[0] for pair in pairs]
    reference = torch.from_numpy((teacher or student).embed(english))
    if teacher:
        reference = apply_procrustes_rotation(
            reference, torch.from_numpy(student.embed(english[: config.procrustes_sample_size]))
        )
    network = student.build_peft_model(rank, modules)

    def compute_batch_loss(rows: np.ndarray) -> Tensor:
        source, target = (
            student.encode_texts(network, [pairs[row][side] for row in rows]) for side in (0, 1)
        )
        batch_reference = reference[rows].to(source.device)
        loss = compute_alignment_loss(target, source, batch_reference)
        if teacher:
            loss += config.distillation_weight * (
                compute_cosine_distillation_loss(source, batch_reference)
                + compute_cosine_distillation_loss(target, batch_reference)
            )
        return loss

    losses = map(compute_batch_loss, _cycle_batches(pairs, rng, config))
    run_training_loop(
        network, losses, steps=steps, learning_rate=config.learning_rate, progress="Aligning"
    )
    with stage_writes(output_directory) as staging_directory:
        student.save_adapter(network, staging_directory)
    aligned_embedder = TransformerEmbedder.from_adapter(output_directory)
    return [
        RetrievalResult(
            file.stem,
            len(test_pairs),
            compute_retrieval_accuracy(student, test_pairs),
            compute_retrieval_accuracy(aligned_embedder, test_pairs),
        )
        for file, test_pairs in held_out.items()
    ]


def read_sentence_pairs(path: Path) -> list[SentencePair]:
    """Read lines of an English sentence, a tab and its translation."""
    pairs = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        match [normalize_text(side) for side in line.strip().split("\t")]:
            case [""]:
                continue
            case [english, translation]:
                pairs.append((english, translation))
            case _:
                raise FedEventError(
                    f"{path}, line {line_number}: expected English, a tab, a translation."
                )
    return pairs


def compute_retrieval_accuracy(embedder: Embedder, pairs: Sequence[SentencePair]) -> float:
    """Return the fraction of translations whose nearest English sentence is their source."""
    english, translations = (embedder.embed(side) for side in zip(*pairs, strict=True))
    return float(np.mean((translations @ english.T).argmax(axis=1) == np.arange(len(pairs))))


def apply_procrustes_rotation(teacher: Tensor, student: Tensor) -> Tensor:
    """Rotate a teacher's vectors (N, T) towards a student's (M, S) of the first M texts.

    This orthogonal Procrustes fit keeps the teacher's cosines whenever T <= S, so the student
    needs no projection head.
    """
    centered = teacher - teacher.mean(dim=0)
    cross_covariance = centered[: len(student)].T @ (student - student.mean(dim=0))  # (T, S)
    left, _, right = torch.linalg.svd(cross_covariance, full_matrices=False)
    return F.normalize(centered @ left @ right)


def _split_pairs(
    corpora: dict[Path, list[SentencePair]], rng: np.random.Generator, config: AlignmentConfig
) -> tuple[dict[Path, list[SentencePair]], list[SentencePair]]:
    """Hold out pairs from each corpus, and shuffle the pairs whose English is not held out."""
    held_out, all_pairs = {}, []
    for file, corpus in corpora.items():
        unique_pairs = list(
            {pair[0]: pair for pair in corpus if len(pair[0]) <= config.max_english_length}.values()
        )
        if len(unique_pairs) < MIN_PAIR_COUNT:
            raise FedEventError(
                f"{file} has {len(unique_pairs)} distinct pairs of up to "
                f"{config.max_english_length} characters, expected at least {MIN_PAIR_COUNT}."
            )
        rng.shuffle(unique_pairs)
        held_out[file] = unique_pairs[: min(config.max_held_out_pairs, len(unique_pairs) // 10)]
        all_pairs += unique_pairs
    held_out_english = {english for test_pairs in held_out.values() for english, _ in test_pairs}
    rng.shuffle(all_pairs)
    return held_out, [pair for pair in all_pairs if pair[0] not in held_out_english]


def _cycle_batches(
    pairs: Sequence[SentencePair], rng: np.random.Generator, config: AlignmentConfig
) -> Iterator[np.ndarray]:
    """Cycle through batches of indices, grouped by sentence length to minimize padding."""
    order = np.argsort([len(english) for english, _ in pairs], kind="stable")
    batches = np.array_split(order, max(1, len(order) // config.batch_size))
    rng.shuffle(batches)
    return cycle(batches)
