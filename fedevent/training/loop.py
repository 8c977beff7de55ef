"""The one training loop, shared by every network and by LoRA adapters."""

from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from fedevent.common.memory import release_memory
from fedevent.errors import FedEventError
from fedevent.training.checkpoint import Checkpoint
from fedevent.training.regularizers import ProximalTerm, Regularizer


def seed_generators(*seeds: int) -> np.random.Generator:
    """Seed torch, which draws initial weights, and return a generator for everything else."""
    torch.manual_seed(sum(seeds) % 2**63)
    return np.random.default_rng(seeds)


def run_training_loop(
    model: nn.Module,
    losses: Iterable[Tensor],
    *,
    learning_rate: float,
    steps: int | None = None,
    weight_decay: float = 0,
    proximal_mu: float = 0,
    regularizer: Regularizer | None = None,
    other_rates: Mapping[nn.Module, float] | None = None,
    checkpoint: Checkpoint | None = None,
    progress: str | None = None,
) -> float | None:
    """Take an Adam step on each of `losses`, and return the mean of the last tenth, if any.

    Args:
        steps: Stop after this many. The rate then warms up for a tenth of them, and falls
            linearly to zero. Otherwise it is constant until `losses` ends.
        proximal_mu: The coefficient of FedProx's proximal term towards the initial weights.
        regularizer: A further term of each step's objective. The returned loss excludes both.
        other_rates: The learning rates of submodules that do not use `learning_rate`.
        checkpoint: Where to resume from, and to save to. `losses` must start at its step.
        progress: The label of a progress bar.
    """
    release_memory()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    proximal_term = ProximalTerm(model.state_dict(), proximal_mu) if proximal_mu else None
    regularizers = [term for term in (proximal_term, regularizer) if term]
    rate_overrides = {
        p: rate for module, rate in (other_rates or {}).items() for p in module.parameters()
    }
    rates = [rate_overrides.get(parameter, learning_rate) for parameter in parameters]
    groups = [
        {"params": [p for p, r in zip(parameters, rates, strict=True) if r == rate], "peak": rate}
        for rate in dict.fromkeys(rates)
    ]
    optimizer = torch.optim.Adam(groups, weight_decay=weight_decay, fused=True)
    initial_step = checkpoint.restore_state(model, optimizer) if checkpoint else 0
    remaining = islice(losses, steps and steps - initial_step)
    progress_bar = tqdm(
        remaining, progress, steps, initial=initial_step, disable=None if progress else True
    )
    loss_history: list[float] = []
    for step, loss in enumerate(progress_bar, initial_step):
        if not loss.isfinite():
            raise FedEventError(f"Training diverged: the loss at step {step} is {loss}.")
        loss_history.append(loss.item())
        optimizer.zero_grad()
        sum((term(model) for term in regularizers), loss).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        rate_factor = min((step + 1) / max(1, steps // 10), 1 - step / steps) if steps else 1
        for group in optimizer.param_groups:
            group["lr"] = rate_factor * group["peak"]
        optimizer.step()
        if checkpoint:
            checkpoint.save_state_if_due(model, optimizer, step + 1)
    release_memory()
    return (
        float(np.mean(loss_history[-max(1, len(loss_history) // 10) :])) if loss_history else None
    )
