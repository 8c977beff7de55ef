"""Load embedders by name."""

from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path

from fedevent.common.defaults import MEAN_POOLING_PREFIX, PLUGINS, SHIPPED_ADAPTERS, WEIGHTS
from fedevent.embedders.base import Embedder
from fedevent.embedders.names import ENCODER_ALIASES, parse_layer_suffix
from fedevent.embedders.transformer import ADAPTER_FILE, TransformerEmbedder


def load_embedder(name: str) -> Embedder:
    """Return the embedder that `name` denotes. A transformer's weights load on first use.

    A name is, in order: an alias or a shipped adapter; a plug-in in the `fedevent.embedders`
    entry point group, which is given any text after a colon; an adapter directory; or a Hugging
    Face encoder, by hub name or path, where a final `:N` keeps its lowest N layers, and a
    leading `mean:` replaces a sentence encoder's own prompt and pooling by mean pooling.
    """
    if name in (*ENCODER_ALIASES, *SHIPPED_ADAPTERS):
        return _load_builtin_embedder(name)
    plugin_name, *plugin_arguments = name.split(":", 1)
    for plugin in entry_points(group=PLUGINS, name=plugin_name):
        return plugin.load()(*plugin_arguments)
    if is_adapter_directory(name):
        return TransformerEmbedder.from_adapter(Path(name))
    model, layers = parse_layer_suffix(name.removeprefix(MEAN_POOLING_PREFIX))
    return TransformerEmbedder(
        model, layers, use_sentence_head=not name.startswith(MEAN_POOLING_PREFIX)
    )


@lru_cache(maxsize=2)
def _load_builtin_embedder(name: str) -> TransformerEmbedder:
    """Share one instance among a process's callers: these weights never change."""
    if name in ENCODER_ALIASES:
        return TransformerEmbedder(ENCODER_ALIASES[name])
    return TransformerEmbedder.from_adapter(WEIGHTS / name)


def migrate_embedder_name(name: str) -> str:
    """Return the name that gives the vectors which `name` gave in format 1."""
    if name == "mctm":
        return "mctm:minilm"
    is_plugin = entry_points(group=PLUGINS, name=name.partition(":")[0])
    if (
        is_plugin
        or name in (*ENCODER_ALIASES, *SHIPPED_ADAPTERS)
        or parse_layer_suffix(name)[1] is not None
    ):
        return name
    return MEAN_POOLING_PREFIX + name


def is_adapter_directory(name: str) -> bool:
    """Return whether `name` is the directory of an adapter, other than a shipped one."""
    return name not in SHIPPED_ADAPTERS and (Path(name) / ADAPTER_FILE).is_file()
