"""The `fedevent mctm` commands. Each imports its heavy dependencies when it runs."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer, echo

from fedevent.common.cli_options import JsonOption, OutOption, SeedOption, SetOption
from fedevent.common.console import configure_logging
from fedevent.embedders.names import resolve_embedder_name

app = Typer(help="Pretrain and evaluate MCTM, the event encoder.", no_args_is_help=True)
commands = Typer()
commands.add_typer(app, name="mctm")

DataArgument = Annotated[
    Path, Argument(metavar="DIR", help="A directory that contains triples.tsv.")
]
RecipeOption = Annotated[
    str, Option(metavar="NAME", help="default, minilm, paper or swcc, then any +SETTING=VALUE.")
]
BackboneOption = Annotated[
    str | None, Option(metavar="NAME", help="A BERT-like encoder, by hub name or directory.")
]
StepsOption = Annotated[int | None, Option(min=1, help="The number of training steps.")]


@app.command("train")
def run_train_command(
    data_path: Annotated[
        Path,
        Argument(
            metavar="PATH",
            exists=True,
            help="A directory that contains triples.tsv, or a file of posts.",
        ),
    ],
    output_directory: Annotated[
        Path, Option("--out", "--model", metavar="PATH", help="The output directory.")
    ] = Path("runs/mctm"),
    recipe: RecipeOption = "default",
    backbone: BackboneOption = None,
    steps: StepsOption = None,
    rank: Annotated[
        int | None, Option(min=0, help="The LoRA adapter's rank, or 0 to train in full.")
    ] = None,
    settings: SetOption = None,
    seed: SeedOption = 0,
) -> None:
    """Train on triples or on unlabelled posts. If it is interrupted, the same command resumes."""
    from mctm.recipe import read_post_recipe, read_recipe

    overrides = _merge_settings(settings, backbone, steps=steps, rank=rank, seed=seed)
    if data_path.is_file() and not data_path.name.endswith("triples.tsv"):
        post_recipe = read_post_recipe(recipe, overrides)

        from mctm.posts import pretrain_on_posts

        pretrain_on_posts(data_path, output_directory, post_recipe)
    else:
        triple_recipe = read_recipe(recipe, overrides)

        from mctm.training import pretrain

        pretrain(data_path, output_directory, triple_recipe)
    echo(f"Model: {output_directory}. Use it with --embedder mctm:{output_directory}")


@app.command("evaluate")
def run_evaluate_command(
    evaluation_directory: Annotated[
        Path | None,
        Argument(metavar="DIR", help="The four evaluation files. Default: the development set."),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="PATH", help="A model directory or embedder name. Default: mctm:english."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Score an encoder on hard, extended and transitive similarity, and on narrative cloze."""
    from mctm.evaluation import DEVELOPMENT_DIRECTORY, EvaluationSuite

    suite = EvaluationSuite(evaluation_directory or DEVELOPMENT_DIRECTORY)

    from fedevent.embedders.registry import is_adapter_directory, load_embedder

    is_mctm_directory = model and Path(model).is_dir() and not is_adapter_directory(model)
    scores = suite.score_embedder(
        load_embedder(f"mctm:{model}" if is_mctm_directory else model or "mctm:english").embed
    )
    lines = (
        f"{name:12}{value if value is None else round(value, 3)}" for name, value in scores.items()
    )
    echo(json.dumps(scores) if as_json else "\n".join(lines))


@app.command("experiments")
def run_experiments_command(
    data_path: DataArgument,
    output_directory: OutOption,
    study: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="ablations, experts or recipes. The first two by default."),
    ] = None,
    recipe: RecipeOption = "paper",
    backbone: BackboneOption = None,
    steps: StepsOption = None,
    settings: SetOption = None,
    development: Annotated[bool, Option(help="Score on the development set, not DIR's.")] = False,
    seeds: Annotated[int, Option(min=1, max=1000, help="The number of seeds, from 0.")] = 3,
    jobs: Annotated[int, Option(min=1, max=256, help="The number of parallel runs.")] = 1,
) -> None:
    """Run the paper's ablations and its sweep of the expert count, and plot the grain weights."""
    from mctm import experiments
    from mctm.evaluation import DEVELOPMENT_DIRECTORY

    configure_logging()
    tables = experiments.run_experiments(
        data_path,
        output_directory,
        study or ["ablations", "experts"],
        recipe=recipe,
        settings=_merge_settings(settings, backbone, steps=steps),
        evaluation_directory=DEVELOPMENT_DIRECTORY if development else data_path,
        seed_count=seeds,
        worker_count=jobs,
    )
    echo(f"{tables}\nResults: {output_directory / 'results.md'}")


@app.command("benchmark")
def run_benchmark_command(
    data_path: DataArgument,
    recipe: RecipeOption = "default",
    backbone: BackboneOption = None,
    steps: Annotated[int, Option(min=1, help="The number of timed steps.")] = 10,
    settings: SetOption = None,
) -> None:
    """Time a training step against a float32 reference, and print one JSON object."""
    from mctm import benchmark
    from mctm.recipe import read_recipe

    resolved_recipe = read_recipe(recipe, _merge_settings(settings, backbone))
    echo(json.dumps(benchmark.benchmark_training_step(data_path, resolved_recipe, steps)))


def _merge_settings(
    assignments: list[str] | None, backbone: str | None, **options: object
) -> dict[str, Any]:
    from fedevent.common.settings import parse_settings

    return {
        "backbone": backbone and resolve_embedder_name(backbone, Path()),
        **options,
    } | parse_settings(assignments or [])
