"""Simulated federations on one machine, comparisons and benchmarks."""

from pathlib import Path

DEMO_DIRECTORY = Path(__file__).parent / "demo"
