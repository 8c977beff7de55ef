"""Stage 2: texts to vectors."""
