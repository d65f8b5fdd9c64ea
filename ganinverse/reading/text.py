"""Tell the text formats apart by their headers: Esri grid, GSLIB or plain table."""

from pathlib import Path

from .base import ContentError, Contents, LazyArray
from .esri import parse_esri_grid
from .gslib import parse_gslib_grid, parse_gslib_table
from .matrices import read_matrix
from .tables import Table, TextFormat, find_table, read_lines

GSLIB_EXTENSIONS = (".gslib", ".sgems", ".out")
#: A spreadsheet never writes GSLIB, so a word in its third row is an error and not a name.
DELIMITED_EXTENSIONS = (".csv", ".tsv")
TEXT_EXTENSIONS = (*DELIMITED_EXTENSIONS, ".txt", ".dat", ".asc", ".xyz", *GSLIB_EXTENSIONS)


def read_table(path: Path, format: TextFormat) -> Table:
    """The table in a plain or GSLIB file."""
    lines = read_lines(path, format.encoding)
    return _find_gslib_table(path, lines, format) or find_table(lines, format)


def read_text_contents(path: Path, format: TextFormat, *, grids_only: bool = False) -> Contents:
    """The arrays in a text file. With `grids_only`, a plain table gives none."""
    lines = read_lines(path, format.encoding)
    if contents := parse_esri_grid(lines, format):
        return contents
    table = _find_gslib_table(path, lines, format)
    if table and (contents := parse_gslib_grid(table)):
        return contents
    if grids_only:
        return {}
    matrix = read_matrix(table or find_table(lines, format))
    return {"": LazyArray(matrix.shape, lambda: matrix)}


def _find_gslib_table(path: Path, lines: list[str], format: TextFormat) -> Table | None:
    extension = path.suffix.lower()
    if extension in GSLIB_EXTENSIONS:
        if table := parse_gslib_table(lines, format):
            return table
        raise ContentError(
            "Expected GSLIB text: a title such as 'nx ny nz', the number of variables, one name "
            "per line, then one value of each variable per row. Correct the file, or rename a "
            "plain table to .txt."
        )
    # skip_rows says where the table starts, which leaves no header to interpret.
    if extension in DELIMITED_EXTENSIONS or format.skip_rows is not None:
        return None
    table = parse_gslib_table(lines, format)
    # "T", "1", "broken", "3" is also a single column with a bad cell, unless a grid is declared.
    return (
        table
        if table and (len(table.get_cells(table.rows[0])) > 1 or parse_gslib_grid(table))
        else None
    )
