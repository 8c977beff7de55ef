import numpy as np
import pytest
import torch

from fedevent.features.cluster_features import Candidates
from fedevent.training.scorer_trainer import (
    ExampleSet,
    ScorerTrainConfig,
    compute_membership_targets,
    compute_pair_targets,
    compute_singleton_targets,
    train_scorer,
)

CLUSTER_EVENTS = [[7, 7, 7, 9], [7, 7], [-1, -1], [9] + [-1] * 7]  # -1 is chatter
EVENTS = np.concatenate(CLUSTER_EVENTS)
LABELS = np.arange(4).repeat(list(map(len, CLUSTER_EVENTS)))


def test_pair_target_is_the_probability_that_two_event_posts_agree():
    pairs = Candidates(np.array([1, 2, 0]), np.array([0, 0, 3]), {})
    targets, weights = compute_pair_targets(pairs, LABELS, EVENTS)
    assert targets == pytest.approx([3 / 4, 0, 1 / 4 * 4 / 8])
    expected = [1, 0.3, 0.3] * np.sqrt(np.array([2, 2, 4]) / 16)
    assert weights == pytest.approx(expected / np.sqrt(expected.sum()))


def test_membership_target_needs_another_post_of_the_same_event():
    expected = {(0, 0): 1, (4, 0): 1, (3, 0): 0, (8, 0): 1 / 3, (6, 2): 0, (3, 3): 4 / 8, (3, 1): 0}
    posts, clusters = np.array(list(expected)).T
    targets, _ = compute_membership_targets(Candidates(posts, clusters, {}), LABELS, EVENTS)
    assert targets == pytest.approx(list(expected.values()))


def test_singleton_target_needs_a_small_event_with_another_post():
    events, posts = np.array([7, 7, 7, 8, 8, 9, -1, -1]), np.array([0, 3, 5, 6])
    pairs = Candidates(posts, posts, {})
    targets, _ = compute_singleton_targets(pairs, events, max_event_size=2, min_event_count=3)
    assert targets.tolist() == [False, True, False, False]
    assert not compute_singleton_targets(pairs, events, min_event_count=5)[0].any()


def test_trained_scorer_predicts_the_weighted_mean_target():
    torch.manual_seed(0)
    examples, targets = ExampleSet(), np.array([0.0, 1, 0, 1])
    features = {"x": np.array([10, 10, 20, 20])}
    examples.add_examples(features, targets, np.array([4.0, 1, 1, 4]))
    config = ScorerTrainConfig(steps=150, batch_size=256, learning_rate=0.02, feature_noise=0)
    scorer = train_scorer([examples], config)
    assert scorer.predict_probabilities(features) == pytest.approx([0.2, 0.2, 0.8, 0.8], abs=0.05)
