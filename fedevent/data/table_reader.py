"""Read delimited text and workbooks, whose header may follow title lines."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook

from fedevent.data.containers import MAX_RECORD_CHARACTERS
from fedevent.data.diagnostics import Line, warn_about_lines
from fedevent.data.read_options import normalize_column_name
from fedevent.data.schema import Schema
from fedevent.errors import FedEventError

type Rows = Iterator[tuple[Line, dict[str, Any]]]
type _CellRows = Iterator[tuple[int, Sequence[Any]]]

MAX_HEADER_LINE = 20
MIN_DISTINCTIVE_LENGTH = 8  # characters, as in a long id or a date


def read_workbook_rows(name: object, file: IO[bytes], schema: Schema) -> Rows:
    """Read the sheet that the options name, or else the only one with the required column."""
    try:
        workbook = CalamineWorkbook.from_filelike(file)
        sheets = {
            sheet: workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for sheet in ([schema.options.sheet] if schema.options.sheet else workbook.sheet_names)
        }
    except CalamineError as error:
        raise FedEventError(f"Cannot read {name}: {type(error).__name__}, {error}.") from error
    tables = {}
    for sheet, rows in sheets.items():
        is_header = [schema.has_required_column(cells) for cells in rows[:MAX_HEADER_LINE]]
        if any(is_header):
            tables[sheet] = islice(enumerate(rows, 1), is_header.index(True), None)
    if not tables:
        raise FedEventError(_describe_missing_column(name, schema))
    if len(tables) > 1:
        raise FedEventError(
            f"{name} has posts in the sheets {', '.join(tables)}. Name one sheet with --sheet."
        )
    return _map_cells_to_columns(name, *tables.values())


def read_delimited_rows(
    name: object, lines: Iterator[str], schema: Schema, delimiters: str
) -> Rows:
    """Read a table with the first of `delimiters` that exposes the required column."""
    first_lines = list(islice(lines, MAX_HEADER_LINE))
    if not (first_line := "".join(first_lines).lstrip().partition("\n")[0]):
        raise FedEventError(f"{name} is empty.")
    for index, line in enumerate(first_lines):
        for delimiter in delimiters:
            if schema.has_required_column(_split_header(line, delimiter)):
                body = chain(first_lines[index:], lines)
                return _map_cells_to_columns(name, _split_cells(name, body, delimiter, index + 1))
    raise FedEventError(
        f"{_describe_missing_column(name, schema)} The first line is: {first_line:.200}"
    )


def read_plain_text_rows(name: object, lines: Iterator[str], schema: Schema) -> Rows:
    """Read one post from each line, unless the file is a table saved as `.txt`."""
    first_lines = list(islice(lines, MAX_HEADER_LINE))
    lines = chain(first_lines, lines)
    tab_counts = [line.strip().count("\t") for line in first_lines if line.strip()]
    if len(tab_counts) > 1 and min(tab_counts) == max(tab_counts) > 0:
        return read_delimited_rows(name, lines, schema, "\t")
    for line in first_lines:
        for delimiter in "\t,;|":
            columns = _split_header(line, delimiter)
            if schema.has_required_column(columns) and schema.count_fields(columns) > 1:
                return read_delimited_rows(name, lines, schema, delimiter)
    column = schema.required_column
    return (
        (number, {column: line.strip()}) for number, line in enumerate(lines, 1) if line.strip()
    )


def _describe_missing_column(name: object, schema: Schema) -> str:
    return (
        f"{name} has no '{schema.required_column}' column. "
        f"Name the column that holds it with --column {schema.fields[0]}=NAME."
    )


def _split_header(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(delimiter, 10_000)]


def _split_cells(name: object, lines: Iterator[str], delimiter: str, line_number: int) -> _CellRows:
    """Yield each row's first line number and cells, never letting a stray quote merge rows.

    Tab-separated files are written both with and without quoting, so a row in one that is not
    validly quoted is split literally. With any other delimiter such a row is an error.
    """
    csv.field_size_limit(max(MAX_RECORD_CHARACTERS, csv.field_size_limit()))
    row_lines: list[str] = []
    pending_lines = deque[str]()
    literal_lines: list[Line] = []
    multiline_lines: list[Line] = []

    def record_lines() -> Iterator[str]:
        while line := pending_lines.popleft() if pending_lines else next(lines, ""):
            row_lines.append(line)
            yield line

    def create_reader() -> Iterator[list[str]]:
        return csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)

    def create_error(reason: object) -> FedEventError:
        return FedEventError(
            f"{name}, line {line_number}: {reason}. Enclose a cell that contains {delimiter!r} or "
            "a quote in quotes, and double each quote inside it."
        )

    reader, column_count = create_reader(), 0
    while True:
        try:
            if (cells := next(reader, None)) is None:
                break
            if len(row_lines) > 1 and _are_separate_rows(row_lines, delimiter, column_count):
                raise csv.Error(f"an unbalanced quote merges {len(row_lines)} rows")
        except csv.Error as error:
            if delimiter != "\t":
                raise create_error(error) from error
            cells = [cell.lstrip(" ") for cell in row_lines[0].removesuffix("\n").split("\t")]
            pending_lines.extendleft(reversed(row_lines[1:]))
            del row_lines[1:]
            literal_lines.append(line_number)
            reader = create_reader()
        column_count = column_count or len(cells)
        if len(cells) > column_count and "".join(cells[column_count:]).strip():
            raise create_error(f"{len(cells)} cells under {column_count} headings")
        # The quoting is valid, but it may have been written around rows that were already merged.
        if len(row_lines) > 1 and (column_count == 1 or "\t" in "".join(cells)):
            multiline_lines.append(line_number)
        yield line_number, cells
        line_number += len(row_lines)
        row_lines.clear()
    warn_about_lines(name, "unbalanced quotes were read as text", literal_lines)
    warn_about_lines(name, "quotes join several lines into one post", multiline_lines)


def _are_separate_rows(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether lines that a quoted cell spans are complete rows themselves."""
    if column_count < 2 or min(lines[i].count(delimiter) for i in (0, -1)) < column_count - 1:
        return False
    if delimiter == "\t":
        return True
    # Posts contain commas, so every line must also repeat the shape of the numeric cells, such
    # as an id or a time, that precede the opening quote or follow the closing quote.
    prefix, suffix = lines[0].partition('"')[0], lines[-1].rpartition('"')[2].rstrip()
    for context, template in (prefix, "^{}"), (suffix, "{}$"):
        cells = context.split(delimiter)
        numeric_length = sum(len(cell) for cell in cells if cell[:1].isdecimal())
        shapes = (
            re.sub(r"\d+", r"\\d++", re.escape(cell))
            if cell[:1].isdecimal()
            else f"[^{delimiter}]*+" * bool(cell)
            for cell in cells
        )
        pattern = template.format(re.escape(delimiter).join(shapes))
        is_distinctive = numeric_length >= (1 if len(lines) > 2 else MIN_DISTINCTIVE_LENGTH)
        if is_distinctive and all(re.search(pattern, line) for line in lines if line.strip()):
            return True
    return False


def _map_cells_to_columns(name: object, rows: _CellRows) -> Rows:
    """Key each row's cells by the header, skipping empty rows and repeats of the header."""
    header = [normalize_column_name(cell) for cell in next(rows)[1]]
    if duplicates := [column for column in header if column and header.count(column) > 1]:
        raise FedEventError(f"{name} has more than one '{duplicates[0]}' column.")
    padding = [""] * len(header)
    for line, cells in rows:
        if not any(str(cell).strip() for cell in cells):
            continue
        for cell, column in zip(cells, header, strict=False):
            if normalize_column_name(str(cell).lstrip("\ufeff")) != column:
                yield line, dict(zip(header, chain(cells, padding), strict=False))
                break
