"""Logging and score tables for the terminal."""

import logging
from collections.abc import Mapping
from math import isnan
from typing import Any

_METRIC_NAMES = ("f1", "nmi", "ami", "ari")  # importing `metrics` would slow down `--help`


def configure_logging(handler: logging.Handler | None = None) -> None:
    """Send FedEvent's log records, but not libraries', to `handler` or to standard error."""
    handler = handler or logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for package in "fedevent", "strategies", "simulations", "deployment":
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)


def format_score_table(heading: str, rows: Mapping[str, Mapping[str, float | None] | None]) -> str:
    """Format named rows of scores as a table. A row is None if it has no labels."""
    from tabulate import simple_separated_format, tabulate  # not needed by `--help`

    table = [[heading, *map(str.upper, _METRIC_NAMES)]]
    for name, row in rows.items():
        cells = [_format_score(row[metric]) for metric in _METRIC_NAMES] if row else ["no labels"]
        table.append([name, *cells])
    return tabulate(
        table,
        tablefmt=simple_separated_format("   "),
        colalign=["left", *["right"] * len(_METRIC_NAMES)],
        disable_numparse=True,
    )


def format_client_scores(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """Format each client's mean scores as a table."""
    return format_score_table("client", {name: client["mean"] for name, client in scores.items()})


def format_mean_std(mean: float, std: float, decimals: int = 3) -> str:
    """Format `mean ± std`, or only `mean` if `std` is NaN, as it is for a single seed."""
    return _format_score(mean, decimals) + ("" if isnan(std) else f" ± {std:.{decimals}f}")


def _format_score(score: float | None, decimals: int = 3) -> str:
    return "n/a" if score is None or isnan(score) else f"{score:.{decimals}f}"
