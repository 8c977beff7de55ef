"""Run a BERT or RoBERTa encoder in int8, on texts that are concatenated instead of padded."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedevent.embedders.int8 import quantize_linear_layers

TOKENS_PER_BATCH = 512  # keeps activations in the CPU cache


class PackedEncoder:
    """The linear layers see one row per token, and attention sees each text alone.

    No time is spent on padding, and a few texts of different lengths still fill a batch. A text's
    vector does not depend on its batch.

    Args:
        network: A float32 transformers model, which is quantized in place.
        pool_first_token: Return the first token's state, instead of the mean of all.
    """

    def __init__(self, network: Any, *, pool_first_token: bool) -> None:
        self.embeddings, self.layers = network.embeddings, network.encoder.layer
        self.head_count, self.pool_first_token = (
            network.config.num_attention_heads,
            pool_first_token,
        )
        for layer in self.layers:
            attention = layer.attention.self
            layer.attention.self = _concatenate_layers(
                attention.query, attention.key, attention.value
            )
        quantize_linear_layers(self.layers)

    def encode_tokens(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Return a unit vector for each text's token ids, in input order."""
        lengths = np.array(list(map(len, tokens)))
        order = np.argsort(lengths, kind="stable")
        batch_numbers = lengths[order].cumsum() // TOKENS_PER_BATCH
        batches = np.split(order, np.flatnonzero(np.diff(batch_numbers)) + 1)
        vectors = [self._encode_batch([tokens[row] for row in rows]) for rows in batches]
        return F.normalize(torch.cat(vectors))[np.argsort(order)]

    def _encode_batch(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        groups = [torch.tensor(list(rows)) for _, rows in groupby(tokens, len)]  # (B, T) each
        token_counts = [ids.numel() for ids in groups]

        def split_groups(rows: Tensor) -> list[Tensor]:
            parts = zip(rows.split(token_counts), groups, strict=True)
            return [part.unflatten(0, ids.shape) for part, ids in parts]

        states = torch.cat([self.embeddings(input_ids=ids).flatten(0, 1) for ids in groups])
        for layer in self.layers:
            contexts = list(map(self._attend, split_groups(layer.attention.self(states))))
            if self.pool_first_token and layer is self.layers[-1]:  # no other token is needed
                states = torch.cat([group[:, 0] for group in split_groups(states)])
                contexts = [group[:, :1] for group in contexts]
            states = layer.attention.output(torch.cat([c.flatten(0, 1) for c in contexts]), states)
            states = layer.output(layer.intermediate(states), states)
        if self.pool_first_token:
            return states
        return torch.cat([group.mean(dim=1) for group in split_groups(states)])

    def _attend(self, projections: Tensor) -> Tensor:
        """Map (B, T, 3 D) queries, keys and values to the (B, T, D) outputs of attention."""
        heads = projections.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _concatenate_layers(*layers: nn.Linear) -> nn.Linear:
    """Return one layer with the outputs of all `layers`, so that their input is quantized once."""
    result = deepcopy(layers[0])
    result.weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    result.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return result
