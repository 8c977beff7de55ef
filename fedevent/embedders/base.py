"""The embedder protocol."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Embedder(Protocol):
    """Maps texts in any language to vectors."""

    @property
    def fingerprint(self) -> str:
        """The cache key of this embedder, which must change whenever its vectors would."""

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Return one unit-length float32 row per text, in input order."""
