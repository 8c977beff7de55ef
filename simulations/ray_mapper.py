"""Distribute a detector's blocks over a running Ray cluster."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from fedevent.common.environment import NO_TELEMETRY_ENVIRONMENT
from fedevent.common.parallel import Mapper
from fedevent.errors import FedEventError


def create_ray_mapper(address: str) -> Mapper:
    """Return a `map` function with one worker per GPU of the cluster, or else one per CPU.

    Every node needs FedEvent, and any model directory at the same path. Posts are sent to the
    cluster.
    """
    if address == "local":  # Ray would start a cluster, and probe cloud metadata addresses
        raise FedEventError(
            "--ray takes the address of a running Ray cluster or 'auto', got 'local'."
        )

    # A local class is pickled by value. Ray puts the driver's working directory in its workers'
    # sys.path, where a user's `simulations.py` would prevent importing this module.
    class Worker:
        """Keeps `function` between calls, so that its encoder loads once."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self.function = function

        def call_function(self, item: Any) -> Any:
            return self.function(item)

    def map_on_cluster(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        os.environ.update({k: v for k, v in NO_TELEMETRY_ENVIRONMENT.items() if "CLUSTER" not in k})
        import ray

        try:
            ray.init(address, ignore_reinit_error=True, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise FedEventError(f"Cannot reach a Ray cluster at {address}: {error}") from error
        resources, remaining_items = ray.cluster_resources(), iter(items)
        gpu_count = int(resources.get("GPU", 0))
        first_items = list(islice(remaining_items, gpu_count or int(resources.get("CPU", 1))))
        actor_class: Any = ray.remote(num_cpus=1, num_gpus=min(1, gpu_count))(Worker)
        pool = ray.util.ActorPool([actor_class.remote(function) for _ in first_items])

        def submit_items(batch: Iterable[Any]) -> None:
            for item in batch:
                pool.submit(lambda actor, value: actor.call_function.remote(value), item)

        submit_items([*first_items, *islice(remaining_items, len(first_items))])
        while pool.has_next():
            yield pool.get_next()
            submit_items(islice(remaining_items, 1))

    return map_on_cluster
