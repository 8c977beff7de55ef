"""The losses that only the paper preset and its baselines use."""

from torch import Tensor
from torch.nn import functional as F


def compute_hinge_loss(positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """The mean of the non-zero max(positive - negative + margin, 0), or 0 if there is none.

    The arguments are matching distances within events and between them. This is the triplet loss
    where each match shares a post, and QSGNN's pairwise loss (the paper's Eq. 12) where not.
    """
    terms = (positive - negative + margin).relu()
    return terms.sum() / terms.count_nonzero().clamp(min=1)


def compute_orthogonality_loss(outputs: Tensor, events: Tensor) -> Tensor:
    """QSGNN's mean_ij (cos(h_i, h_j) - same_event(i, j))^2. Shapes: (B, D) and (B,)."""
    unit_outputs = F.normalize(outputs)
    return F.mse_loss(unit_outputs @ unit_outputs.T, (events[:, None] == events).float())


def compute_similarity_kl_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Mean KL(teacher || student) between posts' softmaxed cosines with anchor posts, (B, A)."""
    student, teacher = (F.log_softmax(side / temperature, dim=1) for side in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def compute_mutual_distillation_loss(
    outputs: Tensor, peer_outputs: Tensor, task_losses: Tensor
) -> Tensor:
    """Eq. 17: MSE(outputs, peer_outputs) / (both models' task losses). The peer is detached.

    The divisor is detached, or a model could shrink this term by fitting its labels worse. It is
    at least 1, or the weight would explode as a hinge loss nears zero.
    """
    return F.mse_loss(outputs, peer_outputs.detach()) / task_losses.detach().clamp(min=1)


def compute_structure_loss(
    positive: Tensor, negative: Tensor, teacher_positive: Tensor, teacher_negative: Tensor
) -> Tensor:
    """CLKD's mean of relu(positive - teacher_positive) + relu(teacher_negative - negative).

    It penalizes triplet distances that are less separated than the teacher's, and is 0 if empty.
    """
    violations = (positive - teacher_positive).relu() + (teacher_negative - negative).relu()
    return violations.sum() / max(1, len(violations))
