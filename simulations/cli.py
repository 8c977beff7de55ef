"""The commands that simulate federations. Each imports its heavy dependencies when it runs."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer, echo

from fedevent.cli.detect import (
    ColumnOption,
    DayfirstOption,
    EncodingOption,
    SheetOption,
    TimezoneOption,
    parse_columns,
)
from fedevent.common.cli_options import (
    ClustererOption,
    EmbedderOption,
    OutOption,
    SeedOption,
    SetOption,
    TimeoutOption,
)
from fedevent.common.console import configure_logging
from fedevent.common.defaults import ADAPTER_STEPS, GLOBAL_MODEL, TIMEOUT, LabelScope, Preset
from fedevent.errors import FedEventError
from simulations import DEMO_DIRECTORY
from simulations.benchmark.linkage_settings import LINKAGE_CUT, NOISY_LINKAGE_MIN_SIZE
from simulations.partition.config import (
    DIRICHLET_ALPHA,
    HUB_FRACTION,
    PartitionConfig,
    PartitionKind,
)
from simulations.reproduce.cli import run_prepare_command, run_reproduce_command

app = Typer()

# The parameters of `simulate` and `compare`, which a setting of the same name would replace.
_OPTION_NAMES = (
    *("strategy", "strategies", "seeds", "budgets", "figures", "timeout", "folder", "out"),
    *("curves", "curve_blocks", "jobs", "engine"),
)

ClientDirectoryArgument = Annotated[
    Path, Argument(metavar="DIR", help="One file of messages for each client.")
]
RunDirectoryOption = Annotated[Path, Option("--out", metavar="RUN", help="The output directory.")]
PresetOption = Annotated[Preset, Option(help="Link GATs, or the method of the FedEvent paper.")]
LabelsOption = Annotated[
    LabelScope, Option(help="Train on block 0's labels, or also on later ones once detected.")
]
CurvesOption = Annotated[
    bool, Option("--curves", help="Also detect and score after each round on block 0.")
]
CurveBlocksOption = Annotated[
    int | None, Option(min=1, metavar="N", help="Like --curves, on the first N test blocks only.")
]


@app.command("demo")
def run_demo_command(output_directory: RunDirectoryOption = Path("runs/demo")) -> None:
    """Score four clients in three languages, alone and federated with event anchors."""
    from simulations.client_files import find_client_files
    from simulations.launcher import start_engine

    with start_engine(len(find_client_files(DEMO_DIRECTORY)), log_rounds=True) as engine:
        from simulations.demo_run import run_demo  # the engine starts during this import

        echo(run_demo(output_directory, engine))
    echo(f"Report: {output_directory / 'report.html'}")


@app.command("partition")
def run_partition_command(
    file: Annotated[Path, Argument(help="Messages, in any format that 'detect' reads.")],
    client_count: Annotated[int, Option("--clients", min=1, help="The number of clients.")],
    kind: Annotated[PartitionKind, Option("--by", help="How to assign messages to clients.")],
    output_directory: OutOption,
    unlabeled_fraction: Annotated[
        float,
        Option(
            "--unlabelled",
            "--unlabeled",
            help="The fraction of clients with no labels to train on. A hub is not counted.",
        ),
    ] = 0,
    alpha: Annotated[
        float | None,
        Option(
            help=f"The Dirichlet concentration. Lower is less even. Default: {DIRICHLET_ALPHA}."
        ),
    ] = None,
    hub_fraction: Annotated[
        float | None, Option(help=f"The hub's fraction of the messages. Default: {HUB_FRACTION}.")
    ] = None,
    seed: SeedOption = 0,
    column: ColumnOption = None,
    encoding: EncodingOption = None,
    timezone: TimezoneOption = None,
    dayfirst: DayfirstOption = None,
    sheet: SheetOption = None,
) -> None:
    """Split one file into a federation's directory, with a figure of the result."""
    config = PartitionConfig(client_count, kind, unlabeled_fraction, alpha, hub_fraction, seed)

    from fedevent.data.read_options import ReadOptions
    from simulations.partition.writer import FIGURE_FILE, partition_file

    read_options = ReadOptions.from_options(
        columns=parse_columns(column),
        encoding=encoding,
        timezone=timezone,
        dayfirst=dayfirst,
        sheet=sheet,
    )
    sizes = list(map(len, partition_file(file, output_directory, config, read_options).values()))
    echo(f"Clients: {len(sizes):,}, with {min(sizes):,} to {max(sizes):,} messages each")
    echo(f"Figure: {output_directory / FIGURE_FILE}")


