"""Parse timestamps independently of row order, never guessing between day- and month-first."""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

DAY = 86_400  # seconds
YEAR = 366 * DAY
EPOCH = pd.Timestamp(0, tz="UTC")
MIN_TIME = datetime(1700, 1, 1, tzinfo=UTC).timestamp()
# A few times are outliers if a gap this long separates them from the rest. Old posts resurface,
# whereas a late outlier would become the current block, so the limits differ.
MAX_EARLY_GAP = 5 * YEAR
MAX_LATE_GAP = YEAR
MIN_ROWS_FOR_OUTLIERS = 5
MAX_PARSE_FAILURES = 100  # beyond a tenth of the parsed rows; each failure tries every language

SNOWFLAKE_EPOCH_MILLISECONDS = 1_288_834_974_657
SNOWFLAKE_TIME_SHIFT = 22  # bits
MASTODON_ID_RANGE = (9.5e16, 1.3e17)  # as X ids, these would date from 2011
SPREADSHEET_EPOCH_DAYS = 25_569  # the serial number of 1970-01-01

type _DateOrder = Literal["DMY", "MDY", "YMD"]

_UNIX_TIME = r"\d{9,10}(?:\.\d*)?|\d{12,13}(?:\.\d*)?|\d{16}|\d{19}"
_COMPACT_TIME = r"(?:20\d\d|19\d\d)(?:0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d(?:[0-5]\d)?"
_SERIAL_DATE = r"[2-6]\d{4}(?:[.,]\d+)?"
_ISO_OFFSET = r"[T ]\d\d?(?::?\d\d){0,2}(?:\.\d*)? ?(?:Z|[+-]\d\d?(?::?\d\d)?)$"
_CLOCK = re.compile(
    r"(?<![\d+-])([01]?\d|2[0-3])[:：时時点]([0-5]\d)(?:[:：分]([0-5]\d(?:[.,]\d+)?)秒?|分)?(?!\d)"
)
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?![\d:])")
_DOTTED_CLOCK = re.compile(r"(?<=\d\d )([01]?\d|2[0-3])\.([0-5]\d)(?:\.([0-5]\d))?$")
_YEAR_FIRST = re.compile(r"(?<![\d+-])\d{4} ?[/.年년-] ?(\d*)")
_YEAR_AFTER_ZONE = re.compile(r"(\d\d:\d\d:\d\d \S+) (\d{4})$")  # X's API, and Java
# A zone's name in parentheses, a weekday in parentheses, and the separator in X's interface.
_ANNOTATION = re.compile(r"(?<=\d{4}) \([^()]+\)$|[(（]\w[)）]|(?:星期|周)[一二三四五六日天]|·")


class AmbiguousDateError(ValueError):
    """The value at `index` is valid both day-first and month-first."""

    def __init__(self, index: Any) -> None:
        super().__init__(index)
        self.index = index


def parse_timestamps(
    values: pd.Series, zone: str = "UTC", dayfirst: bool | None = None, *, strict: bool = True
) -> pd.Series:
    """Convert strings to Unix seconds, or NaN where missing or invalid.

    Args:
        values: Strings or None, with a unique index. Formats may differ between rows.
        zone: The time zone of values that have none.
        dayfirst: How to read `03/04/2024`. By default the other values decide.
        strict: Whether to raise if they do not decide, instead of reading it day-first.

    Raises:
        AmbiguousDateError: If `strict` and the date order is undecided.
    """
    strings = values.dropna().astype(str)
    is_compact = strings.str.fullmatch(_COMPACT_TIME)
    if is_compact.any():
        strings = strings.mask(is_compact, strings.str[:8] + "T" + strings.str[8:])
    is_unix, is_serial = map(strings.str.fullmatch, (_UNIX_TIME, _SERIAL_DATE))
    unix = strings[is_unix].astype(float)
    # The magnitude distinguishes seconds, milliseconds, microseconds and nanoseconds.
    unix /= np.select([unix < 1e11, unix < 1e14, unix < 1e17], [1, 1e3, 1e6], 1e9)
    serial = strings[is_serial].str.replace(",", ".").astype(float)
    serial = ((serial - SPREADSHEET_EPOCH_DAYS) * DAY).round()
    strings = strings[~is_unix & ~is_serial]
    iso = _parse_iso_strings(strings[strings.str.match(r"\d{4}")], zone)
    other = _parse_other_strings(strings.drop(iso.index), zone, dayfirst, strict)
    return pd.concat([unix, _localize_times(serial, zone), iso, other]).reindex(values.index)


