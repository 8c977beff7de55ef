"""Following files and pipes, alerts and their delivery."""

import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from live_desk import add_stream, create_desk, create_watcher, read_topic_events
from stream_builder import build_stream

from fedevent import EventDetector
from fedevent.errors import FedEventError
from fedevent.live.alerts import AlertChannel, WebhookChannel, compute_burst_p_values
from fedevent.tracking import incremental
from fedevent.tracking.state import read_state

MONDAY, TUESDAY = build_stream({14: {0: 4, 1: 2}}), build_stream({15: {0: 2, 1: 2}})
LINES = MONDAY.to_json(orient="records", lines=True)


@pytest.fixture
def desk(lexical_model, tmp_path):
    return create_desk(lexical_model, tmp_path / "state")


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def read_inbox(desk, inbox):
    """Read as a new process would, and return the stored texts and the error count."""
    watcher = create_watcher(desk)
    list(watcher.follow_path(inbox, once=True))
    return read_state(desk.directory).messages["text"].tolist(), watcher.error_count


def collect_alerts(desk, *streams):
    alerts = []
    channel = AlertChannel(desk, "test", alerts.append)
    for stream in streams:
        add_stream(desk, stream)
        channel.send_pending_alerts()
    return alerts


def test_event_is_alerted_once_when_it_reaches_the_alert_size(desk):
    alerts = collect_alerts(desk, MONDAY, MONDAY, TUESDAY)
    assert [(a["kind"], a["event"], a["time"], a["ids"]) for a in alerts] == [
        ("start", 0, "2024-03-14T09:28:00+00:00", ["14-0-0", "14-0-1", "14-0-2"]),
        ("start", 1, "2024-03-15T09:07:00+00:00", ["14-1-0", "14-1-1", "15-1-0"]),
    ]


def test_part_of_a_known_event_is_alerted_once_half_of_its_posts_are_new(desk):
    """Topic 1's first three posts are clustered with topic 0, and then apart from it."""
    first = build_stream({14: {0: 6, 1: 3}})
    assert len(collect_alerts(desk, first.assign(event=0))) == 1
    with desk.open_writer() as store:
        store.execute("UPDATE messages SET label = '1' WHERE id LIKE '%-1-%'")
    later = build_stream({15: {0: 1, 1: 3}})
    assert collect_alerts(desk, later[:3]) == []
    assert read_topic_events(desk) == {0: {0}, 1: {1}}
    (alert,) = collect_alerts(desk, later[3:])
    assert (alert["kind"], alert["event"], alert["size"]) == ("start", 1, 6)


def test_burst_p_value_is_a_binomial_tail():
    # Two of three messages are in the last hour, whose share of the exposure is 3 / (3 + 24).
    (p_value,) = compute_burst_p_values(np.array([0, 7000, 7200]), np.array([7200]))
    assert p_value == pytest.approx(3 * (1 / 9) ** 2 * (8 / 9) + (1 / 9) ** 3)


@pytest.mark.parametrize(
    ("interval", "expected"), [("1min", ["start", "burst"]), ("1h", ["start"])]
)
def test_burst_depends_on_the_rate_not_the_count(desk, interval, expected):
    times = pd.date_range("2024-03-15 23:50", periods=20, freq=interval)
    later = build_stream({15: {0: 20}}).assign(created_at=times)
    assert [alert["kind"] for alert in collect_alerts(desk, MONDAY, later)] == expected


def test_events_continue_beyond_the_context_and_blocks_stay_in_date_order(desk, monkeypatch):
    monkeypatch.setattr(incremental, "CONTEXT_SIZE", 2)
    monkeypatch.setattr(incremental, "MAX_BATCH_SIZE", 6)
    for stream in MONDAY, build_stream({17: {2: 9}}), TUESDAY:
        add_stream(desk, stream)
    assert read_topic_events(desk) == {0: {0}, 1: {1}, 2: {2}}
    assert read_state(desk.directory).messages["block"].tolist() == [0] * 6 + [2] * 9 + [1] * 4


