"""Compare groups of texts by their words alone, where no model is at hand."""

import numpy as np
import pandas as pd
from scipy import sparse

from fedevent.data.posts import hash_tokens
from fedevent.data.text import extract_word_ngrams
from fedevent.features.cluster_features import build_indicator_matrix
from fedevent.features.tfidf import compute_tfidf, drop_empty_columns


def compute_group_tfidf(texts: pd.Series, groups: np.ndarray) -> sparse.csr_array:
    """Return a TF-IDF row for each group of normalized `texts`. `groups` are numbered from 0."""
    tokens = drop_empty_columns(hash_tokens(map(extract_word_ngrams, texts)))
    return compute_tfidf(build_indicator_matrix(groups) @ tokens)
