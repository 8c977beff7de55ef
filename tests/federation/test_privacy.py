import math

import pytest
import torch
from scipy.stats import norm

from fedevent.federation.privacy import PrivacyAccount, clip_and_add_noise, compute_delta


def test_delta_matches_the_gaussian_formula():
    assert compute_delta(1, 2) == pytest.approx(norm.cdf(0.5) - math.e * norm.cdf(-1.5))


def test_update_is_clipped_and_noised_and_uploads_compose(tmp_path):
    def compute_update(epsilon, filename):
        payload, download = ({"weight": torch.full((1, 10_000), value)} for value in (5.0, 1.0))
        return clip_and_add_noise(payload, download, epsilon, 2, tmp_path / filename)["weight"] - 1

    assert compute_update(10_000, "low-noise").mean() == pytest.approx(2 / 100, abs=0.002)
    # At epsilon 1 and delta 1e-5, the exact Gaussian mechanism's noise is 3.73 sensitivities.
    for _ in range(4):
        assert compute_update(1, "real").std() == pytest.approx(3.73 * 2 * 2, rel=0.05)
    account = PrivacyAccount.read_json(tmp_path / "real")
    assert (account.upload_count, account.mu) == (4, pytest.approx(2 / 3.73, rel=1e-3))
    assert compute_delta(account.epsilon, account.mu) == pytest.approx(1e-5)
