"""The demo: the same clients alone, and then federated with event anchors."""

import tempfile
from pathlib import Path
from typing import Any

from fedevent.common.console import format_score_table
from fedevent.common.defaults import GLOBAL_MODEL, TIMEOUT
from simulations import DEMO_DIRECTORY
from simulations.launcher import Engine
from simulations.plan import build_run_plan
from simulations.run import check_run_directory, simulate
from simulations.scoring import score_clients

# The demo starts as a real site does. The shipped model never saw these posts.
# Its blocks are too small, and share too few words, for four layers of mBERT.
SETTINGS: dict[str, Any] = {"initial-model": GLOBAL_MODEL.name, "embedder": "granite"}


def run_demo(output_directory: Path, engine: Engine) -> str:
    """Write the federated run to `output_directory`, and return a table of both runs' scores."""
    plan = build_run_plan(DEMO_DIRECTORY, output_directory, "local", SETTINGS, TIMEOUT)
    check_run_directory(output_directory, plan)
    with tempfile.TemporaryDirectory() as directory:
        plan = plan.replace_output_directory(Path(directory))
        engine.run_plan(plan)
        alone = score_clients(plan.sites)
    federated = simulate(DEMO_DIRECTORY, output_directory, engine=engine, anchors=True, **SETTINGS)
    rows = {
        f"{name} {label}": scores[name]["mean"]
        for name in federated
        for label, scores in (("alone", alone), ("federated", federated))
    }
    return format_score_table("client", rows)
