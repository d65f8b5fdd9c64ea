"""GSLIB (Geo-EAS) and SGeMS text: a title, the variable count, one name per line, then rows."""

import re
from dataclasses import replace

from .base import ContentError, Contents, LazyArray, Metadata
from .cells import WHITESPACE_DELIMITER, is_number, is_text
from .tables import BLANK_CHARACTERS, Table, TextFormat
from .values import count_columns, read_numbers

#: SGeMS's no-data value, and GSLIB's default trimming limits.
MISSING_VALUES = (-9966699.0, -1e21, 1e21)
#: The grid size after the variable count, as GSLIB's programs write it.
COUNT_LINE_SIZE = re.compile(r"\s*\d+\s+(\d+)\s+(\d+)\s+(\d+)(?:\s|$)")
#: The grid size as the title, perhaps before origin and spacing, or as in "grid (3x2x1)".
TITLE_SIZES = (
    re.compile(r"\s*(\d+)\s+(\d+)(?:\s+(\d+)(?:\s+[-+.\de]+)*)?\s*$", re.I),
    re.compile(r".*?(?<![\d.])(\d+) ?x ?(\d+) ?x ?(\d+)(?![\d.])", re.I),
)
#: The length of a count line that goes on with origin, spacing and the number of realizations.
FULL_COUNT_LINE_LENGTH = 11


def parse_gslib_table(lines: list[str], format: TextFormat) -> Table | None:
    """The table in the lines of a text file, or None if they have no GSLIB header."""
    count_line = lines[1].split() if len(lines) > 3 else []
    if not count_line or not count_line[0].isdecimal():
        return None
    start_index = 2 + int(count_line[0])
    names = [line.strip() for line in lines[2:start_index]]
    if not names or not all(name and is_text(name.split()[0]) for name in names):
        return None
    rows = [row for row in range(start_index, len(lines)) if lines[row].strip(BLANK_CHARACTERS)]
    first_row = lines[rows[0]].split() if rows else []
    if len(first_row) != len(names) or not all(map(is_number, first_row)):
        return None
    header = " ".join('"{}"'.format(name.replace('"', "")) for name in names)
    format = replace(format, skip_rows=start_index)
    return Table(lines, rows, [header], WHITESPACE_DELIMITER, format, MISSING_VALUES)


def parse_gslib_grid(table: Table) -> Contents | None:
    """Each variable as (realization, z, y, x), without the axes of size 1.

    None if the header gives no grid size, as for point data.
    """
    title, count_line = table.lines[:2]
    matches = [COUNT_LINE_SIZE.match(count_line), *(size.match(title) for size in TITLE_SIZES)]
    if (match := next(filter(None, matches), None)) is None:
        return None
    nx, ny, nz = map(int, match.groups("1"))
    realization_count, remainder = divmod(len(table.rows), max(nx * ny * nz, 1))
    counts = count_line.split()
    declared_count = int(counts[-1]) if len(counts) == FULL_COUNT_LINE_LENGTH else realization_count
    if remainder or realization_count != declared_count or 0 in (nx, ny, nz):
        raise ContentError(
            f"Its header declares {max(declared_count, 1)} grid(s) of {nx} x {ny} x {nz} cells, "
            f"but it has {len(table.rows):,} rows. Export it again, or correct the header."
        )
    if table.format.columns is not None or table.format.skip_columns:
        raise ContentError(
            "A GSLIB grid's variable is chosen with key=. Leave out columns= and skip_columns=."
        )
    grid_shape = tuple(size for size in (nz, ny, nx) if size > 1) or (1,)
    shape = (realization_count, *grid_shape) if realization_count > 1 else grid_shape
    metadata = Metadata("lower", is_grid=True) if len(grid_shape) > 1 else Metadata()
    names = [line.strip() for line in table.lines[2 : 2 + int(counts[0])]]
    if count_columns(table) != len(names) or len(set(names)) < len(names):
        raise ContentError(
            f"Expected {len(names)} distinct variable names and as many values in each row. "
            "Correct the header."
        )

    def describe_column(index: int) -> LazyArray:
        return LazyArray(shape, lambda: read_numbers(table, [index]).reshape(shape), metadata)

    return {name: describe_column(index) for index, name in enumerate(names)}
