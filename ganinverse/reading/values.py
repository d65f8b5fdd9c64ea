"""Parse the rows of a text table as numbers."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ..runtime.cf_conventions import match_sentinels
from .base import ContentError, check_array_size
from .cells import (
    GROUPED_NUMBER_PATTERNS,
    PLAIN_NUMBER_PATTERNS,
    WHITESPACE_DELIMITER,
    normalize_cells,
    parse_number,
)
from .tables import Table

BLOCK_CELL_COUNT = 20_000


def read_numbers(table: Table, columns: Sequence[int]) -> np.ndarray:
    """``(rows, columns)`` float64 values, with NaN for missing ones."""
    check_array_size((len(table.rows), len(columns)))
    decimal = table.format.decimal or _detect_decimal_mark(table, columns)
    values = np.empty((len(table.rows), len(columns)))
    # An irregular cell then sends only its own block to the slow, cell-by-cell parser.
    block_size = max(1, BLOCK_CELL_COUNT // len(columns))
    for start in range(0, len(values), block_size):
        block = slice(start, start + block_size)
        values[block] = _read_block(table, block, columns, decimal)
    if table.missing_values:
        values[match_sentinels(values, table.missing_values)] = np.nan
    return values


def count_columns(table: Table) -> int:
    """The number of columns, less those at the end that are empty and have no name."""
    lines = table.body
    delimiter = table.delimiter
    if delimiter == WHITESPACE_DELIMITER or table.has_text('"'):
        lengths = [len(table.get_cells(row)) for row in table.rows]
    else:
        lengths = [line.count(delimiter) + 1 for line in lines]
    min_length = min(lengths)
    width = len(next(iter(table.find_headers()), []))
    max_length = max(lengths)
    for row, length in zip(table.rows, lengths, strict=True):
        if width >= max_length:
            break
        if length > width:
            line = table.lines[row]
            trailing_count = line[len(line.rstrip(" " + delimiter)) :].count(delimiter)
            is_unquoted = delimiter != WHITESPACE_DELIMITER and '"' not in line
            width = max(
                width,
                length - trailing_count
                if is_unquoted
                else len(normalize_cells(table.get_cells(row))),
            )
    if min_length < width:
        short_row, long_row = (
            table.rows[lengths.index(length)] for length in (min_length, max_length)
        )
        raise ContentError(
            f"Rows must be equally long, but line {short_row + 1} has {min_length} cells and line "
            f"{long_row + 1} has {max_length}. Write NaN for a missing value, start a note with #, "
            "or pass skip_rows= for lines above the table."
        )
    return width


def _read_block(table: Table, block: slice, columns: Sequence[int], decimal: str) -> np.ndarray:
    rows = table.rows[block]
    for lines in _iterate_loadtxt_inputs(table.body[block], table.delimiter, decimal):
        with contextlib.suppress(ValueError):
            values = np.loadtxt(
                lines,
                delimiter=None if table.delimiter == WHITESPACE_DELIMITER else table.delimiter,
                comments=None,
                quotechar='"',
                usecols=columns,
                ndmin=2,
            )
            # An unclosed quote joins lines.
            if len(values) == len(rows):
                return values
    return np.array([_read_row(table, row, columns, decimal) for row in rows])


def _iterate_loadtxt_inputs(lines: list[str], delimiter: str, decimal: str) -> Iterator[list[str]]:
    """Spellings of the same numbers that NumPy's fast parser may accept, the cheapest first."""
    if decimal == ",":
        if delimiter == "," or any("." in line for line in lines):
            return
        lines = [line.replace(",", ".") for line in lines]
    yield lines
    lines = [line.replace("D", "e") for line in lines]
    if delimiter != WHITESPACE_DELIMITER:
        # Twice, because adjacent empty cells share a delimiter.
        replacement = (delimiter * 2, f"{delimiter}nan{delimiter}")
        lines = [
            f"{delimiter}{line}{delimiter}".replace(*replacement).replace(*replacement)[1:-1]
            for line in lines
        ]
    yield lines


def _read_row(table: Table, row: int, columns: Sequence[int], decimal: str) -> list[float]:
    cells = table.get_cells(row)
    values = []
    for column in columns:
        cell = cells[column] if column < len(cells) else ""
        value = parse_number(cell, decimal, grouped=table.format.decimal is not None)
        if value is None:
            raise ContentError(
                f"Expected a number in line {row + 1}, column {column + 1}, but found "
                f"{cell.strip()[:60]!r}. {_describe_remedy(table, row, cell.strip(), decimal)}"
            )
        values.append(value)
    return values


def _describe_remedy(table: Table, row: int, cell: str, decimal: str) -> str:
    for mark in ".,":
        if GROUPED_NUMBER_PATTERNS[mark].fullmatch(cell) and not table.format.decimal:
            return f'If its thousands are separated, pass decimal="{mark}".'
    if any(pattern.fullmatch(cell) for pattern in PLAIN_NUMBER_PATTERNS.values()):
        return f'The decimal mark is taken to be "{decimal}": use one throughout, or pass decimal=.'
    header = f"skip_rows={row + 1} if this line is a header, or " if row == table.rows[0] else ""
    return f"Correct it or write NaN; or pass {header}columns= to leave out a column of text."


def _detect_decimal_mark(table: Table, columns: Sequence[int]) -> str:
    first_ambiguity = None
    for row, cell in _iterate_marked_cells(table, columns):
        mark, other = (",", ".") if "," in cell else (".", ",")
        if PLAIN_NUMBER_PATTERNS[mark].fullmatch(cell):
            # Semicolons are the delimiter where commas are decimal and points separate thousands.
            if not GROUPED_NUMBER_PATTERNS[other].fullmatch(cell) or (mark == ",") == (
                table.delimiter == ";"
            ):
                return mark
            first_ambiguity = first_ambiguity or (row, cell, mark, other)
    if first_ambiguity:
        row, cell, mark, other = first_ambiguity
        raise ContentError(
            f'Line {row + 1} has {cell!r}, where "{mark}" may be a decimal mark or separate '
            f'thousands. Pass decimal="{mark}" for the first or decimal="{other}" for the second.'
        )
    return "."


def _iterate_marked_cells(table: Table, columns: Sequence[int]) -> Iterator[tuple[int, str]]:
    """Cells with a point or comma; none if the decimal mark can only be a point."""
    indicator = {";": "", ",": '"'}.get(table.delimiter, ",")
    if table.has_text(indicator):
        search_mark = re.compile("[.,]").search
        for row in table.rows:
            if search_mark(table.lines[row]):
                cells = table.get_cells(row)
                selected_cells = (
                    cells[column].strip() for column in columns if column < len(cells)
                )
                yield from ((row, cell) for cell in selected_cells if search_mark(cell))
