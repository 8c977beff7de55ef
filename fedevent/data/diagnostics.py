"""Report problems in input rows by line, in warnings of bounded length."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

MAX_REPORTED_LINES = 10

# A line number, or a description such as "1 (record 17)" where the number alone is ambiguous.
type Line = int | str


def warn_about_lines(name: object, problem: str, lines: Sequence[Line]) -> None:
    """Log one warning that counts `lines` and lists the first `MAX_REPORTED_LINES` of them."""
    if lines:
        listed = ", ".join(f"line {line}" for line in lines[:MAX_REPORTED_LINES])
        omitted_count = len(lines) - MAX_REPORTED_LINES
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        log.warning("%s: %s: %s%s.", name, problem, listed, suffix)
