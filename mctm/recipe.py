"""The hyperparameters of MCTM's training, and the named recipes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from fedevent.common.defaults import MINILM
from fedevent.common.settings import Settings, parse_name_and_overrides, to_kebab_case
from fedevent.errors import FedEventError, format_validation_error

# Each grain masks a random word, the subject and predicate, or the predicate and object.
GRAINS = ("R", "SP", "PO")

RECIPE_FILE, RECIPE_SIGNATURE = "mctm.json", rb'\{\s*"format": \d+,\s*"recipe": '

Probability = Annotated[float, Field(ge=0, le=1)]

# These have no effect unless another loss has a weight.
_DEPENDENT_WEIGHT_NAMES = {
    "importance_weight",
    "load_weight",
    "target_phrase_weight",
    "target_object_weight",
}


class _SecondarySettings(Settings):
    """Settings that format 1 did not store. Their defaults are the values that it trained with."""

    task_loss_scale: PositiveFloat = 0.48  # phi in Eq. 15
    balance_loss_scale: NonNegativeFloat = 0.52  # gamma in Eq. 15
    auxiliary_temperature: PositiveFloat = 0.1  # of the hard-negative and teacher losses

    target_weight: NonNegativeFloat = 0  # of the distillation from `compute_grain_targets`
    target_phrase_weight: NonNegativeFloat = 0.5  # of the predicate and object, in a target
    target_object_weight: NonNegativeFloat = 0.75

    expert_width: PositiveInt = 16
    expert_learning_rate: NonNegativeFloat = 1e-3
    min_gate_noise: PositiveFloat = 0.01

    prototype_count: PositiveInt = 10
    prototype_learning_rate: NonNegativeFloat = 5e-4
    prototype_entropy_ratio: NonNegativeFloat = 0.05 / 0.3  # SWCC's entropy / assignment weight
    sinkhorn_iterations: PositiveInt = 3
    sinkhorn_epsilon: PositiveFloat = 0.05

    augmentation_sample_size: PositiveInt = 200_000  # triples from which phrases are counted
    phrases_per_role: PositiveInt = 4000
    synonyms_per_phrase: PositiveInt = 10
    min_synonym_cosine: Annotated[float, Field(gt=-1, le=1)] = 0.35
    # A hard negative replaces the subject, the predicate or, otherwise, the object.
    negative_subject_probability: Probability = 0.1
    negative_predicate_probability: Probability = 0.05


class Recipe(_SecondarySettings):
    """Training settings. The defaults are the paper's, with a learning rate for a small corpus."""

    backbone: str = "google-bert/bert-base-uncased"
    pooling: Literal["cls", "mean"] = "cls"
    rank: NonNegativeInt = 0  # of a LoRA adapter, or 0 to train every weight
    batch: Annotated[int, Field(ge=2, le=4096)] = 256
    epochs: PositiveFloat = 3
    steps: PositiveInt | None = None  # overrides epochs
    learning_rate: PositiveFloat = 1e-5
    seed: NonNegativeInt = 0

    grain: Literal["all", "R", "SP", "PO"] = "all"
    temperature: PositiveFloat = 0.3
    grain_weight: NonNegativeFloat = 1
    mlm_weight: NonNegativeFloat = 1
    head: str | None = None  # the source of the masked-language head, by default the backbone

    experts: Annotated[int, Field(ge=0, le=300, multiple_of=3)] = 9
    active: PositiveInt = 2
    routing: Literal["learned", "random"] = "learned"
    printed: bool = False  # put the grains' weights inside the logarithm, as Eq. 16 does
    importance_weight: NonNegativeFloat = 0.01
    load_weight: NonNegativeFloat = 0.1

    dropout_weight: NonNegativeFloat = 0  # SWCC's three terms
    cooccurrence_weight: NonNegativeFloat = 0
    prototype_weight: NonNegativeFloat = 0

    synonym_weight: NonNegativeFloat = 0
    negative_weight: NonNegativeFloat = 0
    teacher_weight: NonNegativeFloat = 0

    @property
    def grains(self) -> tuple[str, ...]:
        """The grains to mask, or none if `grain_weight` and `mlm_weight` are both 0."""
        if not (self.grain_weight or self.mlm_weight):
            return ()
        return GRAINS if self.grain == "all" else (self.grain,)

    @property
    def negative_role_probabilities(self) -> tuple[float, float, float]:
        """The probabilities that a hard negative replaces the subject, predicate or object."""
        subject, predicate = self.negative_subject_probability, self.negative_predicate_probability
        return subject, predicate, 1 - (subject + predicate)

    def dump_digest_json(self) -> str:
        """Return the JSON that identifies this recipe in checkpoints and experiment results.

        Secondary settings at their defaults are omitted, so that format 1's digests still match.
        """
        fields = _SecondarySettings.model_fields
        unchanged = {name for name in fields if getattr(self, name) == fields[name].default}
        return self.model_dump_json(exclude=unchanged)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        weight_names = {name for name, value in self if name.endswith("_weight") and value}
        if weight_names <= _DEPENDENT_WEIGHT_NAMES:
            raise ValueError("every loss has a weight of 0")
        if (total := sum(self.negative_role_probabilities[:2])) > 1:
            raise ValueError(
                "negative-subject-probability and negative-predicate-probability "
                f"must sum to at most 1, got {total:g}"
            )
        return self