def extract_snowflake_times(ids: pd.Series) -> pd.Series:
    """Return the creation times encoded in X ids, or all NaN unless every id is one."""
    no_times = pd.Series(np.nan, ids.index)
    strings = ids.dropna().astype(str)
    if strings.empty or not strings.str.fullmatch(r"[1-9][0-9]{16,18}").all():
        return no_times
    numbers = np.array(list(map(int, strings)), np.uint64)
    times = ((numbers >> SNOWFLAKE_TIME_SHIFT) + SNOWFLAKE_EPOCH_MILLISECONDS) / 1000
    is_mastodon = MASTODON_ID_RANGE[0] < numbers.min() <= numbers.max() < MASTODON_ID_RANGE[1]
    if is_mastodon or times.max() > time.time() + DAY:
        return no_times
    return pd.Series(times, strings.index).reindex(ids.index)


def mask_implausible_times(times: pd.Series) -> pd.Series:
    """Replace with NaN the times before 1700, over a year ahead, or isolated from the rest."""
    times = times.where(times.between(MIN_TIME, time.time() + YEAR))
    ordered = np.sort(times.dropna().to_numpy())
    if len(ordered) < MIN_ROWS_FOR_OUTLIERS:
        return times
    tail_size = max(1, len(ordered) // 10)
    gaps = np.diff(ordered)
    min_gap = 10 * (ordered[-1 - tail_size] - ordered[tail_size])  # sparse streams have long gaps
    early = ordered[1 : tail_size + 1][gaps[:tail_size] > max(min_gap, MAX_EARLY_GAP)]
    late = ordered[-1 - tail_size : -1][gaps[-tail_size:] > max(min_gap, MAX_LATE_GAP)]
    return times.where(times.between(early.max(initial=-np.inf), late.min(initial=np.inf)))


def compute_day_indices(times: pd.Series, zone: str) -> pd.Series:
    """Return the date in `zone` of each of these Unix times, in days since 1970."""
    local_datetimes = convert_to_datetimes(times).dt.tz_convert(zone).dt.tz_localize(None)
    return (local_datetimes.dt.tz_localize("UTC") - EPOCH).dt.total_seconds() // DAY


def convert_to_datetimes(times: pd.Series) -> pd.Series:
    """Convert Unix times to UTC timestamps, to the second."""
    return pd.to_datetime(np.floor(times.astype(float)).astype("Int64"), unit="s", utc=True)


def _localize_times(wall_times: pd.Series, zone: str) -> pd.Series:
    """Convert wall-clock times in `zone`, expressed as if in UTC, to Unix times."""
    if zone == "UTC":
        return wall_times
    seconds = np.floor(wall_times[wall_times.abs() < -MIN_TIME])  # in pandas' nanosecond range
    is_dst = np.ones(len(seconds), bool)  # a repeated hour is read as its first occurrence
    naive = convert_to_datetimes(seconds).dt.tz_localize(None)
    localized = naive.dt.tz_localize(zone, is_dst, "shift_forward").dt.tz_convert("UTC")
    offsets = (localized - EPOCH).dt.total_seconds() - seconds
    return wall_times + offsets.reindex(wall_times.index, fill_value=0)


def _parse_iso_strings(strings: pd.Series, zone: str) -> pd.Series:
    """Return the times of those strings that are ISO 8601."""
    datetimes = pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce").dropna()
    times = (datetimes - EPOCH.as_unit("s")).dt.total_seconds()
    if zone == "UTC":
        return times
    return times.where(strings[times.index].str.contains(_ISO_OFFSET), _localize_times(times, zone))


def _parse_other_strings(
    strings: pd.Series, zone: str, dayfirst: bool | None, strict: bool
) -> pd.Series:
    """Parse any other format with `dateparser`, which is slow, about four times for each date."""
    indices: dict[str, int] = {}
    template_indices, offsets = np.empty(len(strings), int), np.empty(len(strings))
    for row, string in enumerate(strings.tolist()):
        template, offsets[row] = _split_clock_offset(string)
        template_indices[row] = indices.setdefault(template, len(indices))
    order = _infer_date_order(indices) if dayfirst is None else "DMY" if dayfirst else "MDY"
    times, is_naive = np.full(len(indices), np.nan), np.zeros(len(indices), bool)
    if strict and order is None:
        for template, index in indices.items():
            if len(_find_valid_orders(template)) == 2:
                raise AmbiguousDateError(strings.index[np.argmax(template_indices == index)])
    row_counts, failure_count, parsed_row_count = np.bincount(template_indices), 0, 0
    for template, index in indices.items():
        if parsed := _parse_template(template, order, zone):
            parsed_row_count += row_counts[index]
            is_naive[index] = parsed.tzinfo is None
            times[index] = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        elif (failure_count := failure_count + 1) > MAX_PARSE_FAILURES + parsed_row_count // 10:
            return pd.Series(np.nan, strings.index)
    results = pd.Series(times[template_indices] + offsets, strings.index)
    return results.mask(is_naive[template_indices], _localize_times(results, zone))


def _split_clock_offset(string: str) -> tuple[str, float]:
    """Round the clock down to 0, 1, 12 or 13 h, which preserves the effect of AM and PM.

    Returns:
        The string with the rounded clock, and the seconds that were removed.
    """
    if not (clock := _CLOCK.search(string) or _DOTTED_CLOCK.search(string)):
        return string, 0
    hour = int(clock[1])
    base_hour = hour // 12 * 12 + (hour % 12 > 0)
    seconds = float(clock[3].replace(",", ".")) if clock[3] else 0
    template = f"{string[: clock.start()]}{base_hour:02}:00:00{string[clock.end() :]}"
    return template, (hour - base_hour) * 3600 + int(clock[2]) * 60 + seconds


def _find_valid_orders(string: str) -> list[_DateOrder]:
    """Return the orders in which an all-numeric date is valid, or none if they are equivalent."""
    if not (date := _NUMERIC_DATE.search(string)) or int(date[1]) == int(date[3]):
        return []
    months: dict[_DateOrder, int] = {"DMY": int(date[3]), "MDY": int(date[1])}
    return [order for order, month in months.items() if 1 <= month <= 12]


def _infer_date_order(strings: Iterable[str]) -> _DateOrder | None:
    """Return the only order that the unambiguous dates have, if there is one."""
    dates = [date for string in strings if (date := _NUMERIC_DATE.search(string))]
    short_dates = [date for date in dates if len(date[4]) <= 2 and 1 <= int(date[4]) <= 31]
    first_numbers, last_numbers = ({int(date[group]) for date in short_dates} for group in (1, 4))
    # In 24-03-05 and 24-03-06, the constant number is the year.
    if len(first_numbers) == 1 < len(last_numbers) and min(first_numbers) > 12:
        return "YMD"
    candidates = (_find_valid_orders(date[0]) for date in dates)
    orders = {valid_orders[0] for valid_orders in candidates if len(valid_orders) == 1}
    return orders.pop() if len(orders) == 1 else None


def _parse_template(template: str, order: _DateOrder | None, zone: str) -> datetime | None:
    """Return the datetime in a string that has a complete date, or None."""
    if len(template) > 100 or len(re.findall(r"\d+", template)) < 2:
        return None
    template = _YEAR_AFTER_ZONE.sub(r"\2 \1", _ANNOTATION.sub(" ", template))
    if date := _NUMERIC_DATE.search(template):
        order = order or [*_find_valid_orders(template), "DMY"][0]
        parts = dict(zip(order, (date[1], date[3], date[4]), strict=True))
        year_code = "%Y" if len(parts["Y"]) == 4 else "%y"
        try:  # `dateparser` would try the other order for a date that is invalid in this one
            day = datetime.strptime("{Y} {M} {D}".format(**parts), f"{year_code} %m %d")
        except ValueError:
            return None
        template = template.replace(date[0], day.date().isoformat())
    if (year_first := _YEAR_FIRST.search(template)) and int(year_first[1] or 0) > 12:
        return None
    parser = _create_parser("YMD" if year_first else "DMY")
    try:
        parsed = parser.get_date_data(template).date_obj
    except ValueError, OverflowError:
        return None
    if parsed is None or parsed.tzinfo is None:
        return parsed
    # An abbreviation such as CST or IST names several zones: prefer `zone`, then India's.
    candidates = (parsed.replace(tzinfo=ZoneInfo(name)) for name in (zone, "Asia/Kolkata"))
    return next((local for local in candidates if local.tzname() == parsed.tzname()), parsed)


@cache
def _create_parser(order: _DateOrder) -> Any:
    from dateparser.date import DateDataParser  # slow to import

    settings = {
        "DATE_ORDER": order,
        "PREFER_LOCALE_DATE_ORDER": False,
        "PARSERS": ["absolute-time"],  # "yesterday" depends on the unknown time of the export
        "STRICT_PARSING": True,
    }
    return DateDataParser(settings=settings, try_previous_locales=False)
