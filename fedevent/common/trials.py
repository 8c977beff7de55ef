"""The resumable experiment runner: run only the trials that have no stored result."""

import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Protocol

from fedevent.errors import FedEventError

log = logging.getLogger(__name__)


class ResumableTrial(Protocol):
    """One run of an experiment, whose result is stored atomically."""

    @property
    def name(self) -> str:
        """Identifies the trial in logs and errors."""

    def is_complete(self) -> bool:
        """Return whether this trial's result is stored."""


def run_pending_trials[T: ResumableTrial](
    trials: Iterable[T], run_trials: Callable[[list[T]], Generator[float]]
) -> None:
    """Run the incomplete `trials`, log their progress, and name the trial in any error.

    Args:
        run_trials: Given the pending trials, stores each result in order and then yields that
            trial's duration in seconds. It is not called if every trial is complete.
    """
    if not (pending := [trial for trial in trials if not trial.is_complete()]):
        return
    log.info("Pending runs: %d", len(pending))
    with closing(run_trials(pending)) as durations:
        for number, trial in enumerate(pending, 1):
            try:
                seconds = next(durations)
            except FedEventError as error:
                raise FedEventError(f"{trial.name}: {error}\nFinished runs are kept.") from error
            log.info("%d of %d: %s took %.0f s", number, len(pending), trial.name, seconds)
