"""Tables of sensor positions and readings."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .arrays import is_text_file
from .base import ContentError, PathLike, format_list, report_read_errors
from .cells import is_id_name, is_number, is_text, remove_units
from .comments import COMMENT, NUMBERED_ID
from .labels import check_numbered_header, check_summary_labels, is_counting
from .sensor_summaries import check_summary_statistics
from .tables import BLANK_CHARACTERS, MALFORMED_NUMBER, Columns, Table, TextFormat
from .text import TEXT_EXTENSIONS, read_table
from .values import count_columns, read_numbers

_POSITION = r"(?:pos|position|coord|coordinate|loc|location|sensor)"
AXIS = re.compile(
    rf"(?:{_POSITION}[\W_]*)?([xy])[\W_]*{_POSITION}?(?:[\W_]+(?:in )?(?:[cmuμnk]?m|px))?"
)
#: The names of columns that annotate a reading, and so may be empty.
ANNOTATION_NAME = re.compile(
    r"(?:note|comment|remark|description|unit|flag|type|site|location|operator)s?|"
    r"status|date|time|timestamp",
    re.I,
)
UNCERTAINTY_NAME = re.compile(
    r"(?:.*[\W_])?(?:std|stdev|stddev|sd|sigma|\N{GREEK SMALL LETTER SIGMA}|err|error|unc|"
    r"uncertainty|var|variance|noise|tolerance|±|\+/-)(?:[\W_].*)?",
    re.I,
)
READING_NAME = re.compile(r"t|temp|temperature|val|value|reading|measurement|data", re.I)
#: A number with a qualifier or a unit, as in "<0.1", "20.5°C" or "20.5 ± 0.1". A date is none.
QUANTITY = re.compile(r"[<>~≈(\s]*[-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?![-/:.,]?\d).*")
#: Text that starts with a number but has no unit: "3-Jan-24", "2nd floor" or "1-A".
NUMBERED_TEXT = re.compile(
    r"\d+\.?[ /-]?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b.*|"
    r"\d+(?:st|nd|rd|th)\b.*|\d+[-_][a-z].*",
    re.I,
)


class SensorTable(NamedTuple):
    """`points` is ``(m, 2)`` as (x, y); `values` is ``(m,)``, with NaN for a missing reading."""

    points: np.ndarray
    values: np.ndarray


def read_sensors(
    path: PathLike,
    *,
    columns: Columns | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_rows: int | None = None,
) -> SensorTable:
    """Positions and readings from a text table. Units in the header are not converted.

    Without a header, the columns are x, y and the value. `columns` gives the value's column, or
    all three as in "east, north, T", by name or by number from 1. The other keywords are those of
    `read_array`.
    """
    path = Path(path).expanduser()
    format = TextFormat(delimiter, decimal, encoding, skip_rows, columns=columns)
    with report_read_errors(path):
        if not is_text_file(path):
            raise ContentError(
                f"A sensor table must be text ({format_list(TEXT_EXTENSIONS)}). Save it as CSV "
                "with the columns x, y and value."
            )
        table = read_table(path, format)
        indices = _select_columns(table)
        if not _find_header(table):
            check_numbered_header(table)
        check_summary_labels(table, indices)
        numbers = read_numbers(table, indices)
        rows_without_position = _find_rows_without_numbers(table, indices)
        rows_without_position += np.array(table.rows)[~np.isfinite(numbers[:, :2]).all(1)].tolist()
        if rows_without_position:
            row = rows_without_position[0]
            raise ContentError(
                f"Every sensor needs a finite x and y, but line {row + 1} is "
                f"{table.lines[row][:60]!r}. Fill in the position, or delete the line."
            )
        check_summary_statistics(table, indices, numbers)
    return SensorTable(numbers[:, :2].copy(), numbers[:, 2].copy())


def is_sensor_table(
    path: PathLike,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_rows: int | None = None,
) -> bool:
    """Whether `path` is a readable text table whose header names x and y columns."""
    path = Path(path).expanduser()
    format = TextFormat(delimiter, decimal, encoding, skip_rows)
    try:
        return (
            is_text_file(path) and path.is_file() and bool(_find_header(read_table(path, format)))
        )
    except ContentError:
        return False


def _parse_axis_name(name: str) -> str | None:
    match = AXIS.fullmatch(remove_units(name).casefold())
    return match[1] if match else None


def _has_axis_names(names: list[str]) -> bool:
    return {"x", "y"} <= set(map(_parse_axis_name, names))


def _find_header(table: Table) -> list[str]:
    """The nearest names that include x and y, one for each column if there are any such."""
    return max(
        filter(_has_axis_names, map(table.parse_names, table.preamble)),
        key=table.has_one_name_per_column,
        default=[],
    )


def _select_columns(table: Table) -> list[int]:
    """The indices of x, y and the value."""
    width = count_columns(table)
    names = _find_header(table)
    requested_indices = [] if table.format.columns is None else table.resolve_columns()
    if len(requested_indices) == len(set(requested_indices)) == 3:
        return requested_indices
    axis_indices = [
        index for axis in "xy" for index, name in enumerate(names) if _parse_axis_name(name) == axis
    ]
    other_indices = [index for index in range(width) if index not in axis_indices]
    has_header = any(
        table.has_one_name_per_column(table.parse_names(line))
        for line in table.preamble
        if not COMMENT.match(line)
    )
    if len(axis_indices) == 2 and table.has_one_name_per_column(names):
        other_indices = (
            [] if requested_indices else _find_reading_columns(table, names, other_indices)
        )
    elif (
        not names
        and not has_header
        and (other_indices := _find_unnamed_columns(table, other_indices, requested_indices))
    ):
        axis_indices, other_indices = other_indices[:2], other_indices[2:]
    else:
        header_names = names or next(iter(table.find_headers()), [])
        header_text = f" under {format_list(map(repr, header_names))}" if header_names else ""
        raise ContentError(
            "Expected a header that names x and y once each, or three columns with no header, but "
            f"found {width} columns{header_text}. Pass "
            'columns= with the names or numbers of x, y and the value, such as columns="1, 2, 3".'
        )
    if (
        len(value_indices := requested_indices or other_indices) == 1
        and value_indices[0] not in axis_indices
    ):
        return axis_indices + value_indices
    if requested_indices:
        raise ContentError(
            "columns= must give the value's column, or three different ones for x, y and the "
            f"value, not {table.format.columns!r}."
        )
    if not other_indices:
        raise ContentError(
            f"Expected a column of readings, but none of {format_list(map(repr, names))} is "
            "one. Add it, or name it with columns=."
        )
    choices = format_list(
        repr(names[index] if index < len(names) else index + 1) for index in other_indices
    )
    raise ContentError(f"Several columns may hold the readings: {choices}. Choose with columns=.")


def _find_reading_columns(table: Table, names: list[str], indices: list[int]) -> list[int]:
    """The subset of `indices` that may hold the readings, even if they are empty or unreadable."""
    candidates = []
    has_unknown_text = False
    for index in indices:
        name = names[index] if index < len(names) else "?"
        if index < len(names) and is_id_name(name):
            continue
        if ANNOTATION_NAME.fullmatch(remove_units(name)) and not _has_numbers(table, index):
            continue
        has_unit = remove_units(name) != name
        if has_unit or READING_NAME.fullmatch(name) or not _is_text(table, index):
            candidates.append(index)
        else:
            has_unknown_text = True
    if len(candidates) == 1 and candidates[0] < len(names):
        name = remove_units(names[candidates[0]])
        is_numbered = has_unknown_text and is_counting(_iterate_column(table, candidates[0]))
        if UNCERTAINTY_NAME.fullmatch(name) or (is_numbered and not READING_NAME.fullmatch(name)):
            raise ContentError(
                f"The only column that could hold the readings is {name!r}, which may be "
                f"{'sensor numbers' if is_numbered else 'their uncertainty'}. Name the column of "
                "readings with columns=."
            )
    return candidates


def _find_unnamed_columns(
    table: Table, indices: list[int], requested_indices: list[int]
) -> list[int]:
    """The numeric columns of a table without a header, if the first two are surely x and y."""
    numeric = [index for index in indices if not _is_text(table, index)]
    if requested_indices:
        return numeric if len(numeric) >= 3 else []
    if len(numeric) != 3:
        return []
    # Sensor numbers, x and y, before readings that are all empty or words.
    has_later_cells = len(table.get_cells(table.rows[0])) > numeric[-1] + 1
    return [] if has_later_cells and is_counting(_iterate_column(table, numeric[0])) else numeric


def _find_rows_without_numbers(table: Table, indices: list[int]) -> list[int]:
    """The rows between the header and the data with neither numbers nor units in `indices`."""
    rows: list[int] = []
    for row in reversed(range(table.format.skip_rows or 0, table.rows[0])):
        line = table.lines[row]
        cells = table.get_cells(row)
        if _has_axis_names(table.parse_names(line)):
            return rows
        if not line.strip(BLANK_CHARACTERS) or COMMENT.match(line) or len(cells) <= max(indices):
            continue
        if not any(is_text(cells[index]) for index in indices):
            rows.insert(0, row)
    return []


def _iterate_column(table: Table, column: int) -> Iterator[str]:
    return (table.get_cells(row)[column].strip() for row in table.rows)


def _has_numbers(table: Table, column: int) -> bool:
    return any(map(is_number, _iterate_column(table, column)))


def _is_text(table: Table, column: int) -> bool:
    """Whether the column holds words, and no number, number with a unit or error value."""
    has_words = False
    for cell in _iterate_column(table, column):
        is_label = NUMBERED_ID.fullmatch(cell) or NUMBERED_TEXT.fullmatch(cell)
        if is_number(cell) or (
            not is_label and (QUANTITY.fullmatch(cell) or MALFORMED_NUMBER.fullmatch(cell))
        ):
            return False
        has_words = has_words or is_text(cell)
    return has_words
