"""Settings, storage and process utilities that every stage uses."""
