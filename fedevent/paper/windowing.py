"""Cluster a block of any size through a routine that scores every pair in a window."""

from collections.abc import Callable
from math import ceil

import numpy as np
import pandas as pd

from fedevent.clustering.clusterers import compute_group_modes
from fedevent.common.detection_config import DetectionConfig

ROWS_PER_REPRESENTATIVE = 4


def cluster_in_windows(
    order: np.ndarray,
    cluster_rows: Callable[[np.ndarray], np.ndarray],
    window: int = DetectionConfig.window_size,
) -> np.ndarray:
    """Return a cluster number for each row, taking the rows in `order`.

    Each window is clustered alone. Then so is a sample of all those clusters, recursively, and each
    cluster takes the most frequent label of its sample. Time grows linearly with the rows.
    """
    labels = np.full(len(order), -1)
    for rows in np.array_split(order, ceil(len(order) / window)):
        labels[rows] = labels.max() + 1 + cluster_rows(rows)
    if len(order) <= window:
        return labels
    sampled = order[
        _sample_representatives(labels[order], max(window, len(order) // ROWS_PER_REPRESENTATIVE))
    ]
    sample_labels = cluster_in_windows(
        np.arange(len(sampled)), lambda rows: cluster_rows(sampled[rows]), window
    )
    merged_labels = sample_labels.max() + 1 + np.arange(labels.max() + 1)
    for label, sample_label in compute_group_modes(sample_labels, by=labels[sampled]).items():
        merged_labels[label] = sample_label
    return merged_labels[labels]


def _sample_representatives(labels: np.ndarray, count: int) -> np.ndarray:
    """Choose `count` indices at random, from each cluster nearly in proportion to its size."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    clusters = pd.Series(labels[shuffled]).groupby(labels[shuffled])
    priority = (clusters.cumcount() + 0.5) / clusters.transform("size") ** 0.75
    return np.sort(shuffled[np.argsort(priority.to_numpy(), kind="stable")[:count]])
