"""Resolve dotted paths, such as `record.text`, in nested records.

A segment is a key of an object. In a list, a number selects that element, `key=value` selects the
first object with that value, and any other segment applies to every element. A column whose own
name contains dots, as in a flattened CSV, matches those segments.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from fedevent.data.read_options import normalize_column_name

type Getter = Callable[[dict[Any, Any]], Any]


def compile_path(path: str, keys: Mapping[str, Any], *, ignore_case: bool = False) -> Getter | None:
    """Return a getter for `path`, or None if it starts with no column.

    Args:
        path: A column name or a dotted path.
        keys: The record's keys by normalized name.
        ignore_case: Whether nested keys, too, are compared by normalized name.
    """
    segments = path.split(".")
    for length in range(len(segments), 0, -1):
        if (column := normalize_column_name(".".join(segments[:length]))) in keys:
            key, nested_segments = keys[column], segments[length:]
            if not nested_segments:
                return itemgetter(key)
            return lambda record: get_nested_value(record[key], nested_segments, ignore_case)
    return None


def get_nested_value(value: Any, segments: Sequence[str], ignore_case: bool = False) -> Any:
    """Return the value at `segments` in `value`, or None if there is none."""
    for index, segment in enumerate(segments):
        if value is None:
            break
        if isinstance(value, dict) and segment in value:
            value = value[segment]
        elif "=" in segment:
            key, _, expected = segment.partition("=")
            items = value if isinstance(value, list | np.ndarray) else [value]
            value = next((x for x in items if isinstance(x, dict) and x.get(key) == expected), None)
        elif isinstance(value, dict) and ignore_case:
            by_name = {normalize_column_name(key): item for key, item in value.items()}
            value = by_name.get(normalize_column_name(segment))
        elif not isinstance(value, list | np.ndarray):
            return None
        elif segment.isdecimal():
            value = value[int(segment)] if int(segment) < len(value) else None
        else:
            results = (get_nested_value(item, segments[index:], ignore_case) for item in value)
            nested = (result if isinstance(result, list) else [result] for result in results)
            return [item for items in nested for item in items if item is not None]
    return value
