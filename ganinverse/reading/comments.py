"""Tell comments from the rows that also start with #: sensor ids and spreadsheet errors."""

import re

from .base import ContentError
from .cells import WHITESPACE_DELIMITER, is_number, is_text, normalize_cells, split_cells

#: An error value of a spreadsheet in any language, as in #N/A, #DIV/0!, #¡REF! or #ЗНАЧ!.
SHEET_ERROR = r"#(?:N/[A-Z]\b|NV\b|GETTING_DATA|ERROR\b|[¡¿]?(?:[^\W\da-z]|[/0])+[!?])"
COMMENT = re.compile(rf" *(?!{SHEET_ERROR})(?:#+|%|//)")
#: "#2," continues an id such as "TC1 #2", and "###" is a number that did not fit its cell.
TRAILING_COMMENT = re.compile(
    rf"(?<=\d) +(?!{SHEET_ERROR}|#\d+[,;|\s]+[-+]?[\d.]|#{{3,}}\s*(?:$|[-+\d]))#.*"
)
NUMBERED_ID = re.compile(r"#\d+")
#: A spreadsheet fills a cell with # if its number does not fit.
OVERFLOW = re.compile(r"#+")
MIN_UNDELIMITED_OVERFLOW = 3


def find_hash_rows(
    lines: list[str], hash_indices: list[int], sample: str, delimiter: str, has_id_header: bool
) -> list[int]:
    """The subset of `hash_indices`, the lines that start with #, that are rows like `sample`."""
    sample_cells = [cell.strip() for cell in split_cells(sample, delimiter)]
    has_text_ids = is_text(sample_cells[0])
    rows = []
    for index in hash_indices:
        cells = [cell.strip() for cell in split_cells(lines[index], delimiter)]
        first = cells[0]
        if len(normalize_cells(cells)) > len(sample_cells) or len(cells) < len(
            normalize_cells(sample_cells)
        ):
            continue
        if len(sample_cells) > 1 and not _has_mostly_numbers(cells[1:], sample_cells[1:]):
            continue
        if OVERFLOW.fullmatch(first):
            is_marker = delimiter == WHITESPACE_DELIMITER and len(first) < MIN_UNDELIMITED_OVERFLOW
            if not is_marker and not (len(cells) == 1 and _is_next_to_comment(lines, index)):
                rows.append(index)
        elif len(cells) == 1 or first.lstrip("#")[0].isspace():
            continue
        elif (has_text_ids and NUMBERED_ID.fullmatch(first)) or (
            sample_cells[0].startswith("#") and is_text(first[1:])
        ):
            rows.append(index)
        elif has_text_ids or has_id_header or _is_error_name(first[1:], delimiter):
            raise ContentError(
                f"Line {index + 1} starts with {first!r} and has the cells of a row, so it may be "
                "a comment or data. Put a space after the # of a comment, or remove the #."
            )
    return rows


def _has_mostly_numbers(cells: list[str], sample_cells: list[str]) -> bool:
    """Whether numbers are not outnumbered by words, in the columns where the sample has none."""
    value_cells = [
        cell for cell, sample in zip(cells, sample_cells, strict=False) if not is_text(sample)
    ]
    number_count = sum(is_number(cell) or cell.startswith("#") for cell in value_cells)
    return 2 * number_count >= max(len(normalize_cells(value_cells)), 1)


def _is_error_name(text: str, delimiter: str) -> bool:
    """An error value is capitalized, as in #BUSY or #Error. "#dt,0.1" is a comment."""
    return is_text(text) and (
        text.isupper() if delimiter == WHITESPACE_DELIMITER else not text.islower()
    )


def _is_next_to_comment(lines: list[str], index: int) -> bool:
    """Whether a line of # is a rule above or below a comment with text."""
    neighbors = lines[max(index - 1, 0) : index + 2]
    return any(COMMENT.match(line) and line.strip("# ") for line in neighbors)
