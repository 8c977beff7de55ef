"""Measure the time and memory of a process and its descendants."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

MAX_MEMORY_FRACTION = 0.8  # of physical memory, above which the process is terminated
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "out of time"


def measure_process(arguments: list[str], timeout: float) -> tuple[float, float, str | None]:
    """Run Python with an empty vector cache. Return seconds, peak gigabytes and any failure."""
    memory_limit, start_time, peak_bytes = (
        MAX_MEMORY_FRACTION * psutil.virtual_memory().total,
        time.perf_counter(),
        0,
    )
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        subprocess.Popen(
            [sys.executable, "-P", *arguments],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"FEDEVENT_CACHE": cache_directory},
        ) as process,
    ):
        failure = None
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _measure_tree_memory(process.pid))
            if not failure and (
                peak_bytes > memory_limit or time.perf_counter() - start_time > timeout
            ):
                failure = OUT_OF_MEMORY if peak_bytes > memory_limit else OUT_OF_TIME
                process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        seconds = time.perf_counter() - start_time
    exit_failure = f"status {process.returncode}" if process.returncode else None
    return round(seconds, 1), round(peak_bytes / 1e9, 2), failure or exit_failure


def _measure_tree_memory(pid: int) -> int:
    """Return the bytes used by process `pid` and its descendants.

    On Linux this sums proportional set sizes, which count shared pages once. They are slow to read,
    so a process without children is measured by its resident set size.
    """
    total_bytes, root = 0, psutil.Process(pid)
    children = root.children(recursive=True)
    for process in root, *children:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info() if children else process.memory_info()
            total_bytes += getattr(memory, "pss", memory.rss)
    return total_bytes
