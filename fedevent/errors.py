"""The exception for errors that a user can fix, and safe formatting of error text."""

import re
import traceback
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

# C0 and C1 controls except tab and newline, and the bidirectional overrides and isolates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class FedEventError(Exception):
    """Invalid input or a failed run. The command prints the message and exits with status 1."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_error(error: BaseException) -> str:
    """Return the message of a `FedEventError`, or the traceback of any other exception."""
    if isinstance(error, FedEventError):
        return str(error)
    return escape_control_characters("".join(traceback.format_exception(error)))


def format_validation_error(error: ValidationError) -> str:
    """Join pydantic's errors into one line."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".removeprefix(": ")
        for detail in error.errors()
    )
