"""Process several blocks in parallel threads, since much of a block's work is single-threaded."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any

import torch
from threadpoolctl import threadpool_limits

MAX_THREAD_COUNT = 3  # each thread may use 1 GB of memory
SWITCH_INTERVAL_SECONDS = 2e-4  # torch waits this long for the GIL after each small operation

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Lazily map `function` over `items` in order, dividing torch's cores between threads."""
    core_count, remaining_items = torch.get_num_threads(), iter(items)
    first_items = list(islice(remaining_items, min(core_count, MAX_THREAD_COUNT)))
    if len(first_items) < 2:
        yield from map(function, chain(first_items, remaining_items))
        return
    cores_per_thread, previous_interval = core_count // len(first_items), sys.getswitchinterval()
    executor = ThreadPoolExecutor(
        len(first_items), initializer=torch.set_num_threads, initargs=(cores_per_thread,)
    )
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        with threadpool_limits(cores_per_thread, "blas"):
            yield from executor.map(
                function, chain(first_items, remaining_items), buffersize=3 * len(first_items)
            )
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
        sys.setswitchinterval(previous_interval)