class PostRecipe(Settings):
    """The settings of training on unlabelled posts."""

    backbone: str = "granite"  # any embedder
    neighbor_count: PositiveInt = 10
    ridge: PositiveFloat = 0.5  # a multiple of the mean variance between neighbors
    sample_size: PositiveInt = 50_000
    seed: NonNegativeInt = 0


_SENTENCE_ENCODER_SETTINGS = {"pooling": "mean", "mlm-weight": 0, "rank": 8}
RECIPES: dict[str, dict[str, Any]] = {
    "default": _SENTENCE_ENCODER_SETTINGS
    | {"backbone": "sentence-transformers/paraphrase-mpnet-base-v2"}
    | {"learning-rate": 2e-3, "batch": 32, "steps": 120}
    | {"grain-weight": 0, "target-weight": 10},
    "minilm": _SENTENCE_ENCODER_SETTINGS
    | {"backbone": MINILM, "learning-rate": 3e-3, "batch": 64, "steps": 150}
    | {"synonym-weight": 1, "negative-weight": 12, "teacher-weight": 4},
    "paper": {},
    "swcc": {"dropout-weight": 1, "cooccurrence-weight": 0.1, "prototype-weight": 0.3},
}


def read_recipe(text: str, settings: Mapping[str, Any] | None = None) -> Recipe:
    """Resolve `text`, of the form `NAME+SETTING=VALUE+...`, whose values override `settings`.

    Values of None in `settings` are ignored.
    """
    return _resolve_recipe(Recipe, RECIPES, text, settings or {})


def read_post_recipe(text: str, settings: Mapping[str, Any] | None = None) -> PostRecipe:
    """Like `read_recipe`, for posts, whose only named recipe is `default`."""
    return _resolve_recipe(PostRecipe, {"default": {}}, text, settings or {})


def _resolve_recipe[Result: Settings](
    recipe_class: type[Result],
    named_recipes: Mapping[str, dict[str, Any]],
    text: str,
    settings: Mapping[str, Any],
) -> Result:
    name, overrides = parse_name_and_overrides(text, settings)
    if name.lower() not in named_recipes:
        raise FedEventError(f"Unknown recipe {name!r}. Choose from {', '.join(named_recipes)}.")
    valid_names = sorted(map(to_kebab_case, recipe_class.model_fields))
    if unknown_names := [key for key in overrides if key not in valid_names]:
        raise FedEventError(
            f"Unknown setting {unknown_names[0]!r}. Choose from {', '.join(valid_names)}."
        )
    if "epochs" in overrides:
        overrides.setdefault("steps", None)
    try:
        return recipe_class.model_validate(named_recipes[name.lower()] | overrides)
    except ValidationError as error:
        raise FedEventError(
            f"Invalid recipe {text!r}: {format_validation_error(error)}."
        ) from error
