"""TF-IDF fitted on one block, which needs no vocabulary and so suits any language."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.extmath import safe_sparse_dot

# Stored link GATs were trained on projections of this size.
PROJECTION_DIMENSION = 256
_PROJECTION_BUCKETS = 8192


def drop_empty_columns(rows: sparse.csr_array) -> sparse.csr_array:
    """Return a copy of `rows` with only the columns that have a value."""
    columns, used = pd.factorize(rows.indices, sort=True)
    shape = (rows.shape[0], max(1, len(used)))
    return sparse.csr_array((rows.data.copy(), columns, rows.indptr), shape=shape)


def compute_tfidf(counts: sparse.csr_array) -> sparse.csr_array:
    """Return unit rows, with the weight 1 + ln((1 + rows) / (1 + rows with the token)).

    A token of only one row counts towards that row's norm and is then dropped: it links nothing.
    On a small block, scikit-learn's `TfidfTransformer` spends most of its time on validation.
    """
    columns, tokens = pd.factorize(counts.indices, sort=True)
    row_count, frequencies = counts.shape[0], np.bincount(columns, minlength=len(tokens))
    rows = np.arange(row_count).repeat(np.diff(counts.indptr))
    values = counts.data * (1 + np.log((1 + row_count) / (1 + frequencies)))[columns]
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    is_shared = frequencies > 1
    (kept,) = np.nonzero(is_shared[columns])
    indices = (is_shared.cumsum(dtype=np.int32) - 1)[columns[kept]]
    starts = np.searchsorted(kept, counts.indptr).astype(np.int32)
    shape = (row_count, max(1, is_shared.sum()))
    return sparse.csr_array((values[kept].astype(np.float32), indices, starts), shape)


def reweight_by_coherence(
    weights: sparse.csr_array, vectors: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Weight each token by the mean cosine between the unit `vectors` of the posts that have it.

    Stop words and boilerplate then have no weight, in any language. Returns unit rows, and their
    norms before normalization.
    """
    rows = weights.sign()
    counts = np.bincount(rows.indices, minlength=rows.shape[1]).clip(min=2)
    sums = rows.T @ vectors  # (tokens, D)
    coherence = (np.einsum("td,td->t", sums, sums) - counts) / (counts * (counts - 1))
    token_weights = coherence.clip(0, 1) * (1 - 1 / counts) * np.log1p(len(vectors) / counts)
    rows.data = (token_weights**0.75).astype(np.float32)[rows.indices]
    norms = np.sqrt(rows.power(2).sum(axis=1))
    rows.data /= np.repeat(norms.clip(min=1e-6), np.diff(rows.indptr))
    return rows, norms


def compute_cosine_matrix(weights: sparse.csr_array) -> np.ndarray:
    """Return the (N, N) cosines of TF-IDF rows. Each row's cosine with itself is 1."""
    products = safe_sparse_dot(weights, weights.T.tocsr(), dense_output=True)
    np.fill_diagonal(products, 1)
    return products


def apply_random_projection(weights: sparse.csr_array) -> np.ndarray:
    """Project TF-IDF rows to (N, PROJECTION_DIMENSION), which roughly preserves their cosines.

    One matrix serves every block. scikit-learn's would be drawn again for each vocabulary.
    """
    hashed = (weights.data, weights.indices % _PROJECTION_BUCKETS, weights.indptr)
    shape = (weights.shape[0], _PROJECTION_BUCKETS)
    return sparse.csr_array(hashed, shape=shape) @ _get_projection_matrix()


@cache
def _get_projection_matrix() -> np.ndarray:
    shape = (_PROJECTION_BUCKETS, PROJECTION_DIMENSION)
    return np.random.default_rng(0).standard_normal(shape, np.float32)
