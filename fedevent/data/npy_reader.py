"""Read the `.npy` files of KPGNN, HISEvent and SocialED, with a restricted unpickler."""

import datetime
import pickle
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pandas as pd
from numpy._core.multiarray import scalar
from numpy.lib import format as npy
from pandas._libs.tslibs.timestamps import _unpickle_timestamp

from fedevent.errors import FedEventError

_EVENTS2012 = "event id text user created_at - - - - hashtags mentions - entities - - -"
_EVENT2018 = "id user text - event mentions hashtags - - created_at - entities -"
_SOCIALED = "id text event - - entities user created_at - hashtags mentions"

# The files have no header, so the column count identifies the layout. A dash is an unused column.
LAYOUTS = {
    len(columns): columns
    for layout in (_SOCIALED, _EVENT2018, f"- {_EVENT2018} -", _EVENTS2012, f"- {_EVENTS2012} -")
    for columns in [layout.split()]
}

_MULTIARRAY_MODULES = ("numpy._core.multiarray", "numpy.core.multiarray")
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): np.dtype,
    # Called with a buffer, the real class would interpret arbitrary bytes as object pointers.
    ("numpy", "ndarray"): None,
    **{(module, "_reconstruct"): lambda *_: np.empty(0) for module in _MULTIARRAY_MODULES},
    **{(module, "scalar"): scalar for module in _MULTIARRAY_MODULES},
    ("pandas._libs.tslibs.timestamps", "Timestamp"): pd.Timestamp,
    ("pandas._libs.tslibs.timestamps", "_unpickle_timestamp"): (
        lambda value, _, zone, unit=10: _unpickle_timestamp(value, None, zone, unit)
    ),  # pandas 1 wrote no unit, and meant nanoseconds
    **{
        ("datetime", n): getattr(datetime, n) for n in ("date", "datetime", "timedelta", "timezone")
    },
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(
                f"it holds a {module}.{name}, and only arrays, text, numbers and times are loaded"
            )
        return _ALLOWED_GLOBALS[module, name]


def read_npy_rows(name: str, file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row, numbered from 1, with FedEvent's field names."""
    try:
        table = _unpickle_table(file)
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise FedEventError(f"Cannot read {name}: {error}.") from error
    if table.shape[1] not in LAYOUTS:
        widths = ", ".join(map(str, LAYOUTS))
        raise FedEventError(f"{name} has {table.shape[1]} columns. Known layouts have {widths}.")
    for row_number, cells in enumerate(table, 1):
        row = dict(zip(LAYOUTS[table.shape[1]], cells, strict=True))
        yield row_number, row | {"id": str(row["id"])}


def _unpickle_table(file: IO[bytes]) -> np.ndarray:
    is_version_1 = npy.read_magic(file) == (1, 0)
    *_, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    table = _RestrictedUnpickler(file).load() if dtype.hasobject else None
    if not (isinstance(table, np.ndarray) and table.ndim == 2):
        raise ValueError("it is not a two-dimensional array of objects")
    return table
