"""Penalties that a federated algorithm adds to a client's training loss."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from fedevent.training.losses import compute_proximal_loss

type Regularizer = Callable[[nn.Module], Tensor]


class ProximalTerm:
    """The `Regularizer` mu / 2 * |weights - reference|^2."""

    def __init__(self, reference: Mapping[str, Tensor], mu: float) -> None:
        self.reference = {name: weight.detach().clone() for name, weight in reference.items()}
        self.mu = mu

    def __call__(self, model: nn.Module) -> Tensor:
        names, weights = zip(*model.named_parameters(), strict=True)
        return compute_proximal_loss(weights, [self.reference[name] for name in names], self.mu)
