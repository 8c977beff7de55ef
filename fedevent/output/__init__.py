"""Stage 7: tables and the report."""
