"""The training loop, losses and sampling of training blocks."""
