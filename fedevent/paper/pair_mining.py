"""Choose the pairs of a batch that a hinge loss compares.

A pair is an index into the flattened (B, B) distances. Each function returns positive pairs, and
the negative pair that each is compared with.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

Pairs = tuple[Tensor, Tensor]


def compute_squared_distances(outputs: Tensor) -> Tensor:
    """Return the (B, B) squared Euclidean distances."""
    squared_norms = outputs.square().sum(dim=1)
    return torch.addmm(squared_norms[:, None] + squared_norms, outputs, outputs.T, alpha=-2)


def sample_random_pairs(events: Tensor, negative_count: int) -> Pairs:
    """QSGNN: match each positive pair with `negative_count` random negative pairs."""
    same_event = events[:, None] == events
    positives, negatives = (
        mask.flatten().nonzero()[:, 0] for mask in (same_event.triu(1), ~same_event)
    )
    if not len(negatives):
        return negatives, negatives
    return positives.repeat(negative_count), negatives[
        torch.randint(len(negatives), (negative_count * len(positives),))
    ]


def mine_violating_triplets(distances: Tensor, events: Tensor, margin: float) -> Pairs:
    """KPGNN: match each positive pair (a, p) with a random n where d(a, n) < d(a, p) + margin."""
    same_event = events[:, None] == events
    negative_distances, nearest_first = (
        distances.detach().masked_fill(same_event, torch.inf).sort(dim=1)
    )
    violation_counts = torch.searchsorted(
        negative_distances, distances.detach() + margin
    )  # (B, B) counts
    anchor, positive = (same_event.triu(1) & (violation_counts > 0)).nonzero().T
    rank = (torch.rand(len(anchor)) * violation_counts[anchor, positive]).long()
    return anchor * len(events) + positive, anchor * len(events) + nearest_first[anchor, rank]


@torch.no_grad()
def mine_pseudo_labeled_pairs(
    outputs: Tensor, centroids: Tensor, known_count: int, novel_count: int
) -> Pairs:
    """QSGNN without labels: compare posts by their cosines with known events' centroids.

    Each post is paired with its most and least similar posts: `known_count` of each if the entropy
    of its cosines is at most the median, and otherwise `novel_count`.
    """
    size, cosines = len(outputs), F.normalize(outputs) @ centroids.T
    entropy = torch.special.entr(cosines.softmax(dim=1)).sum(dim=1)
    pair_counts = torch.where(entropy <= entropy.median(), known_count, novel_count)
    similarities = F.normalize(cosines) @ F.normalize(cosines).T
    count = min(max(known_count, novel_count), (size - 1) // 2)
    positives = similarities.fill_diagonal_(-torch.inf).topk(count).indices
    negatives = similarities.fill_diagonal_(torch.inf).topk(count, largest=False).indices
    is_selected, row_offsets = (
        torch.arange(count) < pair_counts[:, None],
        size * torch.arange(size)[:, None],
    )
    return (row_offsets + positives)[is_selected], (row_offsets + negatives)[is_selected]
