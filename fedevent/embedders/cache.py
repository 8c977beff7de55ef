"""Cache embeddings on disk, so that an embedder encodes each text once."""

from collections.abc import Sequence

import numpy as np

from fedevent.common.disk_cache import get_or_compute_values
from fedevent.embedders.base import Embedder
from fedevent.errors import FedEventError


def embed_with_cache(embedder: Embedder, texts: Sequence[str]) -> np.ndarray:
    """Embed a non-empty sequence of `texts`. Cached and new vectors are both rounded to float16."""

    def embed_missing(missing_texts: list[str]) -> list[bytes]:
        new_vectors = np.asarray(embedder.embed(missing_texts), np.float16)
        if new_vectors.ndim != 2 or len(new_vectors) != len(missing_texts):
            raise FedEventError(
                "The embedder must return one vector per text: "
                f"expected shape ({len(missing_texts)}, D), got {new_vectors.shape}."
            )
        if not np.isfinite(new_vectors).all():
            raise FedEventError("The embedder must return finite vectors, with no NaN.")
        return [vector.tobytes() for vector in new_vectors]

    vectors = get_or_compute_values("vectors", embedder.fingerprint, texts, embed_missing)
    return np.stack([np.frombuffer(vector, np.float16) for vector in vectors], dtype=np.float32)
