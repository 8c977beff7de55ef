import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.special import expit
from scripted_models import build_threshold_scorer

from fedevent.errors import FedEventError
from fedevent.models.scorer import Scorer


def test_probability_is_the_mean_over_members():
    scorer = build_threshold_scorer("x", 0.5)
    scorer.std.fill_(2)
    scorer.output_bias[0] = 3
    logits = np.array([-2, 0, 1])
    probabilities = scorer.predict_probabilities({"x": np.array([0.4, 0.5, 0.55])})
    assert probabilities == pytest.approx((3 * expit(logits) + expit(logits + 3)) / 4, abs=1e-5)


def test_saved_scorer_reads_features_by_name_and_imputes_the_mean(tmp_path):
    scorer, values = Scorer(["b", "a"]), np.array([0.0, 1, 2])
    scorer.mean, scorer.std = torch.tensor([1.0, 7]), torch.tensor([2.0, 3])
    scorer.write_scorer(tmp_path / "scorer.safetensors")
    random_state = torch.get_rng_state()
    loaded = Scorer.read_scorer(tmp_path / "scorer.safetensors")
    assert torch.get_rng_state().equal(random_state)
    expected = scorer.predict_probabilities({"a": 7.0, "b": values})
    assert loaded.predict_probabilities({"b": values, "unknown": 9.0}).tolist() == expected.tolist()


def test_damaged_scorer_is_rejected(tmp_path):
    (tmp_path / "truncated").write_bytes(b"truncated")
    save_file(Scorer(["a"]).state_dict(), tmp_path / "without_names")
    for name in "truncated", "without_names", "absent":
        with pytest.raises(FedEventError, match=f"{name} is damaged"):
            Scorer.read_scorer(tmp_path / name)
