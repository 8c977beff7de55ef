"""The process that `launcher` starts, and the only caller of Flower's simulation engine.

Arguments: the client count, the number of engines on this machine, and 1 to log each round.
"""

import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import ray
import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from fedevent.common.console import configure_logging
from fedevent.common.defaults import TIMEOUT
from fedevent.errors import format_error
from simulations.launcher import COST_FILE, FAILURE_FILE
from simulations.plan import RunPlan
from simulations.resources import allocate_resources
from simulations.transport import WARM_UP_ACTION, client, run_plan, wait_for_nodes

# Flower polls each node for one message every 0.1 s, so each worker needs several nodes. One node
# per client would make that polling quadratic.
NODES_PER_WORKER = 8


def main(client_count: int, job_count: int, log_rounds: int) -> None:
    """Run each plan that arrives on standard input, until the parent kills this process."""
    gc.freeze()
    plan_lines = SimpleQueue[bytes]()
    threading.Thread(target=_read_until_parent_exits, args=[plan_lines], daemon=True).start()
    if log_rounds:
        configure_logging()
    torch.set_num_threads(core_count := max(1, torch.get_num_threads() // job_count))
    ray_resources, client_resources = allocate_resources(
        client_count, core_count, torch.cuda.device_count()
    )
    try:  # if Flower started Ray and failed, the ServerApp would block until its timeout
        ray.init(
            "local",
            num_cpus=ray_resources["num_cpus"],
            num_gpus=ray_resources["num_gpus"],
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(Path.cwd()),
        )
    except Exception as error:
        _exit_with_failure(f"Cannot start Ray: {type(error).__name__}: {error}")
    worker_count = min(client_count, core_count)
    run_simulation(
        _create_server_app(plan_lines, worker_count),
        client,
        min(client_count, NODES_PER_WORKER * worker_count),
        backend_config={"client_resources": {**client_resources}},
    )


def _exit_with_failure(message: str) -> NoReturn:
    Path(FAILURE_FILE).write_text(message, "utf-8")
    ray.shutdown()
    os._exit(1)


def _read_until_parent_exits(lines: SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        lines.put(line)
    os.killpg(os.getpid(), signal.SIGKILL)


def _create_server_app(plan_lines: SimpleQueue[bytes], worker_count: int) -> ServerApp:
    """Create a ServerApp that exits the process on error: Flower would wait for a hung client."""
    app = ServerApp()

    @app.main()
    def run_plans(grid: Grid, _: Context) -> None:
        try:
            _warm_up_workers(grid, worker_count)
            while True:
                plan = RunPlan.model_validate_json(plan_lines.get())
                Path("cost").write_text(run_plan(grid, plan).model_dump_json())
                Path("cost").rename(COST_FILE)  # atomic: the parent polls for it
        except Exception as error:
            _exit_with_failure(format_error(error))

    return app


def _warm_up_workers(grid: Grid, worker_count: int) -> None:
    """Make all workers import the clients' code at once, outside the first run's duration."""
    node_ids = wait_for_nodes(grid, worker_count, TIMEOUT)[:worker_count]
    message_type = f"{MessageType.QUERY}.{WARM_UP_ACTION}"
    messages = [Message(RecordDict(), node_id, message_type) for node_id in node_ids]
    grid.send_and_receive(messages, timeout=TIMEOUT)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
