"""Rows and columns that are not data: column numbers, an index, and summary rows."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from .base import ContentError
from .cells import WHITESPACE_DELIMITER, is_index_name, is_text, normalize_cells
from .tables import Table

#: A statistic's name, as spreadsheets, pandas and R write it, in English and common translations.
_STATISTIC = (
    r"(?:sub|grand ?)?total(?:e?s|e)?|sum(?:me|a|ma|mary)?|somm[ae]|gesamt\w*|overall|"
    r"mean|average|avg|mittel(?:wert)?|durchschnitt|moyenne|m[eé]dia|promedio|m[eé]dian[ae]?|"
    r"std|st\.? ?dev\w*|std\.? ?(?:dev|err)\w*|s\.?d|sem|sigma|stabw\w*|[eé]cart.type|"
    r"standard ?(?:dev|err|abw)\w*|var(?:iance|ianz)?|rmse?|min(?:imum)?|max(?:imum)?|range|"
    r"count|anzahl|(?:25|50|75)%"
)
_QUALIFIER = r"(?:grand|sample|weighted|column|all)"
#: With a digit after it, as in "SD-1" or "Max 2", the word is part of an id.
SUMMARY_LABEL = re.compile(rf"\W*(?:{_QUALIFIER} )?(?:{_STATISTIC})(?:[\W_]\D*)?", re.I)
INTEGER = re.compile(r"[-+]?\d+")


def count_label_axes(table: Table, values: np.ndarray) -> tuple[int, int]:
    """How many of the first rows and columns, 0 or 1, only number the others."""
    format = table.format
    line_number = table.rows[0] + 1
    first_row = normalize_cells(table.get_cells(table.rows[0]))
    headers = table.find_headers()
    first_column = (table.get_cells(row)[0] for row in table.rows)
    may_have_index = format.skip_columns is None and format.columns is None and values.shape[1] > 1
    has_empty_corner = not first_row[0] and not np.isnan(values[1:, 0]).all()
    if _can_have_header_row(table) and may_have_index and has_empty_corner:
        next(first_column)
        # An empty corner with both sides numbered is how pandas writes a frame.
        if is_counting(first_row[1:]) and is_counting(first_column):
            return 1, 1
        if is_counting(first_row[1:]) or _is_evenly_spaced(values[0, 1:]):
            raise ContentError(
                f"Line {line_number} and the first column may be coordinates around an empty "
                f"corner, or data. Pass skip_rows={line_number} and skip_columns=1 to drop them, "
                "or skip_rows=0."
            )
        return 0, 0
    # In 1 2 3 / 4 5 6 the first row is no different from the rest.
    if min(values.shape) > 1 and _is_one_sequence(values):
        return 0, 0
    check_numbered_header(table)
    if may_have_index and len(values) > 1:
        is_named_index = bool(headers) and is_index_name(headers[0][0])
        is_numbered = is_counting(first_column)
        if is_numbered and is_named_index:
            return 0, 1
        is_blank = not first_row[0] and np.isnan(values[:, 0]).all()
        if is_blank or is_numbered or is_named_index:
            raise ContentError(
                f"The first column, from {first_row[0]!r} in line {line_number}, may be "
                f"{'a margin or missing readings' if is_blank else 'row numbers or data'}. Pass "
                "skip_columns=1 to drop it or skip_columns=0 to keep it."
            )
    return 0, 0


def check_numbered_header(table: Table) -> None:
    """Refuse a first row that may be column numbers, which pandas writes for a plain array."""
    if not _can_have_header_row(table):
        return
    first_row, second_row = (normalize_cells(table.get_cells(row)) for row in table.rows[:2])
    if not first_row[0]:
        first_row, second_row = first_row[1:], second_row[1:]
    is_numbered = is_counting(first_row) and first_row != ["1"]
    is_integer_scale = (
        all(map(INTEGER.fullmatch, first_row))
        and not any(map(INTEGER.fullmatch, second_row))
        and _is_evenly_spaced(np.array(first_row, float))
    )
    if is_numbered or is_integer_scale:
        line_number = table.rows[0] + 1
        raise ContentError(
            f"Line {line_number}, {table.lines[line_number - 1][:40]!r}, may be column numbers or "
            f"data. Pass skip_rows={line_number} to drop it or skip_rows=0 to keep it."
        )


def check_summary_labels(table: Table, columns: Collection[int]) -> None:
    """Refuse a row that is labelled as a statistic, in a column other than `columns`.

    A row's label is its first cell of text. One that every row has describes the readings.
    """
    width = len(table.get_cells(table.rows[0]))
    label_columns = [column for column in range(width) if column not in columns]
    summary_labels = {}
    for row in table.rows if label_columns else ():
        cells = table.get_cells(row)
        labels = (cells[column].strip() for column in label_columns if column < len(cells))
        if SUMMARY_LABEL.fullmatch(label := next(filter(is_text, labels), "")):
            summary_labels[row] = label
    if 0 < len(summary_labels) < len(table.rows):
        row = min(summary_labels)
        raise describe_summary_row(row, f"is labelled {summary_labels[row]!r}")


def describe_summary_row(row: int, evidence: str) -> ContentError:
    return ContentError(
        f"Line {row + 1} {evidence}, so it may be a summary of other rows. Delete it or start it "
        "with '# '. If it is data, give it an id like those of the others."
    )


def is_counting(cells: Iterable[str]) -> bool:
    """Whether the cells read 0, 1, 2, ... or 1, 2, 3, ..."""
    remaining_cells = map(str.strip, cells)
    first = next(remaining_cells, "")
    return first in ("0", "1") and all(
        cell == str(number) for number, cell in enumerate(remaining_cells, int(first) + 1)
    )


def _can_have_header_row(table: Table) -> bool:
    has_names = table.delimiter != WHITESPACE_DELIMITER and any(
        len(names) > 1 for names in table.find_headers()
    )
    return table.format.skip_rows is None and len(table.rows) > 1 and not has_names


def _is_evenly_spaced(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        steps = np.diff(values)
        return len(steps) > 1 and bool(np.ptp(steps) < 0.02 * abs(steps[0]))


def _is_one_sequence(values: np.ndarray) -> bool:
    return values[0, 0] in (0, 1) and np.array_equal(
        values.ravel(), values[0, 0] + np.arange(values.size)
    )
