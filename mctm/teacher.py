"""Target vectors that combine the untrained backbone's vectors of an event at three grains."""

from collections.abc import Sequence

import numpy as np
from sklearn.preprocessing import normalize

from fedevent.embedders.base import Embedder
from mctm.datasets import Triple
from mctm.recipe import Recipe


def compute_grain_targets(
    events: Sequence[Triple], embedder: Embedder, recipe: Recipe
) -> np.ndarray:
    """Return (B, D) unit rows: e(s p o) + a e(p o) + b e(o), minus the mean of the batch.

    a is `recipe.target_phrase_weight` and b is `recipe.target_object_weight`. Short phrases share
    a large common component, which would dominate cosines if the rows were not centered.
    """
    weights = 1, recipe.target_phrase_weight, recipe.target_object_weight
    targets = np.sum(
        [
            weight * embedder.embed([" ".join(event[first_role:]) for event in events])
            for first_role, weight in enumerate(weights)
            if weight
        ],
        axis=0,
    )
    return normalize(targets - targets.mean(axis=0))
