"""Split a line of delimited text into cells, and parse numbers and column names."""

import csv
import math
import re

#: The sentinel delimiter for any sequence of whitespace characters.
WHITESPACE_DELIMITER = " "
#: Lowercase cells that denote a missing value.
MISSING_TOKENS = {"", "na", "n/a", "#n/a", "<na>", "null"}
INDEX_NAMES = {"", "#", "id", "index", "no", "no.", "nr", "nr.", "row", "unnamed: 0"}
ID_NAME_PATTERN = re.compile(
    r"(?=.*[a-z#№])"  # Both words are optional, but a unit such as "%" is not an ID.
    r"(?:sensor|probe|ch|chan|channel|station|point|node|well|tc|tag|serial)?[\W_]*"
    r"(?:id|name|label|no|nr|num|number|idx|index)?\.?"
)
# In these templates, {0} is the decimal separator and {1} is the thousands separator.
_PLAIN_TEMPLATE = r"[-+]?(?:(?:\d+(?:{0}\d*)?|{0}\d+)(?:[ed][-+]?\d+)?|nan|inf|infinity)"
_GROUPED_TEMPLATE = r"[-+]?[1-9]\d{{0,2}}(?:{1}\d{{3}})+(?:{0}\d*)?"
_SEPARATOR_PATTERNS = {".": (r"\.", ","), ",": (",", r"\.")}
#: Patterns for a number without and with thousands separators, keyed by the decimal separator.
PLAIN_NUMBER_PATTERNS = {
    separator: re.compile(_PLAIN_TEMPLATE.format(*patterns), re.I)
    for separator, patterns in _SEPARATOR_PATTERNS.items()
}
GROUPED_NUMBER_PATTERNS = {
    separator: re.compile(_GROUPED_TEMPLATE.format(*patterns))
    for separator, patterns in _SEPARATOR_PATTERNS.items()
}


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter`, except inside double quotes."""
    if '"' not in line:
        return line.split(None if delimiter == WHITESPACE_DELIMITER else delimiter)
    line = " ".join(line.split()) if delimiter == WHITESPACE_DELIMITER else line
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def normalize_cells(cells: list[str]) -> list[str]:
    """Strip whitespace from each cell, and drop trailing empty cells."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_number(cell: str, decimal_separator: str, grouped: bool) -> float | None:
    """The value of `cell`: NaN if it is in `MISSING_TOKENS`, or None if it is not numeric.

    Args:
        decimal_separator: "." or ",".
        grouped: Whether to accept the other of those characters as a thousands separator.
    """
    cell = cell.strip().lower()
    if grouped and GROUPED_NUMBER_PATTERNS[decimal_separator].fullmatch(cell):
        cell = cell.replace("," if decimal_separator == "." else ".", "")
    if PLAIN_NUMBER_PATTERNS[decimal_separator].fullmatch(cell):
        return float(cell.replace(",", ".").replace("d", "e"))
    return math.nan if cell in MISSING_TOKENS else None


def is_text(cell: str) -> bool:
    """Whether `cell` is neither a missing value nor a number with either decimal separator."""
    return all(parse_number(cell, separator, grouped=True) is None for separator in ".,")


def is_number(cell: str) -> bool:
    return cell.strip().lower() not in MISSING_TOKENS and not is_text(cell)


def is_index_name(name: str) -> bool:
    """Whether `name` is the header of a row index column."""
    return name.casefold() in INDEX_NAMES


def is_id_name(name: str) -> bool:
    """Whether `name` is the header of a row index column or a sensor ID column."""
    return is_index_name(name) or bool(ID_NAME_PATTERN.fullmatch(name.casefold()))


def remove_units(name: str) -> str:
    """Remove text in parentheses or square brackets, so that "T (K)" becomes "T"."""
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", name).strip()
