"""Generate paraphrases and hard negatives of events from the corpus's own phrases."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from sklearn.preprocessing import normalize

from fedevent.embedders.base import Embedder
from mctm.datasets import Triple
from mctm.recipe import Recipe


class TripleAugmenter:
    """Each role's most frequent phrases, and their nearest neighbors under `embedder`."""

    def __init__(self, events: Iterable[Triple], embedder: Embedder, recipe: Recipe) -> None:
        self.role_probabilities = recipe.negative_role_probabilities
        role_counts = [Counter(phrases) for phrases in zip(*events, strict=True)]
        self.phrases = [
            [phrase for phrase, _ in role.most_common(recipe.phrases_per_role)]
            for role in role_counts
        ]
        unique_phrases = sorted({phrase for role in self.phrases for phrase in role})
        vectors = embedder.embed(unique_phrases)
        phrase_vectors = dict(
            zip(unique_phrases, normalize(vectors - vectors.mean(axis=0)), strict=True)
        )
        self.synonyms = [
            find_synonyms(role, np.stack([phrase_vectors[phrase] for phrase in role]), recipe)
            for role in self.phrases
        ]

    def sample_paraphrase(self, event: Triple, rng: np.random.Generator) -> Triple:
        """Replace each part of `event` that has synonyms with a random one."""
        candidate_lists = (
            role.get(part, [part]) for role, part in zip(self.synonyms, event, strict=True)
        )
        return Triple(
            *(candidates[rng.integers(len(candidates))] for candidates in candidate_lists)
        )

    def sample_hard_negative(self, event: Triple, rng: np.random.Generator) -> Triple:
        """Replace one part of `event` with a random phrase of the same role."""
        parts, role = list(event), rng.choice(3, p=self.role_probabilities)
        parts[role] = self.phrases[role][rng.integers(len(self.phrases[role]))]
        return Triple(*parts)


def find_synonyms(phrases: list[str], vectors: np.ndarray, recipe: Recipe) -> dict[str, list[str]]:
    """Map phrases to their nearest neighbors, excluding inflections (same first four letters)."""
    prefix_ids = np.unique([phrase[:4] for phrase in phrases], return_inverse=True)[1]
    cosines = np.where(prefix_ids[:, None] == prefix_ids, -1, vectors @ vectors.T)
    neighbor_indices = np.argsort(-cosines, axis=1)[:, : recipe.synonyms_per_phrase]
    synonyms = (
        (phrase, [phrases[index] for index in neighbors if row[index] >= recipe.min_synonym_cosine])
        for phrase, row, neighbors in zip(phrases, cosines, neighbor_indices, strict=True)
    )
    return {phrase: neighbors for phrase, neighbors in synonyms if neighbors}