@app.command("simulate")
def run_simulate_command(
    client_directory: ClientDirectoryArgument,
    output_directory: RunDirectoryOption,
    strategy: Annotated[
        str, Option(metavar="NAME", help="Such as local, fedavg, kpgnn, or your own module:Class.")
    ] = "fedevent",
    preset: PresetOption = Preset.DEFAULT,
    embedder: EmbedderOption = None,
    clusterer: ClustererOption = None,
    labels: LabelsOption = LabelScope.HISTORY,
    adapter_steps: Annotated[
        int | None,
        Option(min=0, help=f"Maximum adapter training steps. Default: {ADAPTER_STEPS}."),
    ] = None,
    settings: SetOption = None,
    curves: CurvesOption = False,
    curve_blocks: CurveBlocksOption = None,
    timeout: TimeoutOption = TIMEOUT,
    seed: SeedOption = 0,
) -> None:
    """Train a federation on this machine, detect events in blocks 1 and later, and score them."""
    from simulations.client_files import find_client_files
    from simulations.launcher import start_engine

    run_settings = _merge_settings(
        settings,
        preset=preset,
        embedder=embedder,
        clusterer=clusterer,
        labels=labels,
        adapter_steps=adapter_steps,
        seed=seed,
    )
    with start_engine(len(find_client_files(client_directory)), log_rounds=True) as engine:
        from simulations import run  # the engine starts during this import
        from simulations.console import format_run_metrics

        run.simulate(
            client_directory,
            output_directory,
            strategy=strategy,
            curve_blocks=_count_curve_blocks(curves, curve_blocks),
            timeout=timeout,
            engine=engine,
            **run_settings,
        )
    echo(format_run_metrics(run.read_metrics(output_directory)))
    echo(f"Report: {output_directory / 'report.html'}")


@app.command("compare")
def run_compare_command(
    client_directory: ClientDirectoryArgument,
    output_directory: Annotated[
        Path, Option("--out", metavar="DIR", help="The output directory. Its runs are reused.")
    ],
    strategies: Annotated[
        str, Option(metavar="A,B,C", help="Each may have settings: fedprox+proximal-mu=0.1.")
    ] = "fedevent,local,fedavg",
    preset: PresetOption = Preset.DEFAULT,
    seeds: Annotated[int, Option(min=1, max=1000, help="The number of seeds, from 0.")] = 3,
    budgets: Annotated[
        str, Option(metavar="A,B,C", help="Labelled events at each client, such as 3,10,all.")
    ] = "all",
    embedder: EmbedderOption = None,
    labels: LabelsOption = LabelScope.HISTORY,
    settings: SetOption = None,
    figures: Annotated[bool, Option(help="Write figures as well as tables.")] = True,
    curves: CurvesOption = False,
    curve_blocks: CurveBlocksOption = None,
    jobs: Annotated[
        int | None,
        Option(
            min=1, max=256, help="Concurrent runs. Default: as many as give each client a core."
        ),
    ] = None,
    timeout: TimeoutOption = TIMEOUT,
) -> None:
    """Run several strategies over seeds and label budgets, and write tables and figures."""
    from simulations import compare
    from simulations.compare import tables

    if invalid_budgets := [
        budget for budget in _split_comma_list(budgets) if not re.fullmatch(r"\d+|all", budget)
    ]:
        raise FedEventError(
            f"--budgets takes non-negative integers or 'all', not {invalid_budgets[0]!r}."
        )
    configure_logging()
    compare.compare(
        client_directory,
        output_directory,
        _split_comma_list(strategies),
        seeds=seeds,
        budgets=[None if budget == "all" else int(budget) for budget in _split_comma_list(budgets)],
        figures=figures,
        curve_blocks=_count_curve_blocks(curves, curve_blocks),
        jobs=jobs,
        timeout=timeout,
        **_merge_settings(settings, preset=preset, embedder=embedder, labels=labels),
    )
    echo(tables.read_overview(output_directory))
    echo(f"Results: {output_directory / 'results.md'}")


