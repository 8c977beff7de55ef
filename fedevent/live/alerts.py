"""Record an alert when an event starts or bursts, and deliver each alert at least once."""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import httpx
import numpy as np
import pandas as pd
from scipy.stats import binom

from fedevent.errors import FedEventError
from fedevent.live.desk import Desk
from fedevent.output.views import HOUR, get_events
from fedevent.tracking.store import StateStore, convert_to_rows

BURST_WINDOW = HOUR
BASELINE_WINDOW = 24 * HOUR
MIN_RATE_RATIO = 3
SIGNIFICANCE = 1e-6
COOLDOWN = 24 * HOUR  # between two alerts for one event
LISTED_ID_COUNT = 10
WEBHOOK_TIMEOUT_SECONDS = 5
WEBHOOK_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)


def compute_burst_p_values(event_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Test at each of `times` whether the rate in `BURST_WINDOW` exceeds the baseline's multiple.

    This is the exact conditional test of two Poisson rates (Przyborowski and Wilenski, 1940): given
    the sum of both windows' counts, the count of one is binomial. `event_times` must be sorted.
    """
    end, middle, start = (
        np.searchsorted(event_times, times - offset, side="right")
        for offset in (0, BURST_WINDOW, BURST_WINDOW + BASELINE_WINDOW)
    )
    exposure = MIN_RATE_RATIO * BURST_WINDOW
    return binom.sf(end - middle - 1, end - start, exposure / (exposure + BASELINE_WINDOW))


def record_splits(store: StateStore, results: pd.DataFrame, min_size: int) -> None:
    """Count the messages that `results` will move out of events of at least `min_size`.

    An event whose messages are mostly those is a part of a known event, so it has not started.
    """
    rows = store.execute(
        """SELECT value ->> 1, count(*) FROM json_each(?) AS results
        CROSS JOIN messages ON messages.key = value ->> 0 JOIN events USING (event)
        WHERE event != value ->> 1 AND size >= ? GROUP BY 1""",
        list(convert_to_rows(results[["key", "event"]])),
        min_size,
    )
    for event, count in rows.fetchall():
        store.set_setting(f"moved_count:{event}", _get_moved_count(store, event) + count)


def _get_moved_count(store: StateStore, event: int) -> int:
    return store.get_setting(f"moved_count:{event}", 0)


def record_alerts(
    store: StateStore, added: pd.DataFrame, previous_sizes: dict[int, int], min_size: int
) -> None:
    """Alert for the events that the `added` messages brought to `min_size`, or made burst."""
    alerts = []
    for event, summary in get_events(store, previous_sizes).items():
        last_time = store.get_value("SELECT max(time) FROM alerts WHERE event = ?", event)
        start_size = max(min_size, 2 * _get_moved_count(store, event))
        if last_time is None and previous_sizes[event] < start_size <= summary["size"]:
            sql = "SELECT time FROM messages WHERE event = ? ORDER BY time LIMIT 1 OFFSET ?"
            alerts.append(
                (
                    store.get_value(sql, event, start_size - 1) or time.time(),
                    event,
                    "start",
                    summary,
                )
            )
        elif previous_sizes[event] >= min_size:
            times = np.sort(added["time"][added["event"].isin([event])].dropna().to_numpy())
            times = times[times > (last_time or -np.inf) + COOLDOWN]
            if (burst_time := _find_burst_time(store, event, times)) is not None:
                alerts.append((burst_time, event, "burst", summary))
    for alert_time, event, kind, summary in sorted(alerts):
        ids = store.execute(
            "SELECT id FROM messages WHERE event = ? AND time <= ? ORDER BY time DESC LIMIT ?",
            *(event, alert_time, LISTED_ID_COUNT),
        )
        content = {
            "kind": kind,
            "event": event,
            "time": datetime.fromtimestamp(alert_time, UTC).isoformat(timespec="seconds"),
            **{name: summary[name] for name in ("story", "title", "keywords", "places", "size")},
            "ids": [json.loads(id_) for (id_,) in ids][::-1],
        }
        sql = "INSERT INTO alerts (event, time, content) VALUES (?, ?, ?)"
        store.execute(sql, event, alert_time, json.dumps(content))


def _find_burst_time(store: StateStore, event: int, times: np.ndarray) -> float | None:
    """Return the first of the sorted `times` at which `event` bursts."""
    if not len(times):
        return None
    rows = store.execute(
        "SELECT time FROM messages WHERE event = ? AND time BETWEEN ? AND ? ORDER BY time",
        *(event, times[0] - BURST_WINDOW - BASELINE_WINDOW, times[-1]),
    )
    p_values = compute_burst_p_values(np.array([row[0] for row in rows]), times)
    return next(iter(times[p_values < SIGNIFICANCE].tolist()), None)


class AlertChannel:
    """Sends the alerts after a cursor, which the state stores. A new channel skips earlier ones."""

    def __init__(self, desk: Desk, name: str, send_alert: Callable[[dict], None]) -> None:
        self.desk, self.send_alert, self._setting = desk, send_alert, f"last_alert:{name}"
        with desk.open_writer() as store:
            latest = store.get_value("SELECT ifnull(max(alert), 0) FROM alerts")
            store.set_setting(self._setting, store.get_setting(self._setting, latest))

    def send_pending_alerts(self) -> None:
        with self.desk.open_reader() as store:
            sql = "SELECT alert, content FROM alerts WHERE alert > ? ORDER BY alert"
            rows = store.execute(sql, store.get_setting(self._setting, 0)).fetchall()
        last_sent = None
        try:
            for alert, content in rows:
                self.send_alert({"alert": alert} | json.loads(content))
                last_sent = alert
        finally:
            if last_sent:
                with self.desk.open_writer() as store:
                    store.set_setting(self._setting, last_sent)


def check_webhook_url(url: str) -> None:
    try:
        is_valid = httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host
    except httpx.InvalidURL:
        is_valid = False
    if not is_valid:
        raise FedEventError(f"--webhook must be an http or https URL, got {url!r}.")


class WebhookChannel(AlertChannel):
    """Posts alerts to a URL. One that is not accepted stays pending, across restarts too."""

    def __init__(self, desk: Desk, url: str) -> None:
        super().__init__(desk, hashlib.sha256(url.encode()).hexdigest(), partial(_post_alert, url))
        self._retry_time = 0.0

    def try_pending_alerts(self) -> None:
        if time.monotonic() >= self._retry_time:
            try:
                self.send_pending_alerts()
            except FedEventError as error:
                logger.warning("%s Retrying in %d s.", error, WEBHOOK_RETRY_SECONDS)
                self._retry_time = time.monotonic() + WEBHOOK_RETRY_SECONDS


def _post_alert(url: str, alert: dict) -> None:
    """Follows no redirect and no proxy. The error omits `url`, which is often a secret."""
    prefix = f"The webhook did not accept alert {alert['alert']}"
    try:
        response = httpx.post(url, json=alert, timeout=WEBHOOK_TIMEOUT_SECONDS, trust_env=False)
    except httpx.HTTPError as error:
        raise FedEventError(f"{prefix}: {type(error).__name__}.") from error
    if not response.is_success:
        raise FedEventError(f"{prefix}: status {response.status_code}.")
