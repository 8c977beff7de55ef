"""Read a federation's directory: one file for each client, and an optional `federation.toml`."""

from pathlib import Path

from pydantic import BaseModel

from clients.options import ClientOptions, read_toml_options
from fedevent.data.readers import SUFFIXES, list_message_files, split_stem_and_suffix
from fedevent.errors import FedEventError

SETTINGS_FILE = "federation.toml"


class _FederationSettings(BaseModel, extra="forbid"):
    clients: dict[str, ClientOptions] = {}


def find_client_files(directory: Path) -> dict[str, Path]:
    """Map each client's name to its file, in order of name."""
    if not directory.is_dir():
        raise FedEventError(f"{directory} is not a directory. Expected one with a file per client.")
    files: dict[str, Path] = {}
    for path in list_message_files(directory):
        name, _ = split_stem_and_suffix(path)
        if name in files:
            raise FedEventError(f"{files[name]} and {path} both name the client {name}.")
        files[name] = path
    if not files:
        raise FedEventError(
            f"{directory} has no client's file. Names end in {', '.join(SUFFIXES)}."
        )
    return files


def read_client_options(directory: Path, names: list[str]) -> dict[str, ClientOptions]:
    """Return every client's options, which are empty unless `federation.toml` sets them."""
    path = directory / SETTINGS_FILE
    settings = (
        read_toml_options(path, _FederationSettings) if path.exists() else _FederationSettings()
    )
    if missing := [name for name in settings.clients if name not in names]:
        raise FedEventError(
            f"{path} names the client {missing[0]}, which has no file in {directory}."
        )
    return {name: settings.clients.get(name, ClientOptions()) for name in names}
