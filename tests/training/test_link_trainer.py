import numpy as np
import pytest

from fedevent.training.link_trainer import LinkBatch


def test_chatter_is_a_negative_and_never_a_row():
    batch = LinkBatch.from_labels(None, np.array([7, -1, 7, -1]))
    assert batch.targets.tolist() == [[1, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert batch.rows.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("events", "expected"),
    [([7, 7, 9], True), ([7, 7, -1], True), ([7, 7, 9, -1], False), ([7, -1, -1], False)],
)
def test_dominant_event_has_over_half_of_all_posts(events, expected):
    assert LinkBatch.from_labels(None, np.array(events)).has_dominant_event() is expected
