"""Hugging Face encoders, with an optional LoRA adapter."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from fedevent.common.defaults import MBERT, MBERT_LAYERS, MINILM
from fedevent.common.device import get_device
from fedevent.common.storage import VersionedRecord
from fedevent.embedders import hub
from fedevent.embedders.int8 import supports_int8
from fedevent.embedders.names import GRANITE
from fedevent.embedders.packed_encoder import PackedEncoder
from fedevent.embedders.sentence_head import SentenceHead, load_sentence_head
from fedevent.errors import FedEventError

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_FILE = "embedder.json"
POOLING_CONFIG_KEY = "fedevent_pooling"  # in an encoder's config: "mean" (default) or "cls"
MAX_TOKENS = 96
TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}
# With more layers, mBERT loses accuracy in int8.
INT8_COMPATIBLE_MODELS = ((GRANITE, None), (MINILM, None), (MBERT, MBERT_LAYERS))

_MODEL_LOCK = threading.Lock()  # model loading and tokenizers are not thread-safe

Tokens = Sequence[Sequence[int] | np.ndarray]


class _AdapterManifest(VersionedRecord, frozen=True):
    """The encoder that an adapter belongs to."""

    format: Literal[1, 2] = 2  # type: ignore[assignment]
    model: str
    layers: int | None
    revision: str | None = None  # absent in format 1
    use_sentence_head: bool = False  # format 1 always used mean pooling


class EncoderOutput(NamedTuple):
    """The output of one forward pass on B texts."""

    rows: np.ndarray  # (B,) indices of the texts
    states: Tensor  # (B, T, D)
    vectors: Tensor  # (B, D) unit rows


def select_device_and_dtype() -> tuple[torch.device, torch.dtype]:
    """Select bfloat16 only if the hardware supports it natively: emulation is ten times slower."""
    if (device := get_device()).type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device, torch.bfloat16 if has_bfloat16 else torch.float32


class TransformerEmbedder:
    """An encoder's token states, pooled. Weights load on first use.

    Args:
        model: A name on the Hugging Face hub, or a directory.
        layers: Keep only this many of the lowest layers.
        adapter: A directory that contains a PEFT LoRA adapter for those layers.
        revision: The hub commit. By default, the pinned one, or else the cached one.
        use_sentence_head: Apply the prompt, pooling and dense layers of a sentence encoder that
            keeps all of its layers. Otherwise token states are mean-pooled.
    """

    def __init__(
        self,
        model: str,
        layers: int | None = None,
        adapter: Path | None = None,
        *,
        revision: str | None = None,
        use_sentence_head: bool = True,
    ) -> None:
        self.model = str(Path(model).resolve()) if Path(model).is_dir() else model
        self.layers = layers
        self.adapter = adapter
        self._requested_revision = revision
        is_mean_pooled = model in (MBERT, MINILM)  # so their head need not be loaded
        self.use_sentence_head = use_sentence_head and layers is None and not is_mean_pooled
        self.device, self.dtype = select_device_and_dtype()
        self.use_int8 = (
            self.device.type == "cpu"
            and supports_int8()
            and (model, layers) in INT8_COMPATIBLE_MODELS
        )

    @classmethod
    def from_adapter(cls, adapter_directory: Path) -> Self:
        """Open a directory that `save_adapter` wrote."""
        manifest = _AdapterManifest.read_json(adapter_directory / ADAPTER_FILE)
        # If one were missing, PEFT would look for a pickle, and then on the hub.
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            if not (adapter_directory / name).is_file():
                raise FedEventError(f"The adapter in {adapter_directory} has no {name}.")
        return cls(
            manifest.model,
            manifest.layers,
            adapter_directory,
            revision=manifest.revision,
            use_sentence_head=manifest.use_sentence_head,
        )

    def save_adapter(self, network: PeftModel, adapter_directory: Path) -> Self:
        """Write the adapter of `network` to `adapter_directory`, and return its embedder."""
        weights = {
            name: weight.half()
            for name, weight in network.named_parameters()
            if weight.requires_grad
        }
        network.save_pretrained(
            str(adapter_directory), state_dict=weights, save_embedding_layers=False
        )
        (adapter_directory / "README.md").unlink()  # PEFT's blank model card
        _AdapterManifest(
            model=self.model,
            layers=self.layers,
            revision=self.revision,
            use_sentence_head=self.use_sentence_head,
        ).write_json(adapter_directory / ADAPTER_FILE)
        return self.from_adapter(adapter_directory)

    @cached_property
    def revision(self) -> str | None:
        return self._requested_revision or hub.resolve_revision(self.model)

    @cached_property
    def sentence_head(self) -> SentenceHead | None:
        head = load_sentence_head(self.model, self.revision) if self.use_sentence_head else None
        if head:
            head.layers.to(self.device)
        return head

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the vectors would: with weights, depth, head, adapter or precision."""
        precision = "packed int8" if self.use_int8 else self.dtype
        settings = self.model, self.revision, self.layers, self.use_sentence_head, precision
        digest = hashlib.sha256(f"{settings} {MAX_TOKENS}".encode())
        for file in sorted(Path(self.model).rglob("*")):
            digest.update(f"{file.resolve()} {file.stat().st_mtime_ns}".encode())
        for file in sorted(self.adapter.glob("*.safetensors") if self.adapter else []):
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit-length float32 rows, in input order."""
        # Loading draws random numbers, which must not depend on whether the vector cache is warm.
        with _MODEL_LOCK, torch.random.fork_rng([]):
            network = self._inference_network
        with torch.inference_mode():
            if isinstance(network, PackedEncoder):
                return network.encode_tokens(self._tokenize_texts(texts)).numpy()
            return self.encode_texts(network, texts).cpu().numpy()

    def build_peft_model(
        self, rank: int = 8, modules: Sequence[str] = (), dtype: torch.dtype | None = None
    ) -> PeftModel:
        """Load a separate copy in which only the adapter, new or existing, is trainable.

        A new adapter has this `rank` on the `modules` named, or else on every linear layer.
        """
        from peft import LoraConfig, PeftModel, get_peft_model  # slow to import

        if self.adapter:
            return PeftModel.from_pretrained(
                self.load_base_model(dtype), self.adapter, is_trainable=True
            )
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[*modules] or "all-linear")
        return get_peft_model(self.load_base_model(dtype), config)

    def encode_texts(self, network: Any, texts: Sequence[str]) -> Tensor:
        """Return `network`'s unit vectors for these texts, keeping gradients."""
        outputs = self.encode_batches(network, self._tokenize_texts(texts))
        rows, vectors = zip(*((output.rows, output.vectors) for output in outputs), strict=True)
        return torch.cat(vectors)[np.argsort(np.concatenate(rows))]

    def encode_batches(self, network: Any, tokens: Tokens) -> Iterator[EncoderOutput]:
        """Run `network` on `tokens`, in batches of similar length to minimize padding."""
        lengths = np.array([len(row) for row in tokens])
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            width = lengths[order[0]]
            rows = order[: TOKENS_PER_BATCH[self.device.type] // width]
            with self.create_autocast_context():
                output = self.encode_batch(network, tokens, rows, width)
            yield output
            order = order[len(rows) :]

    def encode_batch(
        self, network: Any, tokens: Tokens, rows: np.ndarray, width: int
    ) -> EncoderOutput:
        """Run `network` once, on these rows of `tokens` padded to `width`."""
        token_mask = np.arange(width) < np.array([[len(tokens[row])] for row in rows])
        padded_ids = np.full(token_mask.shape, self.tokenizer.pad_token_id or 0)
        padded_ids[token_mask] = np.concatenate([tokens[row] for row in rows])
        ids, mask = (torch.from_numpy(array).to(self.device) for array in (padded_ids, token_mask))
        states = network(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        if self.sentence_head:
            features = {"token_embeddings": states, "attention_mask": mask.long()}
            features["prompt_length"] = self._prompt_length
            pooled = self.sentence_head.layers(features)["sentence_embedding"].float()
        elif getattr(network.config, POOLING_CONFIG_KEY, "mean") == "cls":
            pooled = states[:, 0]
        else:
            pooled = (states * mask[..., None]).sum(dim=1)
        return EncoderOutput(rows, states, F.normalize(pooled))

    def create_autocast_context(self) -> torch.autocast:
        """Return a context that computes in this machine's fastest precision."""
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)

    @cached_property
    def tokenizer(self) -> Any:
        return hub.load_tokenizer(self.model, self.revision)

    def _tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        with _MODEL_LOCK:
            prompt = self.sentence_head.prompt if self.sentence_head else ""
            prompted_texts = [prompt + text for text in texts]
            return self.tokenizer(prompted_texts, truncation=True, max_length=MAX_TOKENS)[
                "input_ids"
            ]

    @cached_property
    def _prompt_length(self) -> Tensor:
        """The leading tokens that a pooling layer with `include_prompt=False` skips."""
        prompt = self.sentence_head.prompt if self.sentence_head else ""
        with _MODEL_LOCK:
            return torch.tensor([len(self.tokenizer(prompt)["input_ids"]) - 1 if prompt else 0])

    @cached_property
    def _inference_network(self) -> torch.nn.Module | PackedEncoder:
        dtype = torch.float32 if self.use_int8 else None
        network = (
            self.build_peft_model(dtype=dtype).merge_and_unload()
            if self.adapter
            else self.load_base_model(dtype)
        )
        if not self.use_int8:
            return network
        return PackedEncoder(
            network, pool_first_token=self.model == GRANITE and self.use_sentence_head
        )

    def load_base_model(self, dtype: torch.dtype | None = None) -> Any:
        """Return a new copy of the encoder, without its adapter."""
        config = hub.load_config(self.model, self.revision)
        if self.layers is not None:
            if self.layers > config.num_hidden_layers:
                raise FedEventError(
                    f"{self.model} has only {config.num_hidden_layers} layers, not {self.layers}."
                )
            config.num_hidden_layers = self.layers
        network, missing_keys = hub.load_network(
            transformers.AutoModel,
            self.model,
            self.revision,
            config=config,
            dtype=dtype or self.dtype,
        )
        if missing_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
            raise FedEventError(
                f"The checkpoint of {self.model} lacks {len(missing_keys)} weights, such as "
                f"{missing_keys[0]!r}, which would be random."
            )
        network.pooler = None
        return network.to(self.device).eval()
