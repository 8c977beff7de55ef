import math

import numpy as np
import pytest
from scipy import sparse

from fedevent.features.tfidf import compute_cosine_matrix, compute_tfidf, reweight_by_coherence


def test_tfidf_cosine():
    counts = sparse.csr_array([[1, 1, 0], [1, 0, 0], [0, 0, 1]])
    shared_weight, unique_weight = 1 + math.log(4 / 3), 1 + math.log(4 / 2)
    cosine = shared_weight / math.hypot(shared_weight, unique_weight)
    expected = [[1, cosine, 0], [cosine, 1, 0], [0, 0, 1]]
    np.testing.assert_allclose(compute_cosine_matrix(compute_tfidf(counts)), expected, rtol=1e-6)


def test_token_of_orthogonal_posts_has_no_weight():
    counts = sparse.csr_array([[1.0, 1], [1, 0], [0, 1]])
    weights, norms = reweight_by_coherence(counts, np.array([[1, 0], [1, 0], [0, 1]], np.float32))
    np.testing.assert_allclose(weights.toarray(), [[1, 0], [1, 0], [0, 0]])
    assert norms[0] == pytest.approx((1 * 0.5 * math.log(1 + 3 / 2)) ** 0.75)
