"""An origin for cosines that does not depend on the posts, which may all be about one event."""

import numpy as np
from sklearn.preprocessing import normalize

from fedevent.embedders.base import Embedder
from fedevent.embedders.cache import embed_with_cache

REFERENCE_SENTENCES = (
    "Parliament passes the new budget",
    "Heavy rain floods the old town",
    "The home side wins in extra time",
    "Shares fall as profits disappoint",
    "Police arrest two men after a robbery",
    "Her new album tops the charts",
    "Doctors warn of a flu outbreak",
    "The phone goes on sale next month",
    "Troops withdraw from the border",
    "I had a lovely weekend with my family",
    "Trains are cancelled because of a strike",
    "Astronomers find a distant planet",
)


def compute_reference_vector(embedder: Embedder) -> np.ndarray:
    """Return the mean vector of sentences on unrelated topics."""
    return embed_with_cache(embedder, REFERENCE_SENTENCES).mean(axis=0)


def center_embeddings(vectors: np.ndarray, embedder: Embedder) -> np.ndarray:
    """Return unit rows about the midpoint of their own mean and the reference vector."""
    return normalize(vectors - (vectors.mean(axis=0) + compute_reference_vector(embedder)) / 2)
