"""Benchmark FedEvent's interfaces and the baselines, as processes with empty vector caches."""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from fedevent.common.defaults import GLOBAL_MODEL, HISTORY_DAYS
from fedevent.data.messages import read_messages, read_predictions, write_messages
from fedevent.errors import FedEventError
from fedevent.metrics import score_predictions
from simulations.benchmark import loaded
from simulations.benchmark.inputs import resize_stream
from simulations.benchmark.linkage_settings import LINKAGE_CUT, NOISY_LINKAGE_MIN_SIZE
from simulations.benchmark.processes import OUT_OF_MEMORY, OUT_OF_TIME, measure_process
from simulations.client_files import find_client_files

BASELINES = [
    f"{baseline}{speed}"
    for baseline in ("bertopic", "hdbscan", "linkage", "hisevent")
    for speed in ("", "-fast")
]
# Each method's Python arguments. A detector takes one file, and a federation the directory.
DETECTOR_COMMANDS = {
    "detect": "-m fedevent detect {input} --out {out} --model {model}",
    "api": "-m simulations.benchmark.api {input} {out} {model}",
    **{
        baseline: "-m simulations.benchmark.baselines {input} {out} " + baseline + " {cut} {size}"
        for baseline in BASELINES
    },
}
FEDERATION_COMMANDS = {
    "simulate": "-m fedevent simulate {input} --out {out}/sites",
    "deploy": "-m simulations.benchmark.deploy {input} {out}",
}


@dataclass(frozen=True)
class BenchmarkResult:
    """The measurements of one process, and its mean scores per input unless it failed."""

    method: str
    inputs: list[str]
    messages: int
    seconds: float
    gigabytes: float
    failure: str | None
    scores: dict[str, dict[str, float | None] | None]


def run_benchmark(
    input_path: Path,
    methods: Sequence[str],
    sizes: Sequence[int],
    *,
    block_size: int | None = None,
    add_hashtag: bool = False,
    linkage_cut: float = LINKAGE_CUT,
    linkage_min_size: int | None = None,
    model_directory: Path = GLOBAL_MODEL,
    is_loaded: bool = False,
    timeout: float,
) -> Iterator[BenchmarkResult]:
    """Run `methods` on blocks 1 and later of the file, or of each file, at `input_path`.

    No method receives the labels that are scored. Only a federation receives block 0, labeled.

    Args:
        sizes: Message counts to which the longest stream is resized. 0 means the streams as given.
        block_size: Messages per block of a resized stream, by default all.
        add_hashtag: Add one hashtag to every fifth message of a resized stream.
        linkage_min_size: By default `NOISY_LINKAGE_MIN_SIZE` if the stream has chatter, or else 1.
        is_loaded: Exclude imports and the loading of models from the time.
    """
    files = find_client_files(input_path) if input_path.is_dir() else {input_path.stem: input_path}
    datasets = {
        name: read_messages(file, history_days=HISTORY_DAYS) for name, file in files.items()
    }
    methods = _resolve_methods(methods, datasets.values(), input_path.is_dir(), is_loaded)
    streams = {
        name: messages.query("block > 0") if messages["block"].any() else messages
        for name, messages in datasets.items()
    }
    longest_stream = max(streams.values(), key=len)
    exhausted_methods = set[str]()
    for size in sorted(sizes, key=lambda size: size or math.inf):
        inputs = (
            {str(size): resize_stream(longest_stream, size, block_size, add_hashtag)}
            if size
            else streams
        )
        for name, stream in inputs.items():
            with tempfile.TemporaryDirectory() as temporary_directory:
                file = Path(temporary_directory, "stream.jsonl")
                write_messages(stream.assign(event=None, chatter=False), file)
                default_min_size = NOISY_LINKAGE_MIN_SIZE if stream["chatter"].any() else 1
                min_size = linkage_min_size or default_min_size
                options = {"cut": linkage_cut, "size": min_size, "model": model_directory}
                for method in filter(DETECTOR_COMMANDS.__contains__, methods):
                    if size and method in exhausted_methods:
                        continue
                    result = _measure_method(
                        method, file, {name: stream}, timeout, is_loaded, **options
                    )
                    yield result
                    if result.failure in (OUT_OF_MEMORY, OUT_OF_TIME):
                        exhausted_methods.add(method)  # larger sizes would also fail
    for method in filter(FEDERATION_COMMANDS.__contains__, methods):
        with tempfile.TemporaryDirectory() as temporary_directory:
            client_directory = Path(temporary_directory)
            for entry in set(input_path.iterdir()) - set(files.values()):  # settings and embedders
                (client_directory / entry.name).symlink_to(entry.absolute())
            for name, messages in datasets.items():
                write_messages(_remove_later_labels(messages), client_directory / f"{name}.jsonl")
            yield _measure_method(method, client_directory, streams, timeout)


def _remove_later_labels(messages: pd.DataFrame) -> pd.DataFrame:
    is_history = messages["block"] == 0
    return messages.assign(
        event=messages["event"].where(is_history), chatter=messages["chatter"] & is_history
    )


def _resolve_methods(
    methods: Sequence[str], datasets: Collection[pd.DataFrame], is_directory: bool, is_loaded: bool
) -> Sequence[str]:
    """Validate `methods`, or return the defaults if there are none.

    A federation needs a directory in which each file has later blocks to score. It is a default
    only if each file also has events in block 0 to train on.
    """
    can_federate = is_directory and all(messages["block"].any() for messages in datasets)
    known_methods = [*DETECTOR_COMMANDS, *(FEDERATION_COMMANDS if can_federate else ())]
    if is_loaded:
        known_methods = ["api", *BASELINES]
    if unknown_methods := [method for method in methods if method not in known_methods]:
        raise FedEventError(
            f"Unknown method {unknown_methods[0]!r}. Choose from {', '.join(known_methods)}."
        )
    if set(methods or known_methods) & set(BASELINES) and not find_spec("bertopic"):
        raise FedEventError("Baselines need the 'benchmark' extra: pip install '.[benchmark]'.")
    has_history = all(messages.query("block == 0")["event"].notna().any() for messages in datasets)
    return methods or (known_methods if has_history or is_loaded else list(DETECTOR_COMMANDS))


def _measure_method(
    method: str,
    input_path: Path,
    streams: Mapping[str, pd.DataFrame],
    timeout: float,
    is_loaded: bool = False,
    **options: object,
) -> BenchmarkResult:
    with tempfile.TemporaryDirectory() as output_directory:
        templates = (DETECTOR_COMMANDS | FEDERATION_COMMANDS)[method].split()
        arguments = [
            template.format(input=input_path, out=output_directory, **options)
            for template in templates
        ]
        if is_loaded:
            arguments.insert(1, loaded.__name__)
        seconds, gigabytes, failure = measure_process(arguments, timeout)
        if is_loaded and not failure:
            seconds = float(Path(output_directory, loaded.SECONDS_FILE).read_text())
        scores = {}
        for name, stream in () if failure else streams.items():
            result_directory = (
                Path(output_directory, "sites", name)
                if method in FEDERATION_COMMANDS
                else Path(output_directory)
            )
            predictions = read_predictions(result_directory / "predictions.jsonl")
            scored_predictions = predictions[predictions["block"].isin(stream["block"])]
            scores[name] = score_predictions(scored_predictions, stream)["mean"]
    messages = sum(map(len, streams.values()))
    return BenchmarkResult(method, list(streams), messages, seconds, gigabytes, failure, scores)
