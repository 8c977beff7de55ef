"""Connect the ServerApp to simulated clients, on any number of Flower nodes."""

import gc
import pkgutil
import time
from collections.abc import Iterable
from functools import partial

import torch
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid

from clients.app import create_client_app
from clients.base import BaseClient
from clients.config import ClientConfig
from fedevent.errors import FedEventError
from fedevent.presets import PRESETS
from simulations.plan import RunCost, RunPlan
from simulations.resources import allocate_threads
from simulations.round_recorder import RoundRecorder
from strategies.config import ServerConfig
from strategies.registry import build_client_algorithm
from strategies.server import run_federation

WARM_UP_ACTION = "warm_up"


def _resolve_client(message: Message, _: Context) -> BaseClient:
    record = message.content.config_records["site"]
    config = ClientConfig.model_validate_json(str(record["client"]))
    algorithm = build_client_algorithm(ServerConfig.model_validate_json(str(record["server"])))
    client_class = pkgutil.resolve_name(PRESETS[config.method.preset].client_reference)
    return client_class(config, algorithm)


def _use_allocated_threads(
    message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """Raise the worker's thread count to the message's `thread-count`, while it is handled."""
    own_count = torch.get_num_threads()
    record = message.content.config_records.get("site", ConfigRecord())
    allocated_count = int(str(record.get("thread-count", 1)))
    torch.set_num_threads(max(own_count, allocated_count))
    try:
        return call_next(message, context)
    finally:
        torch.set_num_threads(own_count)


client = create_client_app(_resolve_client, [_use_allocated_threads])


@client.query(WARM_UP_ACTION)
def _warm_up(message: Message, _: Context) -> Message:
    """Import every preset's client, and exclude the imported objects from garbage collection."""
    for preset in PRESETS.values():
        pkgutil.resolve_name(preset.client_reference)
    gc.freeze()
    return Message(RecordDict(), reply_to=message)


def wait_for_nodes(grid: Grid, node_count: int, timeout: float) -> list[int]:
    """Return the node ids, once there are at least `node_count`."""
    deadline = time.monotonic() + timeout
    while len(node_ids := sorted(grid.get_node_ids())) < node_count:
        if time.monotonic() > deadline:
            raise FedEventError(f"Flower started too few nodes within timeout={timeout:g} s.")
        time.sleep(0.1)
    return node_ids


def run_plan(grid: Grid, plan: RunPlan) -> RunCost:
    """Run one federation, or raise with the server's error and each failed client's."""
    transport = SimulationTransport(grid, plan)
    recorder = RoundRecorder(plan, partial(SimulationTransport, grid))
    spec_class, start_time = PRESETS[plan.server.method.preset].spec_class, time.perf_counter()
    try:
        result = run_federation(transport, plan.server, spec_class, round_callback=recorder)
    except FedEventError as error:
        failed = [config for config in plan.sites if config.error_log_path.exists()]
        causes = [f"{config.name}: {config.error_log_path.read_text('utf-8')}" for config in failed]
        raise FedEventError("\n".join([str(error), *causes])) from error
    seconds = time.perf_counter() - start_time - recorder.seconds
    recorder.save_global_model()
    return RunCost(seconds=seconds, bytes=result.byte_count)


class SimulationTransport:
    """A `Transport` that multiplexes a plan's clients over a grid's nodes.

    Each message carries its client's config, so any node can serve any client. One start of Ray
    therefore serves many runs, and `flwr run` works with its default of two nodes.
    """

    def __init__(self, grid: Grid, plan: RunPlan) -> None:
        self.grid, self.plan = grid, plan
        sizes = [site.data.stat().st_size for site in plan.sites]
        self.thread_counts = allocate_threads(sizes, torch.get_num_threads())
        wait_for_nodes(grid, 1, plan.server.timeout)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        requests = {message.metadata.dst_node_id: message for message in messages}
        node_ids, server_json = sorted(self.grid.get_node_ids()), self.plan.server.model_dump_json()
        forwarded = []
        for index, request in requests.items():
            client_json = self.plan.sites[index].model_dump_json()
            configs = ConfigRecord({"client": client_json, "server": server_json})
            if request.metadata.message_type == MessageType.EVALUATE:
                configs["thread-count"] = self.thread_counts[index]
            content = RecordDict({**request.content, "site": configs})
            node_id, message_type = node_ids[index % len(node_ids)], request.metadata.message_type
            forwarded.append(Message(content, node_id, message_type, group_id=str(index)))
        return [
            Message(
                reply.error if reply.has_error() else reply.content,
                reply_to=requests[int(reply.metadata.group_id)],
            )
            for reply in self.grid.send_and_receive(forwarded, timeout=timeout)
        ]
