"""Load files from the Hugging Face hub: from the local cache first, and with no remote code."""

from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from tokenizers import pre_tokenizers

from fedevent.common.defaults import MBERT, MINILM
from fedevent.embedders.names import GRANITE
from fedevent.errors import FedEventError

# With telemetry on, the hub client sends a request even to load a cached file.
constants.HF_HUB_DISABLE_TELEMETRY = True

# The commits that the shipped adapters and networks were trained on.
PINNED_REVISIONS = {
    GRANITE: "d6cffd338414d6a1c1f5decfad5fec62eebc90d5",
    MBERT: "3f076fdb1ab68d5b2880cb87a0886f315b8146f8",
    MINILM: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}


def load_cache_first[T](model: str, load: Callable[[bool], T]) -> T:
    """Return `load(local_files_only)`. The hub is contacted only if the cache is incomplete."""
    transformers.logging.set_verbosity_error()  # dropped layers and heads are expected
    transformers.logging.disable_progress_bar()
    with suppress(OSError, ValueError, SafetensorError, RuntimeError):
        return load(True)
    try:
        return load(False)
    except (OSError, ValueError, SafetensorError, RuntimeError) as error:
        raise FedEventError(
            f"Cannot load the embedder '{model}'. Give granite, mbert, minilm, a plug-in, a "
            f"directory or a Hugging Face encoder. {str(error).strip().partition('\n')[0]}"
        ) from error


def resolve_revision(model: str) -> str | None:
    """Return the pinned commit of `model`, or else its cached one. A directory has none."""
    if Path(model).is_dir():
        return None
    if model in PINNED_REVISIONS:
        return PINNED_REVISIONS[model]
    config_path = load_cache_first(
        model, lambda local_only: hf_hub_download(model, "config.json", local_files_only=local_only)
    )
    return Path(config_path).parent.name


def find_optional_file(model: str, revision: str | None, filename: str) -> Path | None:
    """Return the local path of one of `model`'s files, or None if it has no such file."""
    if Path(model).is_dir():
        return path if (path := Path(model, filename)).is_file() else None
    if cache_entry := try_to_load_from_cache(model, filename, revision=revision):
        return Path(cache_entry) if isinstance(cache_entry, str) else None  # cached as absent

    def download_file(local_only: bool) -> Path | None:
        try:
            return Path(
                hf_hub_download(model, filename, revision=revision, local_files_only=local_only)
            )
        except EntryNotFoundError as error:
            response = getattr(error, "response", None) or getattr(
                error.__cause__, "response", None
            )
            if getattr(response, "status_code", None) != HTTPStatus.NOT_FOUND:
                raise
        # The hub client records an absent file only if the hub itself, not a mirror, reports it.
        repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
        marker = repository / ".no_exist" / str(revision) / filename
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        return None

    return load_cache_first(model, download_file)


def load_config(model: str, revision: str | None) -> Any:
    """Return the transformers config of `model`."""
    return load_cache_first(
        model,
        lambda local_only: _call_from_pretrained(
            transformers.AutoConfig, model, revision, local_only
        ),
    )


def load_tokenizer(model: str, revision: str | None) -> Any:
    """Return the tokenizer of `model`."""

    def load(local_only: bool) -> Any:
        if (model, revision) == (GRANITE, PINNED_REVISIONS[GRANITE]):
            return _load_granite_tokenizer(local_only)
        tokenizer = _call_from_pretrained(transformers.AutoTokenizer, model, revision, local_only)
        if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):  # built with no files
            raise OSError("It has no tokenizer vocabulary.")
        return tokenizer

    return load_cache_first(model, load)


def _load_granite_tokenizer(local_only: bool) -> Any:
    """Return the tokenizer that `AutoTokenizer` would, without building its vocabulary twice."""
    tokenizer = _call_from_pretrained(
        transformers.TokenizersBackend, GRANITE, PINNED_REVISIONS[GRANITE], local_only
    )
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), backend.pre_tokenizer]
    )
    return tokenizer


def load_network(
    auto_class: Any, model: str, revision: str | None, **options: object
) -> tuple[Any, list[str]]:
    """Return a network, and the names of the weights that its checkpoint lacks."""
    network, loading_info = load_cache_first(
        model,
        lambda local_only: _call_from_pretrained(
            auto_class,
            model,
            revision,
            local_only,
            adapter_kwargs={"local_files_only": local_only},
            use_kernels=False,  # by default, CUDA training downloads and runs hub kernels
            output_loading_info=True,
            **options,
        ),
    )
    return network, sorted(loading_info["missing_keys"])


def _call_from_pretrained(
    auto_class: Any, model: str, revision: str | None, local_only: bool, **options: object
) -> Any:
    return auto_class.from_pretrained(
        model, revision=revision, local_files_only=local_only, trust_remote_code=False, **options
    )
