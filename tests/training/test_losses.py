import math

import pytest
import torch

from fedevent.common.state_dicts import average_tensors
from fedevent.errors import FedEventError
from fedevent.paper.losses import (
    compute_hinge_loss,
    compute_mutual_distillation_loss,
    compute_orthogonality_loss,
    compute_similarity_kl_loss,
    compute_structure_loss,
)
from fedevent.training.loop import run_training_loop
from fedevent.training.losses import (
    compute_alignment_loss,
    compute_anchor_loss,
    compute_cosine_distillation_loss,
    compute_info_nce_loss,
    compute_link_loss,
    compute_proximal_loss,
)

SAME, SWAPPED = torch.eye(2), torch.eye(2).flip(0)


def test_link_loss_is_the_mean_over_counted_pairs():
    logits = torch.tensor([[0.0, math.log(3), 9.0]])  # probabilities 1/2 and 3/4, then ignored
    loss = compute_link_loss(
        logits, torch.tensor([[1.0, 0, 0]]), torch.tensor([[True, True, False]])
    )
    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2)


def test_info_nce_averages_both_directions():
    twice = torch.tensor([[1.0, 0], [1, 0]])  # against SAME, the logits are [[1, 1], [0, 0]]
    by_row, by_column = math.log(2), (math.log(1 + 1 / math.e) + math.log(1 + math.e)) / 2
    assert compute_info_nce_loss(SAME, twice, 1).item() == pytest.approx((by_row + by_column) / 2)


def test_each_of_the_three_alignment_terms_counts():
    # A swapped pair costs 1 / 0.05 and a matched one nothing. Each argument is in two terms.
    for arguments in (SWAPPED, SAME, SAME), (SAME, SWAPPED, SAME), (SAME, SAME, SWAPPED):
        assert compute_alignment_loss(*arguments).item() == pytest.approx(40)


def test_distillation_loss_is_mean_cosine_distance():
    assert compute_cosine_distillation_loss(
        SAME, torch.tensor([[0.6, 0.8], [0, 1]])
    ).item() == pytest.approx(0.2)


def test_anchor_loss_is_cross_entropy_over_centroids():
    loss = compute_anchor_loss(SAME, SAME, torch.tensor([0, 0]), 0.5)  # logits [2, 0], then [0, 2]
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)) + 1)


def test_hinge_loss_is_the_mean_of_the_terms_that_are_not_zero():
    positive, negative = torch.tensor([1.0, 4, 2]), torch.tensor([20.0, 6, 10])  # hinges 0, 8 and 2
    assert compute_hinge_loss(positive, negative, 10).item() == 5
    assert (
        compute_hinge_loss(positive[:1], negative[:1], 10).item()
        == compute_hinge_loss(positive[:0], negative[:0], 10).item()
        == 0
    )


def test_orthogonality_compares_cosines_with_labels():
    outputs = torch.tensor([[2.0, 0], [3, 4]])  # cosine 0.6, twice among the four pairs
    assert compute_orthogonality_loss(outputs, torch.tensor([0, 0])).item() == pytest.approx(
        0.4**2 / 2
    )
    assert compute_orthogonality_loss(outputs, torch.tensor([0, 1])).item() == pytest.approx(
        0.6**2 / 2
    )


def test_similarity_loss_is_the_divergence_from_the_teacher():
    teacher = torch.tensor([[math.log(3) / 2, 0]] * 2)  # 3/4 and 1/4, against the student's halves
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert compute_similarity_kl_loss(torch.zeros(2, 2), teacher, 0.5).item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("tasks", "expected"), [(4.0, 1.25), (0.01, 5)])
def test_mutual_loss_weakens_with_task_loss_and_trains_only_its_own_model(tasks, expected):
    outputs, peer, tasks = (
        torch.tensor(x, requires_grad=True) for x in ([1.0, 3], [0.0, 0], tasks)
    )
    (
        loss := compute_mutual_distillation_loss(outputs, peer, tasks)
    ).backward()  # the mean square is 5
    assert loss.item() == expected
    assert (outputs.grad is None, peer.grad is None, tasks.grad is None) == (False, True, True)


def test_structure_loss_penalizes_only_less_separated_triplets():
    positive, negative, teacher_positive, teacher_negative = torch.tensor(
        [[3.0, 1], [5, 9], [1, 2], [6, 4]]
    )
    assert (
        compute_structure_loss(positive, negative, teacher_positive, teacher_negative).item()
        == (2 + 0) / 2 + (1 + 0) / 2
    )


def test_proximal_loss():
    weights, start = [torch.tensor([1.0, 2]), torch.tensor([3.0])], [torch.ones(2), torch.ones(1)]
    assert compute_proximal_loss(weights, start, 0.4).item() == pytest.approx(0.2 * (0 + 1 + 4))


def test_training_converges_to_the_proximal_optimum():
    model = torch.nn.Linear(1, 1)
    start, losses = model.bias.item(), (model.bias.sum() / 2 for _ in range(300))
    run_training_loop(model, losses, steps=300, learning_rate=0.05, proximal_mu=2)
    assert model.bias.item() == pytest.approx(start - 0.25, abs=1e-3)  # 1/2 + 2 (b - start) = 0


def test_tensor_average_is_weighted():
    outputs = [torch.tensor([[1.0]]), torch.tensor([[0.2]])]
    assert average_tensors(outputs, [1, 3]).item() == pytest.approx(0.4)


def test_training_stops_at_a_nan():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(FedEventError, match="diverged"):
        run_training_loop(model, [model.bias.sum() * math.nan], steps=3, learning_rate=0.1)
