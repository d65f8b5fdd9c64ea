"""A text table as an array: without labels, and with NaN for missing rows."""

import numpy as np

from .base import ContentError, check_array_size
from .labels import check_summary_labels, count_label_axes
from .tables import BLANK_CHARACTERS, Table
from .values import count_columns, read_numbers


def read_matrix(table: Table) -> np.ndarray:
    """A matrix, or a vector if there is just one column or one row."""
    width = count_columns(table)
    format = table.format
    columns = (
        range(format.skip_columns or 0, width)
        if format.columns is None
        else table.resolve_columns()
    )
    if not columns:
        raise ContentError(
            f"None of its {width} columns is left. Check skip_columns= and columns=."
        )
    check_summary_labels(table, columns)
    values = read_numbers(table, columns)
    label_row_count, label_column_count = count_label_axes(table, values)
    values = _insert_missing_rows(
        table, table.rows[label_row_count:], values[label_row_count:, label_column_count:], width
    )
    return values.ravel() if 1 in values.shape else values


def _insert_missing_rows(
    table: Table, rows: list[int], values: np.ndarray, width: int
) -> np.ndarray:
    """Insert a row of NaN for each empty row that stands for missing readings."""
    lines = table.lines
    empty_row_policy = table.format.empty_rows
    if empty_row_policy == "skip":
        return values
    first_line = next(
        (row + 1 for row in reversed(range(rows[0])) if lines[row].strip(BLANK_CHARACTERS)), 0
    )
    first_line = min(max(first_line, table.format.skip_rows or 0), rows[0])
    is_contiguous = rows[-1] - rows[0] == len(rows) - 1
    inner_rows = () if is_contiguous else range(rows[0], rows[-1])
    empty_rows = [row for row in inner_rows if not lines[row].strip(BLANK_CHARACTERS)]
    quoted_rows = []
    if width == 1:
        # pandas writes a lone missing value as "", so that counts at the ends of the data too.
        quoted_rows = [row for row in range(first_line, len(lines)) if lines[row] == '""']
        # Just under a title, though, "" is also how an empty row is written.
        ambiguous_rows = [row for row in quoted_rows if first_line and row < rows[0]]
        ambiguous_rows += [row for row in empty_rows if lines[row] != '""']
        if len(rows) > 2 and ambiguous_rows == [row + 1 for row in rows[:-1]]:  # Double spacing.
            ambiguous_rows = []
    else:
        # Empty cells under a title are a margin. Under a header or nothing they may be a first row.
        if not first_line or len(table.parse_names(lines[first_line - 1])) == width:
            leading_rows = [row for row in range(first_line, rows[0]) if lines[row].strip(" ")]
            empty_rows = leading_rows + empty_rows
        ambiguous_rows = [row for row in empty_rows if lines[row].strip(" ")]
    if empty_row_policy is None and ambiguous_rows:
        raise ContentError(
            f"Line {ambiguous_rows[0] + 1} is empty, which may be missing readings or spacing. "
            'Pass empty_rows="missing" to read it as NaN, or empty_rows="skip".'
        )
    missing_rows = sorted({*quoted_rows, *(empty_rows if empty_row_policy else ())})
    if not missing_rows:
        return values
    check_array_size((len(values) + len(missing_rows), values.shape[1]))
    return np.insert(values, np.searchsorted(rows, missing_rows), np.nan, axis=0)
