import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from fedevent.paper.windowing import cluster_in_windows


@given(st.lists(st.integers(0, 2), min_size=1, max_size=120))
def test_events_are_joined_across_windows(events):
    events = np.array(events, int)

    def cluster_by_event(rows):
        assert len(rows) <= 30
        return np.unique(events[rows], return_inverse=True)[1]

    labels = cluster_in_windows(np.arange(len(events)), cluster_by_event, window=30)
    assert adjusted_rand_score(events, labels) == 1


def test_window_count_is_linear_in_the_row_count():
    window_sizes = []

    def cluster_by_event(rows):
        window_sizes.append(len(rows))
        return rows % 3

    labels = cluster_in_windows(np.arange(1600), cluster_by_event, window=100)
    assert window_sizes == [100] * (16 + 4 + 1)
    assert adjusted_rand_score(np.arange(1600) % 3, labels) == 1
