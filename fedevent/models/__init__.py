"""Stage 4: the networks, from a graph to link probabilities."""
