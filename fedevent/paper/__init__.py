"""The FedEvent paper's method and its baselines: a GAT that embeds posts in 32 dimensions."""
