"""The ServerApp and its strategies. Nothing here sees a client's messages."""
