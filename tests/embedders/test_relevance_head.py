import numpy as np
import pytest

from fedevent.embedders.relevance_head import RelevanceHead
from fedevent.errors import FedEventError


def test_classes_have_equal_weight_whatever_their_sizes():
    vectors, labels = np.array([[3.0]] + [[1.0]] * 9), np.array([0] + [-1] * 9)
    head = RelevanceHead.fit_head([(vectors, labels)], ridge=1)
    assert head.weights == pytest.approx([0.5, -1])  # covariance 1 over variance 1 plus ridge
    assert head.score_embeddings(np.array([[3.0], [1]])) == pytest.approx([0.5, -0.5])


def test_sources_have_equal_weight_within_a_class():
    sources = [
        (np.full((size, 1), value), np.full(size, label))
        for size, value, label in [(2, 1.0, 0), (1, 0.0, -1), (20, -2.0, -1)]
    ]
    head = RelevanceHead.fit_head(sources, ridge=0.5)
    assert head.weights == pytest.approx([1 / (1.5 + 0.5), 0], abs=1e-6)


@pytest.mark.parametrize("label", [0, -1])
def test_head_of_one_class_scores_zero(label):
    head = RelevanceHead.fit_head([(np.eye(2), np.full(2, label))])
    assert head.score_embeddings(np.ones((3, 5))).tolist() == [0, 0, 0]


def test_saved_head_is_validated(tmp_path):
    RelevanceHead(np.array([2, 1], np.float32)).write_head(path := tmp_path / "head")
    assert RelevanceHead.read_head(path).score_embeddings(np.array([[3.0]])).tolist() == [7]
    with pytest.raises(FedEventError, match="dimension 3 does not match the model's 1"):
        RelevanceHead.read_head(path).score_embeddings(np.ones((1, 3)))
    RelevanceHead(np.array([np.nan], np.float32)).write_head(path)
    with pytest.raises(FedEventError, match="damaged"):
        RelevanceHead.read_head(path)