def test_posts_without_ids_or_times_get_positions_and_their_arrival_time(desk):
    add_stream(desk, ["bad bag", "https://a.invalid"])
    add_stream(desk, ["bad bag", "bad ban"])
    messages = read_state(desk.directory).messages
    assert messages["id"].tolist() == [0, 1, 2]
    assert (messages["time"] > pd.Timestamp.now("UTC").timestamp() - 3600).all()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", LINES), ("a.csv", MONDAY.to_csv(columns=["id", "event", "text"]))],
    ids=["jsonl", "csv"],
)
def test_half_written_file_is_stored_once(desk, inbox, name, content):
    for end in -20, None, None:
        (inbox / name).write_text(content[:end])
        result = read_inbox(desk, inbox)
    assert result == (MONDAY["text"].tolist(), 0)


def test_replaced_file_is_read_from_its_start_and_bad_files_are_skipped(desk, inbox, caplog):
    (inbox / "a.jsonl").write_text(LINES)
    read_inbox(desk, inbox)
    (inbox / "a.jsonl").write_text(TUESDAY.to_json(orient="records", lines=True) * 2)
    (inbox / "b.csv").write_text("name\nx\n")
    (inbox / "c.jsonl").write_text("{\n" * 200)
    assert read_inbox(desk, inbox) == ([*MONDAY["text"], *TUESDAY["text"]], 2)


def test_invalid_lines_of_a_pipe_are_skipped(desk, monkeypatch):
    errors = []
    monkeypatch.setattr("fedevent.live.watcher.logger.error", lambda _, error: errors.append(error))
    reader, writer = os.pipe()
    os.write(writer, b'{"text": \n\n' + LINES.encode() + b"\xff\n[1]")
    os.close(writer)
    list(create_watcher(desk).follow_pipe(reader))
    os.close(reader)
    assert len(read_state(desk.directory).messages) == 6
    assert [error.split(":")[0] for error in errors] == [f"Skipped line {n}" for n in (1, 9, 10)]


def test_killed_transaction_leaves_the_committed_messages(desk):
    add_stream(desk, MONDAY)
    program = f"""
import os, sqlite3
connection = sqlite3.connect({str(desk.directory / "state.sqlite")!r})
connection.execute("PRAGMA cache_size = 1")
connection.execute("UPDATE messages SET text = hex(randomblob(99999))")
os.kill(os.getpid(), {signal.SIGKILL})"""
    subprocess.run([sys.executable, "-c", program], check=False)
    assert (desk.directory / "state.sqlite-journal").exists()
    add_stream(desk, pd.concat([MONDAY, TUESDAY]))
    expected = [*MONDAY["text"], *TUESDAY["text"]]
    assert read_state(desk.directory).messages["text"].tolist() == expected


def test_failure_within_a_batch_stores_none_of_it(desk, inbox, monkeypatch):
    (inbox / "a.jsonl").write_text(LINES)
    with monkeypatch.context() as patch:
        patch.setattr("fedevent.live.watcher.record_alerts", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            read_inbox(desk, inbox)
    assert read_state(desk.directory).messages.empty
    assert read_inbox(desk, inbox) == (MONDAY["text"].tolist(), 0)


def test_saving_does_not_discard_what_was_added_since_loading(desk):
    add_stream(desk, MONDAY)
    detector = EventDetector.load(desk.directory)
    detector.save(desk.directory)
    add_stream(desk, TUESDAY)
    with pytest.raises(FedEventError, match="has changed since it was loaded"):
        detector.save(desk.directory)


def test_webhook_gets_a_rejected_alert_again_after_a_restart(desk):
    statuses, received = [500, 204, 204], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses.pop(0))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook"
        channel = WebhookChannel(desk, url)
        add_stream(desk, pd.concat([MONDAY, TUESDAY]))
        channel.try_pending_alerts()
        for _ in range(2):
            WebhookChannel(desk, url).send_pending_alerts()
        server.shutdown()
    assert [alert["alert"] for alert in received] == [1, 1, 2]
