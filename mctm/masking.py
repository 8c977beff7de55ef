"""The three grains: views of an event in which some of its words are masked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedevent.embedders.transformer import MAX_TOKENS
from mctm.datasets import Triple

SPECIAL_TOKEN_INDEX = -1


@dataclass(frozen=True)
class TokenizedEvent:
    """An event's T tokens. Special tokens have `SPECIAL_TOKEN_INDEX` as their word and role."""

    token_ids: np.ndarray  # (T,)
    word_indices: np.ndarray  # (T,)
    role_indices: np.ndarray  # (T,) 0 for the subject, 1 for the predicate, 2 for the object

    def build_mask(self, grain: str, rng: np.random.Generator) -> np.ndarray:
        """Return a (T,) mask of the tokens that `grain` masks, which covers whole words."""
        if grain == "R":
            return self.word_indices == rng.integers(max(self.word_indices.max(), 0) + 1)
        first_role = {"SP": 0, "PO": 1}[grain]
        return (self.role_indices == first_role) | (self.role_indices == first_role + 1)


def tokenize_events(events: Sequence[Triple], tokenizer: Any) -> list[TokenizedEvent]:
    """Tokenize each event's plain text, and record each token's word and role."""
    batch = tokenizer(
        [str(event) for event in events],
        truncation=True,
        max_length=MAX_TOKENS,
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
    )
    fields = batch["input_ids"], batch["offset_mapping"], batch["special_tokens_mask"]
    return [
        TokenizedEvent(
            np.array(token_ids),
            _map_tokens_to_parts(str(event).split(), spans, special_mask),
            _map_tokens_to_parts(event, spans, special_mask),
        )
        for event, token_ids, spans, special_mask in zip(events, *fields, strict=True)
    ]


def _map_tokens_to_parts(
    parts: Sequence[str], spans: list[tuple[int, int]], special_mask: list[int]
) -> np.ndarray:
    """Return the index of the part in which each span ends, for `parts` joined by spaces."""
    part_ends = np.cumsum([len(part) + 1 for part in parts]) - 1
    return np.where(
        special_mask, SPECIAL_TOKEN_INDEX, part_ends.searchsorted([end for _, end in spans])
    )
