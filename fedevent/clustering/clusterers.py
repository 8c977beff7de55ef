"""Cluster link probabilities or distances, with no cluster count given.

Labels number the clusters from 0 with no gaps. A post in no cluster has the label -1.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from fedevent.common.defaults import ClustererKind

UNASSIGNED = -1


def cluster_links(
    probabilities: np.ndarray, threshold: float, clusterer: ClustererKind = ClustererKind.AVERAGE
) -> np.ndarray:
    """Cluster (N, N) `probabilities`. Average linkage merges while the mean reaches `threshold`."""
    if clusterer is ClustererKind.HDBSCAN:
        return run_hdbscan(convert_to_distances(probabilities))
    if len(probabilities) < 2:
        return np.full(len(probabilities), UNASSIGNED)
    tree = linkage(1 - squareform(probabilities, checks=False), "average")
    return renumber_clusters(fcluster(tree, 1 - threshold, "distance"))


def convert_to_distances(probabilities: np.ndarray) -> np.ndarray:
    """Return the (N, N) probabilities that two posts are about different events."""
    distances = 1 - probabilities
    np.fill_diagonal(distances, 0)
    return distances


def run_hdbscan(
    distances: np.ndarray, min_cluster_size: int = 5, min_samples: int = 3
) -> np.ndarray:
    """Cluster (N, N) `distances`."""
    from hdbscan import HDBSCAN  # slow to import, and not the default

    if len(distances) < min_cluster_size:
        return np.full(len(distances), UNASSIGNED)
    clusterer = HDBSCAN(min_cluster_size, min_samples, metric="precomputed")
    return clusterer.fit_predict(distances.astype(np.float64))


def renumber_clusters(labels: np.ndarray, min_size: int = 2) -> np.ndarray:
    """Remove the clusters of fewer than `min_size` posts, and close the gaps in the numbering."""
    values, indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_kept = (values != UNASSIGNED) & (sizes >= min_size)
    return np.where(is_kept, is_kept.cumsum() - 1, UNASSIGNED)[indices]


def assign_singleton_labels(labels: np.ndarray) -> np.ndarray:
    """Give each unassigned post a label of its own."""
    is_unassigned = labels == UNASSIGNED
    return np.where(is_unassigned, labels.max(initial=UNASSIGNED) + is_unassigned.cumsum(), labels)


def compute_group_modes(values: ArrayLike, by: ArrayLike) -> dict:
    """Return the most frequent of each group's `values`, ignoring missing ones."""
    counts = pd.DataFrame({"group": by, "value": values}).value_counts()
    return dict(counts.index[::-1])  # the most frequent comes last, and overwrites the others
