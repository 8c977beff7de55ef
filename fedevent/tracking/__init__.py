"""Stage 6: clusters to event ids that persist across blocks."""
