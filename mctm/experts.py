"""The triple mixture of experts, which computes the weights of an event's three grains."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mctm.recipe import Recipe


class RoutingOutput(NamedTuple):
    """The output of a group of N experts for B vectors."""

    score: Tensor  # (B,) E_j of Eq. 10-12
    gates: Tensor  # (B, N) G(x) of Eq. 13
    load_probabilities: Tensor  # (B, N) P(x, i): selection probability under resampled noise


class ExpertGroup(nn.Module):
    """One grain's experts, with a noisy top-k gate (Shazeer et al., 2017).

    The paper has one gate over all groups, but its top two experts would always leave one grain
    with zero weight, which makes Eq. 16 infinite.
    """

    def __init__(self, input_width: int, expert_count: int, recipe: Recipe) -> None:
        super().__init__()
        self.top_k = min(recipe.active, expert_count)
        self.is_learned, self.min_noise = recipe.routing == "learned", recipe.min_gate_noise
        self.gate = nn.Parameter(torch.zeros(input_width, expert_count))
        self.noise = nn.Parameter(torch.zeros(input_width, expert_count))
        self.experts = nn.Linear(input_width, expert_count * recipe.expert_width)
        self.weights = nn.Parameter(0.1 * torch.randn(expert_count, recipe.expert_width))

    def forward(self, vectors: Tensor) -> RoutingOutput:
        clean_logits = vectors @ self.gate  # (B, N)
        noise_std = F.softplus(vectors @ self.noise) + self.min_noise
        if not self.is_learned:
            clean_logits, noise_std = torch.zeros_like(clean_logits), torch.ones_like(noise_std)
        noisy_logits = (
            clean_logits + noise_std * torch.randn_like(clean_logits)
            if self.training
            else clean_logits
        )
        gates, load_probabilities = compute_top_k_gates(
            noisy_logits, clean_logits, noise_std, self.top_k
        )
        outputs = self.experts(vectors).relu().unflatten(1, self.weights.shape).softmax(dim=2)
        return RoutingOutput(
            (gates * (outputs * self.weights).sum(dim=2)).sum(dim=1), gates, load_probabilities
        )


def compute_top_k_gates(
    noisy_logits: Tensor, clean_logits: Tensor, noise_std: Tensor, top_k: int
) -> tuple[Tensor, Tensor]:
    """Return G = softmax(top-k(noisy)) and P = Phi((clean_i - t_i) / noise_std_i), each (B, N).

    t_i is the k-th largest noisy logit among the other experts.
    """
    if top_k == noisy_logits.shape[1]:
        return noisy_logits.softmax(dim=1), torch.ones_like(noisy_logits)
    top = noisy_logits.topk(top_k + 1)
    selected_mask = torch.zeros_like(noisy_logits, dtype=torch.bool).scatter(
        1, top.indices[:, :-1], True
    )
    threshold = torch.where(selected_mask, top.values[:, -1:], top.values[:, -2:-1])
    gates = noisy_logits.masked_fill(~selected_mask, -torch.inf).softmax(dim=1)
    return gates, torch.special.ndtr((clean_logits - threshold) / noise_std)
