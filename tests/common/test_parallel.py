from contextlib import closing
from itertools import count, islice

import torch

from fedevent.common.parallel import map_in_threads


def test_map_in_threads_keeps_order_and_bounds_read_ahead(monkeypatch):
    thread_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    items = count()
    with closing(map_in_threads(lambda item: -item, islice(items, 1000))) as results:
        assert list(islice(results, 4)) == [0, -1, -2, -3]
    assert next(items) <= 4 + 3 * 2
    assert (thread_counts[0], thread_counts[-1]) == (1, 2)
