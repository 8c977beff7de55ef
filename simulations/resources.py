"""Allocate a machine's CPUs and GPUs to simulated clients."""

from collections.abc import Sequence
from math import ceil

PROCESS_MEMORY_BYTES = 2_500_000_000  # an upper estimate for an engine or a worker


def select_job_count(client_count: int, core_count: int, available_bytes: int) -> int:
    """Return the number of concurrent runs in which every client has a core and enough memory."""
    process_count = available_bytes // PROCESS_MEMORY_BYTES
    return max(1, min(core_count // client_count, process_count // (client_count + 1)))


def allocate_resources(
    client_count: int, core_count: int, gpu_count: int
) -> tuple[dict[str, int], dict[str, float]]:
    """Return Ray's total resources, and the resources of each concurrent client.

    Ray gets only the cores that clients can use, because Flower starts one process per allocation.
    """
    concurrency = min(client_count, core_count)
    thread_count = core_count // concurrency
    clients_per_gpu = ceil(concurrency / gpu_count) if gpu_count else 0
    gpu_fraction = (
        (100 // clients_per_gpu) / 100 if gpu_count else 0.0
    )  # rounded down, so that all fit
    return (
        {"num_cpus": concurrency * thread_count, "num_gpus": gpu_count},
        {"num_cpus": thread_count, "num_gpus": gpu_fraction},
    )


def allocate_threads(file_sizes: Sequence[int], core_count: int) -> list[int]:
    """Return each client's thread count in detection, in proportion to its file's size.

    Unlike training, detection takes time in proportion to the data, and runs blocks in parallel.
    """
    return [ceil(core_count * size / sum(file_sizes)) for size in file_sizes]
