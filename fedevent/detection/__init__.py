"""Stages 2 to 5 composed, for one block."""
