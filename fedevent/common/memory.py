"""Limit the resident memory of long-lived processes."""

import ctypes
import sys


def release_memory() -> None:
    """Return free heap memory to the system. Otherwise glibc retains hundreds of MB per task."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
