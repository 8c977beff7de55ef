"""All that `flwr run` bundles. The rest is the installed package: a bundle cannot hold weights."""

from simulations.flower_app import client, server

__all__ = ["client", "server"]
