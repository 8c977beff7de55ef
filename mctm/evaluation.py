"""The four benchmarks of an event encoder: hard, extended, transitive and narrative cloze."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from math import isfinite
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from mctm.datasets import IndexedLineFile, Triple, parse_json_field, parse_triple, parse_triples

DEVELOPMENT_DIRECTORY = Path(__file__).parent / "development"

EmbedFunction = Callable[[Sequence[str]], np.ndarray]


class ClozeItem(NamedTuple):
    context: list[Triple]
    choices: list[Triple]
    answer: int


class EvaluationSuite:
    """The `hard.txt`, `hard_extend.txt`, `transitive.txt` and `mcnc.jsonl` of a directory."""

    def __init__(self, directory: Path) -> None:
        hard_files = {
            name: IndexedLineFile(
                directory / f"{name}.txt", lambda line: _parse_events(_split_fields(line, 12))
            )
            for name in ("hard", "hard_extend")
        }
        rated_file, cloze_file = (
            IndexedLineFile(directory / "transitive.txt", _parse_rated_pair),
            IndexedLineFile(directory / "mcnc.jsonl", _parse_cloze_item),
        )
        self.hard_items = {name: list(lines) for name, lines in hard_files.items()}
        self.rated_pairs, self.cloze_items = list(rated_file), list(cloze_file)
        digests = "".join(file.digest for file in (*hard_files.values(), rated_file, cloze_file))
        self.digest = hashlib.sha256(digests.encode()).hexdigest()

    def score_embedder(self, embed: EmbedFunction) -> dict[str, float | None]:
        """Return `hard`, `hard_extend` and `mcnc` in percent, and Spearman's `transitive`."""
        event_groups = [
            *(line for lines in self.hard_items.values() for line in lines),
            *(pair for pair, _ in self.rated_pairs),
            *(item.context + item.choices for item in self.cloze_items),
        ]
        texts = sorted({str(event) for group in event_groups for event in group})
        text_vectors = dict(zip(texts, embed(texts), strict=True))

        def get_vectors(events: Iterable[Triple]) -> np.ndarray:
            return np.stack([text_vectors[str(event)] for event in events])

        def compute_cosine(pair: list[Triple]) -> float:
            return float(np.dot(*get_vectors(pair)))

        def is_solved(item: ClozeItem) -> bool:
            choice_scores = get_vectors(item.choices) @ get_vectors(item.context).sum(axis=0)
            return bool((choice_scores[item.answer] > np.delete(choice_scores, item.answer)).all())

        scores: dict[str, float | None] = {
            name: _compute_accuracy_percent(
                [compute_cosine(line[:2]) > compute_cosine(line[2:]) for line in lines]
            )
            for name, lines in self.hard_items.items()
        }
        pairs, ratings = zip(*self.rated_pairs, strict=True)
        rho = spearmanr([compute_cosine(pair) for pair in pairs], ratings)[0]
        scores["transitive"] = float(rho) if isfinite(rho) else None
        scores["mcnc"] = _compute_accuracy_percent([is_solved(item) for item in self.cloze_items])
        return scores


def _compute_accuracy_percent(is_correct: list[bool]) -> float:
    return 100 * sum(is_correct) / len(is_correct)


def _split_fields(line: str, expected_count: int) -> list[str]:
    if len(fields := line.split("|")) != expected_count:
        raise ValueError(f"expected {expected_count} fields separated by '|', got {len(fields)}")
    return fields


def _parse_events(fields: list[str]) -> list[Triple]:
    return [parse_triple(fields[start : start + 3]) for start in range(0, len(fields), 3)]


def _parse_rated_pair(line: str) -> tuple[list[Triple], float]:
    *fields, rating = _split_fields(line, 7)
    if not isfinite(float(rating)):
        raise ValueError(f"the rating must be finite, got {rating!r}")
    return _parse_events(fields), float(rating)


def _parse_cloze_item(line: str) -> ClozeItem:
    context, choices = (
        parse_triples(parse_json_field(line, name)) for name in ("context", "choices")
    )
    answer = parse_json_field(line, "answer")
    if not (isinstance(answer, int) and 0 <= answer < len(choices)):
        raise ValueError(f"'answer' must be from 0 to {len(choices) - 1}, got {answer!r}")
    return ClozeItem(context, choices, answer)
