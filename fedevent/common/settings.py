"""The base class of frozen settings, and parsers for `NAME=VALUE` overrides."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python

from fedevent.errors import FedEventError


def to_kebab_case(name: str) -> str:
    """Return a setting's name as users type it."""
    return name.replace("_", "-")


def parse_settings(texts: Sequence[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` strings. A value is JSON if it parses as such, and otherwise a string."""
    settings = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise FedEventError(f"A setting must have the form NAME=VALUE, got '{text}'.")
        settings[name] = value
        with suppress(ValueError):
            settings[name] = json.loads(value)
    return settings


def parse_name_and_overrides(text: str, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Parse `NAME+SETTING=VALUE+...`, which overrides `settings`. A value of None is dropped."""
    name, *overrides = (part.strip() for part in text.split("+"))
    items = [*settings.items(), *parse_settings(overrides).items()]
    return name, {to_kebab_case(key): value for key, value in items if value is not None}


class Settings(BaseModel):
    """Frozen settings whose names take hyphens or underscores.

    A field whose default is a dataclass or a model is a group, with names such as `pretrain.steps`.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=to_kebab_case,
        validate_by_name=True,
    )

    @classmethod
    def list_setting_names(cls) -> list[str]:
        """Return the names that `from_settings` accepts."""
        defaults = {name: field.default for name, field in cls.model_fields.items()}
        return list(_flatten_groups(defaults))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Validate settings with dotted names. The rest of each group keeps the field's default."""
        defaults = {name: field.default for name, field in cls.model_fields.items()}
        groups = {name: default for name, default in defaults.items() if _is_group(default)}
        nested: dict[str, Any] = {}
        for name, value in {**_flatten_groups(groups), **settings}.items():
            *parents, key = name.split(".")
            group = nested
            for parent in parents:
                group = group.setdefault(parent, {})
            group[key] = value
        return cls.model_validate(nested)

    def dump_settings(self) -> dict[str, Any]:
        """Return every value as JSON data, by dotted name."""
        return to_jsonable_python(_flatten_groups(dict(self)))


def _is_group(value: object) -> bool:
    return isinstance(value, BaseModel) or is_dataclass(value)


def _flatten_groups(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        key = prefix + to_kebab_case(name)
        flat |= _flatten_groups(vars(value), f"{key}.") if _is_group(value) else {key: value}
    return flat
