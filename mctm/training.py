"""Train MCTM on a corpus of triples, and write a Hugging Face model directory."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedevent.common.signatures import check_files_replaceable
from fedevent.common.storage import VersionedRecord, check_paths_absent, stage_writes
from fedevent.embedders.registry import is_adapter_directory
from fedevent.training.checkpoint import Checkpoint
from fedevent.training.loop import run_training_loop, seed_generators
from mctm.augmentation import TripleAugmenter
from mctm.datasets import TrainingCorpus
from mctm.embedder import POST_RECIPE_FILE
from mctm.encoder import EventEncoder
from mctm.objective import MCTMObjective
from mctm.recipe import RECIPE_FILE, RECIPE_SIGNATURE, Recipe

CHECKPOINT_FILE = "checkpoint.safetensors"
_SIGNATURES = {RECIPE_FILE: RECIPE_SIGNATURE, "grains.csv": rb"\W*step\W"}


class RecipeRecord(VersionedRecord, frozen=True):
    """A stored recipe. Format 1 lacks the secondary settings, which then take their defaults."""

    format: Literal[1, 2] = 2  # type: ignore[assignment]
    recipe: Recipe


class MCTMTrainer:
    """Trains one recipe on `triples.tsv` and, if the recipe uses it, `chains.jsonl`."""

    def __init__(
        self, data_path: Path, recipe: Recipe, encoder_class: type[EventEncoder] = EventEncoder
    ) -> None:
        self.recipe = recipe
        corpus = TrainingCorpus(data_path)
        self.triples = corpus.triples
        chains = corpus.chains if recipe.cooccurrence_weight else None
        self.batch_size = min(recipe.batch, len(self.triples))
        self.steps = recipe.steps or ceil(recipe.epochs * (len(self.triples) // self.batch_size))
        self.digest = corpus.compute_run_digest(recipe)

        seed_generators(recipe.seed)
        encoder, augmenter = encoder_class(recipe), None
        if recipe.synonym_weight or recipe.negative_weight:
            stride = ceil(len(self.triples) / recipe.augmentation_sample_size)
            events = self.triples.read_items(range(0, len(self.triples), stride))
            augmenter = TripleAugmenter(events, encoder.backbone, recipe)
        self.objective = MCTMObjective(recipe, encoder, augmenter, chains)
        self._grain_weights = torch.zeros(
            self.steps, len(recipe.grains), device=encoder.backbone.device
        )
        self.objective.register_buffer("grain_weights", self._grain_weights)  # checkpointed

    def train_encoder(
        self, checkpoint: Checkpoint | None = None, progress: str | None = None
    ) -> None:
        """Run the steps after `checkpoint`'s, or all steps. `progress` labels a progress bar."""
        objective = self.objective.train()
        run_training_loop(
            objective,
            self.iterate_losses(checkpoint.step if checkpoint else 0),
            steps=self.steps,
            learning_rate=self.recipe.learning_rate,
            other_rates={
                objective.groups: self.recipe.expert_learning_rate,
                objective.prototypes: self.recipe.prototype_learning_rate,
            },
            checkpoint=checkpoint,
            progress=progress,
        )

    def iterate_losses(self, first_step: int) -> Iterator[Tensor]:
        """Yield each step's loss. Its batch, masks and dropout depend only on the seed and step."""
        for step in count(first_step):
            epoch, batch_index = divmod(step, len(self.triples) // self.batch_size)
            order = _get_epoch_permutation(len(self.triples), self.recipe.seed, epoch)
            indices = order[batch_index * self.batch_size :][: self.batch_size]
            events = list(self.triples.read_items(indices))
            loss, self._grain_weights[step] = self.objective(
                events, seed_generators(self.recipe.seed, step)
            )
            yield loss

    def get_grain_weights(self) -> pd.DataFrame:
        """Return the mean weight of each grain at each step."""
        return pd.DataFrame(self._grain_weights.cpu().numpy(), columns=self.recipe.grains)


def pretrain(data: Path | str, out: Path | str, recipe: Recipe) -> None:
    """Train on the triples in `data`, and write the encoder to `out`. A repeated call resumes."""
    out = Path(out)
    trainer = MCTMTrainer(Path(data), recipe)
    _check_model_directory(out, trainer.objective.encoder)
    out.mkdir(parents=True, exist_ok=True)
    trainer.train_encoder(Checkpoint(out / CHECKPOINT_FILE, trainer.digest), "Training")
    with stage_writes(out) as staging_directory:
        trainer.objective.encoder.save_model(staging_directory)
        trainer.get_grain_weights().to_csv(staging_directory / "grains.csv", index_label="step")
        RecipeRecord(recipe=recipe).write_json(staging_directory / RECIPE_FILE)
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)


def _check_model_directory(directory: Path, encoder: EventEncoder) -> None:
    """Raise if saving `encoder` to `directory` would replace a file of another program."""
    check_paths_absent(directory, [POST_RECIPE_FILE])  # the plug-in would load that model instead
    check_files_replaceable(directory, _SIGNATURES)
    has_model = (directory / RECIPE_FILE).exists()
    if encoder.rank and not (has_model and is_adapter_directory(str(directory / "adapter"))):
        check_paths_absent(directory, ["adapter"])
    if not has_model:
        with TemporaryDirectory() as scratch_directory:  # the file names depend on the tokenizer
            encoder.backbone.tokenizer.save_pretrained(scratch_directory)
            names = [path.name for path in Path(scratch_directory).iterdir()]
        check_paths_absent(directory, ["config.json", "model.safetensors", "grains.csv", *names])


@lru_cache(maxsize=1)
def _get_epoch_permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
