import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from fedevent.clustering.clusterers import (
    assign_singleton_labels,
    cluster_links,
    compute_group_modes,
    renumber_clusters,
)
from fedevent.common.defaults import ClustererKind


@pytest.mark.parametrize(
    ("threshold", "expected"), [(0.39, [0, 0, 0]), (0.41, [0, 0, -1]), (0.91, [-1, -1, -1])]
)
def test_average_linkage_merges_while_the_mean_reaches_the_threshold(threshold, expected):
    probabilities = np.array([[0, 0.9, 0.7], [0.9, 0, 0.1], [0.7, 0.1, 0]])  # (0.7 + 0.1) / 2
    assert cluster_links(probabilities, threshold).tolist() == expected


@pytest.mark.parametrize("clusterer", ClustererKind)
def test_outliers_are_unassigned(clusterer):
    events = np.array([0] * 6 + [1] * 6 + [-1, -1])
    probabilities = np.where(events[:, None] == events, 0.95, 0.1)
    probabilities[-2:], probabilities[:, -2:] = 0, 0
    labels = cluster_links(probabilities, 0.5, clusterer)
    assert (adjusted_rand_score(events, labels), labels[-2:].tolist()) == (1, [-1, -1])
    assert cluster_links(np.zeros((1, 1)), 0.5, clusterer).tolist() == [-1]


def test_renumbering_removes_small_clusters_and_gaps():
    labels = np.array([7, -1, 3, 7, 5, 3, -1])
    assert renumber_clusters(labels).tolist() == [1, -1, 0, 1, -1, 0, -1]
    assert renumber_clusters(labels, min_size=1).tolist() == [2, -1, 0, 2, 1, 0, -1]


def test_each_unassigned_post_gets_its_own_label():
    assert assign_singleton_labels(np.array([-1, 0, 0, -1])).tolist() == [1, 0, 0, 2]


def test_group_modes_ignore_missing_values():
    values = [5, 6, 6, np.nan, np.nan, 7, np.nan]
    assert compute_group_modes(values, by=[0, 0, 0, 1, 1, 1, 2]) == {0: 6, 1: 7}
