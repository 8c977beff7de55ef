"""Atomic writes, overwrite protection, directory locks and versioned JSON records."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from fedevent.errors import FedEventError, format_validation_error

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class VersionedRecord(BaseModel, frozen=True, extra="forbid"):
    """A small JSON file with a format version."""

    format: Literal[1] = 1  # a subclass with a later format lists every format that it reads

    @classmethod
    def read_json(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise FedEventError(
                f"{path} is damaged, or from a newer FedEvent: {format_validation_error(error)}."
            ) from error

    def write_json(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=2) + "\n", "utf-8")


def check_paths_absent(directory: Path, names: Iterable[str]) -> None:
    """Raise if any of `names` exists in `directory`. Callers omit the names that FedEvent wrote."""
    for name in names:
        if os.path.lexists(directory / name):
            raise FedEventError(
                f"Refusing to replace {directory / name}, which is not an earlier result of this "
                "command. Move it, or choose another directory."
            )


@contextmanager
def stage_writes(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose files move into `directory` if no exception is raised.

    Files of the same name are replaced, and other files are not modified.
    """
    with stage_transaction(directory) as (staging_directory,):
        yield staging_directory


@contextmanager
def stage_transaction(*directories: Path) -> Iterator[list[Path]]:
    """Yield a staging directory for each of `directories`, and commit all their files or none."""
    try:
        with ExitStack() as stack:
            staging_directories = [
                stack.enter_context(_create_staging_directory(directory))
                for directory in directories
            ]
            yield staging_directories
            _replace_files(
                {
                    file: directory / file.relative_to(staging_directory)
                    for directory, staging_directory in zip(
                        directories, staging_directories, strict=True
                    )
                    for file in sorted(staging_directory.rglob("*"))
                    if file.is_file()
                }
            )
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise FedEventError(
            f"Cannot write to {' and '.join(map(str, directories))}: {error}. No file was replaced."
        ) from error


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The lock is released if the process is killed."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock_path = directory / ".lock"
    if lock_path.is_file() and lock_path.stat().st_size:  # FileLock would truncate it
        check_paths_absent(directory, [lock_path.name])
    with FileLock(lock_path):
        yield


@contextmanager
def _create_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary subdirectory. On failure, remove `directory` if it was created here."""
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".staged-", dir=directory) as staging_directory:
            yield Path(staging_directory)
    except BaseException:
        if not existed:
            with suppress(OSError):
                directory.rmdir()
        raise


def _replace_files(targets: Mapping[Path, Path]) -> None:
    """Rename each staged file to its target, and restore every target if one rename fails."""
    backups = {}
    for file, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            raise FedEventError(f"Cannot write {target}: a directory has that name.")
        if len(targets) > 1 and target.exists():
            backups[target] = file.with_name(f".backup-{file.name}")
            try:
                backups[target].hardlink_to(target)
            except OSError:  # the file system has no hard links
                shutil.copy2(target, backups[target])
    with ExitStack() as rollback:
        for file, target in targets.items():
            file.replace(target)
            if target in backups:
                rollback.callback(backups[target].replace, target)
            elif len(targets) > 1:
                rollback.callback(target.unlink)
        rollback.pop_all()
