import numpy as np

from fedevent.clustering.profiles import sample_representatives

TEXTS = np.array(list("abcdefgh"), object)


def test_sample_is_bounded_and_independent_of_row_order():
    clusters, is_encoded = np.array([5] * 6 + [-2] * 2), np.ones(8, bool)
    rows, vector_rows = sample_representatives(clusters, TEXTS, is_encoded, 3)
    assert clusters[rows].tolist() == [-2, -2, 5, 5, 5]
    assert vector_rows.tolist() == rows.tolist()
    reversed_rows, _ = sample_representatives(clusters[::-1], TEXTS[::-1], is_encoded, 3)
    assert TEXTS[::-1][reversed_rows].tolist() == TEXTS[rows].tolist()


def test_duplicates_are_sampled_once_per_cluster():
    texts = np.array(list("aaba"), object)
    rows, _ = sample_representatives(np.array([0, 0, 0, 1]), texts, np.ones(4, bool), 9)
    assert sorted(rows) == [0, 2, 3]


def test_interpolated_rows_reuse_the_vectors_of_encoded_rows():
    clusters, is_encoded = np.array([0] * 5 + [1] * 3), np.isin(np.arange(8), [1, 3])
    rows, vector_rows = sample_representatives(clusters, TEXTS, is_encoded, 9)
    assert sorted(rows[:2]) == [1, 3]
    assert vector_rows.tolist() == rows[[0, 1, 0, 1, 0, 5, 5, 5]].tolist()
