"""The trainable backbone, and the masked-language head that is used only in training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from fedevent.embedders import hub
from fedevent.embedders.names import parse_layer_suffix
from fedevent.embedders.transformer import POOLING_CONFIG_KEY, EncoderOutput, TransformerEmbedder
from fedevent.errors import FedEventError
from mctm.recipe import Recipe

View = Sequence[np.ndarray]  # the token ids of each event in a batch


class EventEncoder(nn.Module):
    """Encodes all views of a batch together, sorted by length, in the fastest precision."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.backbone = TransformerEmbedder(
            *parse_layer_suffix(recipe.backbone), use_sentence_head=False
        )
        self.rank = recipe.rank
        self.network: Any = (
            self.backbone.build_peft_model(self.rank)
            if self.rank
            else self.backbone.load_base_model(torch.float32)
        )
        setattr(self.network.config, POOLING_CONFIG_KEY, recipe.pooling)
        self.mask_id = self.backbone.tokenizer.mask_token_id
        if recipe.grains and self.mask_id is None:
            raise FedEventError(f"The backbone {recipe.backbone!r} has no mask token.")
        head_name = recipe.head or self.backbone.model
        self.head = self._load_masked_language_head(head_name) if recipe.mlm_weight else None

    def forward(self, views: Sequence[View]) -> tuple[Tensor, Tensor]:
        """Return (views, B, D) unit vectors, and the (masks, D) states at masks, in input order."""
        tokens = [row for view in views for row in view]
        outputs = self._encode_views(tokens, len(views))
        order = np.argsort(np.concatenate([output.rows for output in outputs]))
        vectors = torch.cat([output.vectors for output in outputs])[order]
        states, text_indices = [], []
        for output in outputs:
            mask_positions = [np.flatnonzero(tokens[row] == self.mask_id) for row in output.rows]
            rows = np.repeat(np.arange(len(mask_positions)), [*map(len, mask_positions)])
            states.append(output.states[rows, np.concatenate(mask_positions)])
            text_indices.append(output.rows[rows])
        mask_states = torch.cat(states)[np.argsort(np.concatenate(text_indices), kind="stable")]
        return vectors.unflatten(0, (len(views), -1)), mask_states

    def predict_masked_tokens(self, states: Tensor) -> Tensor:
        """Return the (masks, vocabulary) logits of (masks, D) states."""
        assert self.head is not None
        with self.backbone.create_autocast_context():
            return self.head(inputs_embeds=states[None]).logits[0]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit-length rows, with dropout disabled."""
        self.eval()
        with torch.inference_mode():
            return self.backbone.encode_texts(self.network, texts).cpu().numpy()

    def save_model(self, output_directory: Path) -> None:
        """Write a Hugging Face model. Any LoRA adapter is merged, and cannot train afterwards."""
        if self.rank:
            pooling = getattr(self.network.config, POOLING_CONFIG_KEY)
            if pooling == "mean":  # an adapter directory cannot record any other pooling
                self.backbone.save_adapter(self.network, output_directory / "adapter")
            self.network, self.rank = self.network.float().merge_and_unload(), 0
        self.network.save_pretrained(output_directory)
        self.backbone.tokenizer.save_pretrained(output_directory)

    def _encode_views(self, tokens: list[np.ndarray], view_count: int) -> list[EncoderOutput]:
        return list(self.backbone.encode_batches(self.network, tokens))

    def _load_masked_language_head(self, name: str) -> nn.Module:
        """Load the masked-language model `name`, frozen, with an identity as its encoder."""
        auto_class = transformers.AutoModelForMaskedLM
        revision = hub.resolve_revision(name)
        model, missing_keys = hub.load_network(
            auto_class, name, revision, dtype=self.backbone.dtype
        )
        if missing_keys:
            raise FedEventError(
                f"{name} has no masked-language head. Give its base model with "
                "--set head=NAME, or drop that loss with --set mlm-weight=0."
            )
        expected, actual = (
            (config.hidden_size, config.vocab_size)
            for config in (self.network.config, model.config)
        )
        if actual != expected:
            raise FedEventError(
                f"The head of {name} has (hidden_size, vocab_size) {actual}, expected {expected}."
            )
        setattr(model, model.base_model_prefix, _IdentityEncoder())
        return model.requires_grad_(False).to(self.backbone.device)


class _IdentityEncoder(nn.Module):
    """Returns `inputs_embeds`, so that a model's head can run on another encoder's states."""

    def forward(self, *_: object, inputs_embeds: Any, **__: object) -> Any:
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds)
