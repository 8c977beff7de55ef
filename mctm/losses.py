"""MCTM's losses. Vectors are (B, D) unit rows, one per event of a batch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mctm.recipe import Recipe


def compute_contrastive_loss(
    anchors: Tensor, positives: Tensor, negative_mask: Tensor, temperature: float
) -> Tensor:
    """Eq. 8 for each event: -log g(c, p) / (g(c, p) + sum_k g(c, c_k)), g = exp(a . b / t).

    `negative_mask` (B, B) selects each event's negatives c_k among `anchors`. Returns (B,).
    """
    positive_logits = (anchors * positives).sum(dim=1, keepdim=True)
    logits = torch.cat(
        [positive_logits, (anchors @ anchors.T).masked_fill(~negative_mask, -torch.inf)], dim=1
    )
    return -(logits / temperature).log_softmax(dim=1)[:, 0]


def combine_grain_losses(losses: Tensor, weights: Tensor, *, printed: bool = False) -> Tensor:
    """mean_b sum_j [J e_j l_j - log(J e_j)], for J grains' losses l and weights e, both (B, J).

    Equal weights give Eq. 8, and the logarithm keeps them from collapsing to one grain. The
    `printed` Eq. 16 is l_j - log e_j, in which the weights leave the encoder's gradient unchanged.
    """
    if printed:
        return (losses - weights.log()).sum(dim=1).mean()
    scaled_weights = weights * weights.shape[1]
    return (scaled_weights * losses - scaled_weights.log()).sum(dim=1).mean()


def compute_squared_cv(expert_values: Tensor) -> Tensor:
    """Eq. 22 and 23: the squared coefficient of variation of N experts' totals, from (B, N)."""
    totals = expert_values.sum(dim=0)
    return totals.var(correction=0) / totals.mean().square()


def compute_ranking_loss(
    anchors: Tensor, positives: Tensor, negatives: Tensor, temperature: float
) -> Tensor:
    """mean softplus((anchor . negative - anchor . positive) / t)."""
    return F.softplus((anchors * (negatives - positives)).sum(dim=1) / temperature).mean()


def compute_prototype_loss(first: Tensor, second: Tensor, recipe: Recipe) -> Tensor:
    """SWCC's clustering term, from two dropout views' (B, P) cosines with the prototypes.

    Each view predicts the other's balanced assignment, with a penalty on its own entropy.
    """
    loss = first.new_zeros(())
    for cosines, target_cosines in (first, second), (second, first):
        log_probabilities = (cosines / recipe.temperature).log_softmax(dim=1)
        targets = compute_sinkhorn_assignments(target_cosines, recipe)
        coefficients = targets + recipe.prototype_entropy_ratio * log_probabilities.exp()
        loss = loss - (coefficients * log_probabilities).mean() / 2
    return loss


@torch.no_grad()
def compute_sinkhorn_assignments(cosines: Tensor, recipe: Recipe) -> Tensor:
    """Return (B, P) assignments whose rows sum to 1 and whose columns have about equal sums."""
    log_probabilities = cosines / recipe.sinkhorn_epsilon
    for _ in range(recipe.sinkhorn_iterations):
        log_probabilities = log_probabilities.log_softmax(dim=0).log_softmax(dim=1)
    return log_probabilities.exp()
