"""Stage 1: files to messages, and messages to distinct posts."""
