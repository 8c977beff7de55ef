from dataclasses import dataclass

import pytest

from fedevent.common.trials import run_pending_trials
from fedevent.errors import FedEventError


@dataclass
class FakeTrial:
    name: str
    run_count: int = 0
    should_fail: bool = False

    def is_complete(self):
        return self.run_count > 0


def run_fake_trials(trials):
    for trial in trials:
        if trial.should_fail:
            raise FedEventError("diverged")
        trial.run_count += 1
        yield 1.0


def test_failure_names_the_trial_and_rerun_skips_complete_trials():
    trials = [FakeTrial("a"), FakeTrial("b", should_fail=True), FakeTrial("c")]
    with pytest.raises(FedEventError, match=r"^b: diverged"):
        run_pending_trials(trials, run_fake_trials)
    assert [trial.run_count for trial in trials] == [1, 0, 0]
    trials[1].should_fail = False
    run_pending_trials(trials, run_fake_trials)
    assert [trial.run_count for trial in trials] == [1, 1, 1]


def test_runner_is_not_started_without_pending_trials():
    calls = []
    run_pending_trials([FakeTrial("a", run_count=1)], calls.append)
    assert calls == []
