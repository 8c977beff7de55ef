"""Convert one raw value to its field's type. Each parser raises ValueError with a predicate."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

MAX_CHARACTERS = 100_000
MISSING_VALUES = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "<na>", "\\n", "-"}
)
# Spreadsheets write booleans in the language of their interface.
_TRUE_WORDS = "true t 1 yes y x wahr vrai verdadero verdadeiro vero waar истина 是 真"
_FALSE_WORDS = "false f 0 no n falsch faux falso onwaar ложь 否 假"
BOOLEANS = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(_FALSE_WORDS.split(), False)
# The keys under which an object, such as a user or a hashtag, holds its name.
_NAME_KEYS = "screen_name username acct handle tag text normalized_text name id_str id".split()  # noqa: SIM905

_SEQUENCE_TYPES = (list, tuple, np.ndarray)
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0+")


def parse_text(value: Any) -> str:
    """Return a scalar as a string, which is empty for a missing value."""
    if type(value) is not str:
        if isinstance(value, (*_SEQUENCE_TYPES, dict)):
            raise ValueError("must be a single value, not a list or an object")
        if isinstance(value, float) and value.is_integer():  # spreadsheets store numbers as floats
            value = int(value)
        value = "" if value is None or value is pd.NA or value != value else str(value)
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"has {len(value):,} characters, and the limit is {MAX_CHARACTERS:,}")
    # A post truncated inside an emoji ends in an unpaired surrogate.
    return value if value.isascii() else value.encode(errors="replace").decode()


def parse_text_fragments(value: Any) -> str:
    """Return a text that may be a list of strings and `{"text": ...}` objects."""
    if isinstance(value, _SEQUENCE_TYPES):
        value = "".join(parse_text(x.get("text") if isinstance(x, dict) else x) for x in value)
    return parse_text(value)


def parse_label(value: Any) -> str | None:
    """Return a stripped string, or None. A table with missing values writes 7 as 7.0."""
    label = parse_text(_unwrap_scalar(value)).strip()
    if label.casefold() in MISSING_VALUES:
        return None
    return label.partition(".")[0] if _INTEGRAL_FLOAT.fullmatch(label) else label


def parse_user(value: Any) -> str | None:
    """Return a user's name, which may be inside an object."""
    return parse_label(_get_name(value))


def parse_id(value: Any) -> str | int | None:
    """Return an id. A float too large to be exact keeps its exponent, which marks it as rounded."""
    value = _unwrap_scalar(value)
    if isinstance(value, float) and value.is_integer():
        return int(value) if abs(value) < 1e15 else f"{value:.14e}"
    return value if isinstance(value, int) else parse_text(value).strip() or None


def parse_block(value: Any) -> int | None:
    """Return a block number, or None."""
    label = parse_label(value)
    if label is not None and not re.fullmatch(r"\d{1,18}", label):
        raise ValueError(f"must be a non-negative integer, got {value!r:.80}")
    return None if label is None else int(label)


def parse_boolean(value: Any) -> bool:
    """Return a boolean as JSON or a spreadsheet writes it. A missing value is false."""
    label = parse_label(value) or "false"
    if (result := BOOLEANS.get(label.casefold())) is None:
        raise ValueError(f"must be true or false, got {value!r:.80}")
    return result


def parse_string_list(value: Any) -> tuple[str, ...]:
    """Return the names in a list, a serialized list such as "['a', 'b']", or "a, b"."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = _deserialize_list(parse_text(value).strip())
    if value is None or isinstance(value, dict):  # X's `entities` is an object of other fields
        return ()
    if not isinstance(value, (*_SEQUENCE_TYPES, set)):
        value = re.split(r"[,;|]|\s(?=[#@])", parse_label(value) or "")
    names = (parse_text(_get_name(item)).strip().lstrip("#@") for item in value)
    return tuple(name for name in names if name)


def _deserialize_list(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Invalid escape sequences raise SyntaxWarning. NumPy prints no commas between strings.
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(re.sub(r"(?<=[^\s,\[(]')\s+(?=')", ", ", text))
    if re.search("['\"]", text):
        raise ValueError("is not a valid list")
    return text.strip("[] ")


def _get_name(value: Any) -> Any:
    """Return the name in an object, or the text of an entity such as ("Colorado", "GPE")."""
    if isinstance(value, dict):
        return next((value[key] for key in _NAME_KEYS if value.get(key)), None)
    return next(iter(value), None) if isinstance(value, _SEQUENCE_TYPES) else value


def _unwrap_scalar(value: Any) -> Any:
    """Return the value in MongoDB's extended JSON, such as `{"$date": ...}`."""
    while isinstance(value, dict) and len(value) == 1 and str(*value).startswith("$"):
        (value,) = value.values()
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "id": parse_id,
    "text": parse_text,
    "user": parse_user,
    "block": parse_block,
    "chatter": parse_boolean,
    **dict.fromkeys(("hashtags", "mentions", "entities"), parse_string_list),
}


def get_parser(field: str) -> Callable[[Any], Any]:
    """Return the parser of `field`. Given None, it returns the field's default."""
    return _PARSERS.get(field, parse_label)
