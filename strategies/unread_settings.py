"""Reject a setting that a run would accept and then never read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedevent.common.defaults import SIMULATION_MODEL, LabelScope
from fedevent.common.run_config import LinkRunConfig, PaperRunConfig, RunConfig
from fedevent.common.settings import parse_name_and_overrides
from fedevent.errors import FedEventError
from fedevent.federation.algorithm import Algorithm
from strategies.algorithms.clkd import CLKD
from strategies.algorithms.fedevent import FedEvent
from strategies.algorithms.fedevent_paper import PaperFedEvent
from strategies.algorithms.local import LocalTraining
from strategies.algorithms.weight_averaging import WeightAveraging
from strategies.config import ServerConfig
from strategies.registry import build_client_algorithm

# Space-separated settings or groups, whether this run may read them, and what they require.
type Rules = list[tuple[str, object, str]]


def check_settings_read(
    configs: Sequence[ServerConfig],
    settings: Mapping[str, Any],
    exempt_strategies: Collection[str] = (),
) -> None:
    """Raise unless some run reads each of `settings`, and each run its own `+NAME=VALUE`."""
    unread_by_run = list(map(find_unread_settings, configs))
    for config, unread in zip(configs, unread_by_run, strict=True):
        if config.strategy in exempt_strategies:
            continue
        for name in parse_name_and_overrides(config.strategy, settings)[1]:
            group = name.partition(".")[0]
            is_own = name in parse_name_and_overrides(config.strategy, {})[1]
            if group in unread and (is_own or all(group in other for other in unread_by_run)):
                raise FedEventError(
                    f"'{config.strategy}' would not read the setting '{name}', which requires "
                    f"{unread[group]}."
                )


def find_unread_settings(config: ServerConfig) -> dict[str, str]:
    """Map each setting or group that cannot affect the run to what it requires.

    A user's `Algorithm` may read any setting.
    """
    algorithm, run_config = build_client_algorithm(config), config.method
    if not type(algorithm).__module__.startswith("strategies.algorithms."):
        return {}
    rules = _list_common_rules(algorithm, run_config)
    if isinstance(run_config, LinkRunConfig):
        rules += _list_link_rules(algorithm, run_config)
    else:
        rules += _list_paper_rules(algorithm, run_config)
    return {name: needs for names, is_read, needs in rules if not is_read for name in names.split()}


def _list_common_rules(algorithm: Algorithm, config: RunConfig) -> Rules:
    has_uploads = isinstance(algorithm, CLKD) or not isinstance(algorithm, LocalTraining)
    return [
        ("sample-fraction dropout-rate", has_uploads, "a strategy with uploads"),
        ("clip", config.epsilon, "epsilon"),
        ("anchor", config.anchors, "anchors=true"),
        ("maintain-every incremental", config.trains_on_stream, "labels=stream"),
    ]


def _list_link_rules(algorithm: Algorithm, config: LinkRunConfig) -> Rules:
    is_shared = isinstance(algorithm, WeightAveraging)
    is_base = config.initial_model == SIMULATION_MODEL
    return [
        ("rounds shared", is_shared, "a strategy with a shared model, such as fedavg"),
        ("pretrain", not is_shared, "a strategy with private models, such as fedevent"),
        ("refine specialize", not is_shared or config.finetune != "none", "finetune"),
        ("first-copy next-copy", isinstance(algorithm, FedEvent), "exchange=copy"),
        ("initial-model-weight", not is_base, f"an initial-model other than {SIMULATION_MODEL}"),
        ("lora", config.adapter_steps, "adapter-steps above 0"),
    ]


def _list_paper_rules(algorithm: Algorithm, config: PaperRunConfig) -> Rules:
    is_shared = isinstance(algorithm, WeightAveraging)
    distills = isinstance(algorithm, PaperFedEvent) or config.finetune == "distil"
    has_rounds = not isinstance(algorithm, LocalTraining)
    return [
        ("rounds local-epochs", has_rounds, "a strategy with rounds, such as fedkp"),
        (
            "pretrain-epochs patience",
            not is_shared or config.finetune == "labels",
            "finetune=labels",
        ),
        ("anchor-weight temperature distillation", distills, "FedEvent's distillation"),
        ("similarity-anchors", config.distillation == "similarity", "distillation=similarity"),
        ("clkd-output-weight clkd-structure-weight", isinstance(algorithm, CLKD), "clkd"),
        ("adaptation-epochs known-pairs novel-pairs", config.adapt, "adapt=true"),
        (
            "maintain-epochs",
            config.labels is LabelScope.STREAM and not config.adapt,
            "labels=stream, without adapt",
        ),
        ("orthogonality-weight negatives-per-pair", config.loss == "pairwise", "loss=pairwise"),
        (
            "margin learning-rate weight-decay batch-size pretrain-epochs patience maintain-epochs",
            config.trains_model,
            "a loss other than none",
        ),
    ]
