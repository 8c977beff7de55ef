"""The ClientApp, and a client's private state."""
