"""Recognize FedEvent's output files by signature: a pattern that matches their first bytes."""

import re
from collections.abc import Mapping
from pathlib import Path

from fedevent.common.storage import check_paths_absent

_HEADER_BYTES = 4096


def has_signature(path: Path, signature: bytes) -> bool:
    """Return whether `path` is a file whose first bytes, without NUL, match `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES).replace(b"\0", b"")  # UTF-16 pads ASCII with NUL
    return re.match(signature, header) is not None


def check_files_replaceable(directory: Path, signatures: Mapping[str, bytes]) -> None:
    """Raise if a name in `signatures` exists in `directory` and does not match its signature."""
    check_paths_absent(
        directory,
        (name for name in signatures if not has_signature(directory / name, signatures[name])),
    )
