"""Options that describe how to read a source of messages."""

from collections.abc import Mapping
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import ValidationError, ValidationInfo, field_validator

from fedevent.common.settings import Settings
from fedevent.errors import FedEventError, format_validation_error

Field = Literal[
    "id",
    "text",
    "event",
    "block",
    "created_at",
    "user",
    "hashtags",
    "mentions",
    "entities",
    "chatter",
]


def normalize_column_name(name: object) -> str:
    """Return a column name in lower case, with underscores for spaces and hyphens."""
    return "_".join(str(name).lower().replace("-", " ").split())


class ReadOptions(Settings):
    """How to read a file of messages."""

    columns: tuple[tuple[Field, str], ...] = ()  # a field's repeated paths are joined
    encoding: str = "utf-8"
    timezone: str = "UTC"  # of times without an offset, and of the days that define blocks
    dayfirst: bool | None = None
    sheet: str | None = None

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Validate `options`, using the default for each that is None."""
        try:
            return cls.model_validate({k: v for k, v in options.items() if v is not None})
        except ValidationError as error:
            raise FedEventError(f"{format_validation_error(error)}.") from error

    def get_column_name(self, field: str) -> str:
        """Return the normalized name of the first column that holds `field`."""
        return normalize_column_name(next(iter(self.get_column_paths(field)), field))

    def get_column_paths(self, field: str) -> list[str]:
        """Return the column names or dotted paths that are configured for `field`."""
        return list(dict.fromkeys(path for name, path in self.columns if name == field))

    @field_validator("columns", mode="before")
    @classmethod
    def _flatten_columns(cls, columns: Any) -> Any:
        pairs = columns.items() if isinstance(columns, Mapping) else columns
        return tuple(
            (normalize_column_name(field), path)
            for field, paths in pairs
            for path in (paths if isinstance(paths, list | tuple) else [paths])
        )

    @field_validator("encoding", "timezone")
    @classmethod
    def _validate_name(cls, name: str, info: ValidationInfo) -> str:
        try:
            "".encode(name) if info.field_name == "encoding" else ZoneInfo(name)
        except (LookupError, OSError) as error:
            examples = "cp1252 or utf-16" if info.field_name == "encoding" else "Asia/Shanghai"
            raise ValueError(f"'{name}' is unknown. Give a name such as {examples}") from error
        return name


STANDARD = ReadOptions()
