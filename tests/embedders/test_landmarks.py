import numpy as np
import pytest
from scipy.linalg import block_diag

from fedevent.common.detection_config import DetectionConfig
from fedevent.embedders.landmarks import (
    embed_with_landmarks,
    interpolate_embeddings,
    select_landmarks,
)


def test_landmark_selection_maximizes_coverage_gain():
    kernel = np.array([[1, 0.9, 0.5, 0], [0.9, 1, 0.8, 0], [0.5, 0.8, 1, 0], [0, 0, 0, 1]])
    # The gains are 2.7 and then 1, although row 0's initial gain is 2.4.
    assert select_landmarks(kernel, 2).tolist() == [1, 3]
    assert select_landmarks(kernel, 1).tolist() == [1]


def test_interpolation_uses_similar_landmarks():
    kernel = np.array([[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]])
    vectors = interpolate_embeddings(kernel, np.array([0, 1]), np.eye(2), ridge=0.1)
    np.testing.assert_allclose(vectors, [[1, 0], [0, 1], [1, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("min_encoded_posts", "min_support", "expected_counts"),
    [(2, 0, [1, 1, 0]), (2, 0.2, [1, 1, 1]), (2, 0.3, [1, 2, 1]), (8, 0, [5, 2, 1])],
)
def test_landmarks_and_posts_without_lexical_support_are_encoded(
    min_encoded_posts, min_support, expected_counts
):
    sizes = [5, 2, 1]  # over two neighbors, these groups have the supports 0.5, 0.25 and 0
    kernel = (np.eye(8) + block_diag(*(np.ones((size, size)) for size in sizes))) / 2
    config = DetectionConfig(
        min_encoded_posts=min_encoded_posts,
        min_lexical_support=min_support,
        neighbor_count=2,
    )
    encoded_rows = []

    def embed_rows(rows):
        encoded_rows.extend(rows)
        return kernel[rows]

    vectors, is_encoded = embed_with_landmarks(embed_rows, kernel, config)
    assert np.bincount(np.arange(3).repeat(sizes), is_encoded).tolist() == expected_counts
    assert encoded_rows == np.flatnonzero(is_encoded).tolist()
    np.testing.assert_array_equal(vectors[is_encoded], kernel[is_encoded])
