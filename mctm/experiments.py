"""The paper's ablations, its sweep of the expert count, and the additions to its recipe."""

import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from fedevent.common.console import format_mean_std
from fedevent.common.storage import stage_writes
from fedevent.common.trials import run_pending_trials
from fedevent.errors import FedEventError
from mctm.datasets import TrainingCorpus
from mctm.evaluation import EvaluationSuite
from mctm.recipe import Recipe, read_recipe
from mctm.training import MCTMTrainer, RecipeRecord

EXPERT_COUNTS = (3, 6, 9, 12, 15)
_BASELINE_RECIPE = "minilm+synonym-weight=0+negative-weight=0+teacher-weight=0"

# Each table row's recipe. A leading + applies overrides to the recipe under study.
STUDIES = {
    "ablations": {
        "MCTM": "",
        "Fine grain only (R)": "+grain=R",
        "Coarse grain only (SP)": "+grain=SP",
        "Coarse grain only (PO)": "+grain=PO",
        "No experts": "+experts=0",
        "All experts active": "+active=300",
        "Random experts": "+routing=random",
        "No importance loss": "+importance-weight=0",
        "No load loss": "+load-weight=0",
        "Eq. 16 as printed": "+printed=true",
    },
    "experts": {str(count): f"+experts={count}" for count in EXPERT_COUNTS},
    "recipes": {
        "The paper's": "paper",
        "with SWCC's terms": "swcc",
        "The paper's, on a sentence encoder": _BASELINE_RECIPE,
        "with synonyms": "minilm+negative-weight=0+teacher-weight=0",
        "and hard negatives": "minilm+teacher-weight=0",
        "and a teacher": "minilm",
        "Grain targets (the default)": "default",
    },
}
SCORE_DECIMALS = {"hard": 1, "hard_extend": 1, "transitive": 3, "mcnc": 1}


class TrialResult(RecipeRecord, frozen=True):
    """One run's scores, and its grains' weights at each step."""

    scores: dict[str, float | None]
    grain_weights: dict[str, list[float]]


@dataclass(frozen=True)
class _Trial:
    name: str
    recipe: Recipe
    result_path: Path

    def is_complete(self) -> bool:
        return self.result_path.exists()


def run_experiments(
    data_path: Path,
    output_directory: Path,
    studies: Sequence[str],
    *,
    recipe: str,
    settings: Mapping[str, Any],
    evaluation_directory: Path,
    seed_count: int,
    worker_count: int,
) -> str:
    """Run the pending trials of `studies`, write tables and figures, and return the tables."""
    if unknown_studies := [study for study in studies if study not in STUDIES]:
        raise FedEventError(
            f"Unknown study {unknown_studies[0]!r}. Choose from {', '.join(STUDIES)}."
        )
    row_recipes = {
        (study, row, seed): read_recipe(
            text if text[:1].isalpha() else recipe + text, {**settings, "seed": seed}
        )
        for study in studies
        for row, text in STUDIES[study].items()
        for seed in range(seed_count)
    }
    corpus, suite = TrainingCorpus(data_path), EvaluationSuite(evaluation_directory)
    trials: dict[Recipe, _Trial] = {}  # rows with equal recipes share a trial
    for (study, row, seed), row_recipe in row_recipes.items():
        filename = f"{corpus.compute_run_digest(row_recipe)[:16]}-{suite.digest[:8]}.json"
        trial = _Trial(
            f"{study}: {row}, seed {seed}", row_recipe, output_directory / "runs" / filename
        )
        trials.setdefault(row_recipe, trial)
    run_pending_trials(trials.values(), partial(_run_trials, data_path, suite, worker_count))
    results = {key: TrialResult.read_json(trial.result_path) for key, trial in trials.items()}

    scores = pd.DataFrame([results[key].scores for key in row_recipes.values()], dtype=float)
    scores.index = pd.MultiIndex.from_tuples(row_recipes, names=["study", "row", "seed"])
    markdown = "\n\n".join(
        _format_study_table(study, scores.loc[study]) for study in dict.fromkeys(studies)
    )
    with stage_writes(output_directory) as staging_directory:
        scores.to_csv(staging_directory / "results.csv")
        (staging_directory / "results.md").write_text(markdown + "\n", "utf-8")
        if "experts" in studies:
            _plot_expert_sweep(scores.loc["experts"]).savefig(staging_directory / "experts.png")
        if full_recipe := row_recipes.get(("ablations", "MCTM", 0)):
            _plot_grain_weights(pd.DataFrame(results[full_recipe].grain_weights)).savefig(
                staging_directory / "grains.png"
            )
    return markdown


def _run_trials(
    data_path: Path, suite: EvaluationSuite, worker_count: int, trials: list[_Trial]
) -> Generator[float]:
    thread_count = max(1, torch.get_num_threads() // worker_count)
    context = get_context("spawn")
    with ProcessPoolExecutor(
        worker_count, context, torch.set_num_threads, (thread_count,)
    ) as executor:
        yield from executor.map(partial(_run_trial, data_path, suite), trials)


def _run_trial(data_path: Path, suite: EvaluationSuite, trial: _Trial) -> float:
    """Train and score one recipe, store the result, and return the duration in seconds."""
    start_time = time.monotonic()
    trainer = MCTMTrainer(data_path, trial.recipe)
    trainer.train_encoder()
    result = TrialResult(
        recipe=trial.recipe,
        scores=suite.score_embedder(trainer.objective.encoder.embed),
        grain_weights=trainer.get_grain_weights().to_dict("list"),
    )
    with stage_writes(trial.result_path.parent) as staging_directory:
        result.write_json(staging_directory / trial.result_path.name)
    return time.monotonic() - start_time


def _format_study_table(study: str, scores: pd.DataFrame) -> str:
    """Format each row's mean and sample standard deviation over the seeds as Markdown."""

    def format_cell(runs: pd.Series) -> str:
        return format_mean_std(runs.mean(), runs.std(), SCORE_DECIMALS[runs.name])

    table = scores.groupby("row", sort=False).agg(format_cell).rename_axis(study.capitalize())
    return table.to_markdown(disable_numparse=True)


def _plot_expert_sweep(scores: pd.DataFrame) -> Figure:
    figure, runs = Figure((10, 3), layout="constrained"), scores.groupby("row", sort=False)
    for axes, name in zip(figure.subplots(1, 3), SCORE_DECIMALS, strict=False):
        axes.errorbar(
            EXPERT_COUNTS, runs[name].mean(), runs[name].std().fillna(0), marker="o", capsize=3
        )
        axes.set(title=name, xlabel="Experts", xticks=EXPERT_COUNTS)
    return figure


def _plot_grain_weights(weights: pd.DataFrame) -> Figure:
    figure = Figure((9, 3.5), layout="constrained")
    curve_axes, pie_axes = figure.subplots(1, 2, width_ratios=[2, 1])
    curve_axes.plot(weights, label=list(weights))
    curve_axes.set(xlabel="Step", ylabel="Mean weight")
    curve_axes.legend()
    pie_axes.pie(weights.iloc[-1], labels=list(weights), autopct="%.1f%%")
    return figure
