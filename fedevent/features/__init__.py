"""Stage 3: posts and vectors to a graph of features."""
