"""The `fedevent` entry point: command registration and error output."""

import atexit
import gc
import logging
import os
import signal
import sys
from importlib.metadata import entry_points

from typer import Typer

from fedevent.cli import desk
from fedevent.cli.detect import run_detect_command, run_score_command
from fedevent.cli.train import run_align_command, run_train_command
from fedevent.errors import FedEventError, escape_control_characters, format_error

app = Typer(
    help="Federated, cross-lingual event detection in social media.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("detect")(run_detect_command)
app.command("watch")(desk.run_watch_command)
app.command("serve")(desk.run_serve_command)
app.command("search")(desk.run_search_command)
app.command("predict")(desk.run_predict_command)
app.command("digest")(desk.run_digest_command)
app.command("export")(desk.run_export_command)
app.command("score")(run_score_command)
app.command("train")(run_train_command)
app.command("align")(run_align_command)


class _EscapedLogRecord(logging.LogRecord):
    """A log record whose message has no terminal control characters, under any handler."""

    def getMessage(self) -> str:
        return escape_control_characters(super().getMessage())


def main() -> None:
    """Run the command line. After a success, skip the seconds that unloading torch would take."""
    is_successful = False

    def skip_teardown() -> None:
        if is_successful:
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)

    atexit.register(skip_teardown)  # first, so that it runs after the libraries' handlers
    try:
        run_command_line()
    except SystemExit as exit_request:
        is_successful = not exit_request.code
        raise


def run_command_line() -> None:
    """Run the command line, including the commands that other packages register."""
    gc.set_threshold(100_000)  # avoids repeated collections while torch and transformers load
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults for large tensors
    logging.setLogRecordFactory(_EscapedLogRecord)
    sys.excepthook = lambda _, error, __: print(format_error(error), end="", file=sys.stderr)
    for entry_point in entry_points(group="fedevent.commands"):
        app.add_typer(entry_point.load())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # runs cleanup handlers
    try:
        app()
    except (FedEventError, OSError) as error:
        sys.exit(escape_control_characters(f"Error: {error}"))