@app.command("benchmark")
def run_benchmark_command(
    input_path: Annotated[
        Path, Argument(metavar="DIR", help="A labelled file for each client, or one file.")
    ],
    methods: Annotated[
        str, Option(metavar="A,B,C", help="Such as detect or bertopic. Default: all that apply.")
    ] = "",
    sizes: Annotated[
        str, Option(metavar="A,B,C", help="Input sizes, in messages. 0 means the files as given.")
    ] = "0,100,1000,10000,100000",
    block_size: Annotated[
        int | None,
        Option("--block", min=1, help="Messages per block of a resized input. Default: all."),
    ] = None,
    add_hashtag: Annotated[
        bool, Option("--hashtag/--no-hashtag", help="Add one hashtag to 20% of a resized input.")
    ] = False,
    linkage_cut: Annotated[
        float, Option(min=0, max=2, help="The cosine distance at which linkage cuts.")
    ] = LINKAGE_CUT,
    linkage_min_size: Annotated[
        int | None,
        Option(
            min=1,
            help="Smaller linkage and HISEvent clusters get no event. "
            f"Default: {NOISY_LINKAGE_MIN_SIZE} if a file has chatter, or else 1.",
        ),
    ] = None,
    model_directory: Annotated[
        Path | None,
        Option("--model", help="The model of 'detect' and 'api', if not the shipped one."),
    ] = None,
    is_loaded: Annotated[
        bool, Option("--loaded", help="Time 'api' and the baselines with their models loaded.")
    ] = False,
    timeout: Annotated[float, Option(min=1, help="The timeout per process, in seconds.")] = TIMEOUT,
) -> None:
    """Measure each interface against four baselines, and print one JSON object per process."""
    if invalid_sizes := [
        size for size in _split_comma_list(sizes) if not re.fullmatch(r"\d{1,7}", size)
    ]:
        raise FedEventError(f"--sizes takes integers from 0 to 9999999, got {invalid_sizes[0]!r}.")

    from simulations.benchmark.runner import run_benchmark

    message_counts = list(map(int, _split_comma_list(sizes)))
    for result in run_benchmark(
        input_path,
        _split_comma_list(methods),
        message_counts,
        block_size=block_size,
        add_hashtag=add_hashtag,
        linkage_cut=linkage_cut,
        linkage_min_size=linkage_min_size,
        model_directory=model_directory or GLOBAL_MODEL,
        is_loaded=is_loaded,
        timeout=timeout,
    ):
        echo(json.dumps(asdict(result)))


app.command("prepare")(run_prepare_command)
app.command("reproduce")(run_reproduce_command)


def _merge_settings(assignments: list[str] | None, **options: object) -> dict[str, Any]:
    from fedevent.common.settings import parse_settings

    settings = parse_settings(assignments or [])
    for name in settings:
        if name.replace("-", "_") in _OPTION_NAMES:
            raise FedEventError(f"'{name}' is an option, not a setting. See --help.")
    return options | settings


def _count_curve_blocks(curves: bool, curve_blocks: int | None) -> int:
    return curve_blocks or (sys.maxsize if curves else 0)


def _split_comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
