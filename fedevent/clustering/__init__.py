"""Stage 5: link probabilities to cluster labels."""
