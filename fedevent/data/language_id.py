"""Identify each post's language, restricted to those that are frequent in its block."""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import ceil

import numpy as np
import py3langid

SAMPLE = 400  # posts
MIN_POSTS_PER_LANGUAGE = 8  # in the sample
LOG_LIKELIHOOD_MARGIN = 25  # by which a post must favor an additional language
MAX_CHARACTERS = 300  # of each post


def identify_languages(texts: Sequence[str]) -> np.ndarray:
    """Return a language code for each of `texts`, which must not be empty."""
    step = ceil(len(texts) / SAMPLE)
    sample_scores = np.array(list(map(_compute_log_likelihoods, texts[::step])))
    relative_scores = sample_scores - sample_scores.max(axis=1, keepdims=True)
    relative_scores = relative_scores.clip(min=-LOG_LIKELIHOOD_MARGIN)
    selected = [relative_scores.sum(axis=0).argmax()]
    while True:
        is_unexplained = relative_scores[:, selected].max(axis=1) == -LOG_LIKELIHOOD_MARGIN
        unexplained = relative_scores[is_unexplained]
        candidate = unexplained.sum(axis=0).argmax()
        if (unexplained[:, candidate] > -LOG_LIKELIHOOD_MARGIN / 5).sum() < MIN_POSTS_PER_LANGUAGE:
            break
        selected.append(candidate)
    codes = _list_language_codes()[selected]
    if len(selected) == 1:
        return codes.repeat(len(texts))
    return codes[[_compute_log_likelihoods(text)[selected].argmax() for text in texts]]


@cache
def _list_language_codes() -> np.ndarray:
    return np.array(sorted(dict(py3langid.rank(""))), object)


@lru_cache(10 * SAMPLE)  # consecutive batches of a live stream share most of their posts
def _compute_log_likelihoods(text: str) -> np.ndarray:
    """Return the log-likelihood in each language, in the order of the language codes."""
    return np.array([score for _, score in sorted(py3langid.rank(text[:MAX_CHARACTERS]))])
