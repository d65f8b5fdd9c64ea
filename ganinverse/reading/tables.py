"""Find the table in a text file: its delimiter, its header and its rows."""

import codecs
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..runtime.validation import validate_choice, validate_integer
from .base import ContentError, format_list
from .cells import (
    WHITESPACE_DELIMITER,
    is_id_name,
    is_number,
    is_text,
    normalize_cells,
    remove_units,
    split_cells,
)
from .comments import COMMENT, SHEET_ERROR, TRAILING_COMMENT, find_hash_rows

#: Names from the header or numbers from 1: one, a list, or a string such as "x, y, 4".
type Columns = str | int | Sequence[str | int]

MAX_TEXT_BYTES = 2**31
BLANK_CHARACTERS = ' \t,;"\xa0\x1a'
#: A malformed number such as "(1.5)", "1.5 K" or "ca. 1.5", or what a program writes in place of a
#: number. It must not be classified as a header.
MALFORMED_NUMBER = re.compile(
    rf"{SHEET_ERROR}|#+|\?+|Err:\d+|ERR(?:OR)?|OVER(?:FLOW|LOAD)?|None|-?1\.#\w+|"
    r"\W*\d+(?:\W\d+)?\W*|(?:[a-z]+\.? )?\W*\d+[.,]\d+ ?\S{0,4}"
)
#: A line above the table that declares a missing value, as in "# NODATA_value = -9999".
MISSING_VALUE_LINE = re.compile(
    r"\W*(?:no[ _-]?data(?:[ _]?value)?|(?:missing|_?fill)[ _]?value|null)[\s:=,;\"]+"
    r"([-+]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)[\s,;\"]*",
    re.I,
)


@dataclass(frozen=True)
class TextFormat:
    """The format options of a text file. None means that the option is detected."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip_rows: int | None = None
    skip_columns: int | None = None
    empty_rows: str | None = None
    columns: Columns | None = None

    def __post_init__(self) -> None:
        validate_choice(
            self.delimiter, "delimiter", (",", ";", "\t", WHITESPACE_DELIMITER, "|", None)
        )
        validate_choice(self.decimal, "decimal", (".", ",", None))
        validate_choice(self.empty_rows, "empty_rows", ("skip", "missing", None))
        for name in ("skip_rows", "skip_columns"):
            if getattr(self, name) is not None:
                validate_integer(getattr(self, name), name, 0)
        try:
            codecs.lookup(self.encoding)
        except LookupError, TypeError:
            raise ValueError(
                f'encoding must be a name such as "cp1252" or "utf-16", not {self.encoding!r}.'
            ) from None


@dataclass(frozen=True)
class Table:
    """`rows` index the data in `lines`; `preamble` is the text before them, nearest first.

    `missing_values` are the numbers that the file declares to mean no data.
    """

    lines: list[str]
    rows: list[int]
    preamble: list[str]
    delimiter: str
    format: TextFormat
    missing_values: tuple[float, ...] = ()

    @cached_property
    def body(self) -> list[str]:
        """The lines of `rows`."""
        first = self.rows[0]
        last = self.rows[-1]
        is_contiguous = last - first + 1 == len(self.rows)
        return (
            self.lines[first : last + 1]
            if is_contiguous
            else [self.lines[row] for row in self.rows]
        )

    def has_text(self, text: str) -> bool:
        """Whether any row contains `text`."""
        return text in self._text

    @cached_property
    def _text(self) -> str:
        return "\n".join(self.body)

    def get_cells(self, row: int) -> list[str]:
        return split_cells(self.lines[row], self.delimiter)

    def parse_names(self, line: str) -> list[str]:
        """A line above the data, commented out or not, as column names."""
        line = line[match.end() :] if (match := COMMENT.match(line)) else line
        return normalize_cells(
            split_cells(
                remove_units(line) if self.delimiter == WHITESPACE_DELIMITER else line,
                self.delimiter,
            )
        )

    def has_one_name_per_column(self, names: list[str]) -> bool:
        """Whether there is one name for each column."""
        cells = self.get_cells(self.rows[0])
        return len(normalize_cells(cells)) <= len(names) <= len(cells)

    def find_headers(self) -> list[list[str]]:
        return [
            names
            for names in map(self.parse_names, self.preamble)
            if self.has_one_name_per_column(names)
        ]

    def resolve_columns(self) -> list[int]:
        """The indices of the columns in `format.columns`."""
        requested = self.format.columns
        headers = self.find_headers()
        if isinstance(requested, str):
            requested = (
                [requested]
                if any(requested in names for names in headers)
                else requested.split(",")
            )
        requested = requested if isinstance(requested, Sequence) else [str(requested)]
        return [self._resolve_column(str(name).strip(), headers) for name in requested]

    def _resolve_column(self, requested: str, headers: list[list[str]]) -> int:
        width = len(self.get_cells(self.rows[0]))
        if requested.isdecimal() and 1 <= int(requested) <= width:
            return int(requested) - 1
        for normalize_name in (str, str.casefold, lambda name: remove_units(name).casefold()):
            for names in headers:
                matches = [
                    index
                    for index, name in enumerate(names)
                    if normalize_name(name) == normalize_name(requested)
                ]
                if len(matches) == 1:
                    return matches[0]
        name_hint = f", or one of {format_list(map(repr, headers[0]))}" if headers else ""
        raise ContentError(
            f"columns= has {requested!r}, which does not name exactly one column. Give a number "
            f"from 1 to {width}{name_hint}."
        )


def find_table(lines: list[str], format: TextFormat) -> Table:
    skipped_count = format.skip_rows or 0
    separator_declaration = re.fullmatch(r'"?sep=(.)[",;\s]*', lines[0], re.I)
    rows = [
        row
        for row, line in enumerate(lines)
        if (rest := line.lstrip(BLANK_CHARACTERS))
        and not (rest[0] in "#%/" and COMMENT.match(line))
    ]
    rows = [row for row in rows if row >= skipped_count] if skipped_count else rows
    hash_indices = _find_hash_lines(lines, rows, skipped_count)
    trailing_indices = [row for row in hash_indices if not rows or row > rows[-1]]
    id_indices = [row for row in trailing_indices if re.match(r" *#[\w-]+[,;|\s]", lines[row])]
    last_line = lines[rows[-1]] if rows else ""
    # If every id starts with #, the last other line is the header.
    id_sample = "" if _count_numbers(last_line) else _select_sample(lines, id_indices)
    sample = id_sample or _select_sample(lines, rows) or last_line
    delimiter = format.delimiter or (
        separator_declaration[1]
        if separator_declaration
        else _detect_delimiter(sample, format.decimal)
    )
    if is_comma_ambiguous := delimiter == "," and not (
        format.delimiter or separator_declaration or format.decimal
    ):
        is_comma_ambiguous = re.fullmatch(_COMMA_PAIR, sample) is not None
    sample_cells = split_cells(sample, delimiter)
    if hash_indices and sample_cells:
        has_id_header = _has_id_header(lines, rows, sample_cells, delimiter)
        rows = sorted(rows + find_hash_rows(lines, hash_indices, sample, delimiter, has_id_header))
    start = _find_first_row(lines, rows, sample_cells, delimiter)
    if start is None:
        cause = f"its last line is {sample[:60]!r}" if rows else "it is empty or all comments"
        raise ContentError(
            f"Expected rows of numbers, but {cause}. Export the data again, or pass delimiter= or "
            "encoding= if the numbers are there."
        )
    rows = rows[start:]
    preamble = [
        line
        for line in lines[bool(separator_declaration) : rows[0]]
        if line.strip(BLANK_CHARACTERS)
    ][::-1]
    if is_comma_ambiguous:
        delimiter = _resolve_comma(lines, rows, preamble)
    declarations = filter(None, map(MISSING_VALUE_LINE.fullmatch, preamble))
    missing_values = tuple(float(match[1].replace(",", ".")) for match in declarations)
    return Table(lines, rows, preamble, delimiter, format, missing_values)


def _find_hash_lines(lines: list[str], rows: list[int], start_index: int) -> list[int]:
    """The indices of the lines from `start_index` on that start with # and are not in `rows`."""
    excluded = np.setdiff1d(np.arange(start_index, len(lines)), rows, assume_unique=True)
    return [row for row in excluded.tolist() if lines[row].lstrip(" ").startswith("#")]


def _select_sample(lines: list[str], rows: list[int]) -> str:
    """A typical row. The end of a file is clear of titles, but its last line may be truncated."""
    last_lines = filter(_count_numbers, (lines[row] for row in rows[:-21:-1]))
    return max(itertools.islice(last_lines, 2), key=_count_numbers, default="")


def _find_first_row(
    lines: list[str], rows: list[int], sample_cells: list[str], delimiter: str
) -> int | None:
    """The index in `rows` of the first that is no title or header."""
    width = len(normalize_cells(sample_cells))
    for index, row in enumerate(rows):
        if not _is_data(lines[row], sample_cells, delimiter):
            continue
        # "Run 7" may be an id and a truncated row, but above a header it is a title.
        cells = normalize_cells(split_cells(lines[row], delimiter))
        if 0 < len(cells) < width and is_text(cells[0]) and index + 1 < len(rows):
            names = normalize_cells(split_cells(lines[rows[index + 1]], delimiter))
            if len(names) >= width and not any(map(is_number, names)):
                continue
        follows_malformed_row = index and _is_malformed_row(
            lines[rows[index - 1]], sample_cells, delimiter
        )
        return index - 1 if follows_malformed_row else index
    return None


def _has_id_header(
    lines: list[str], rows: list[int], sample_cells: list[str], delimiter: str
) -> bool:
    for row in rows:
        if _is_data(lines[row], sample_cells, delimiter):
            break
        if (
            (names := normalize_cells(split_cells(lines[row], delimiter)))
            and names[0]
            and is_id_name(names[0])
        ):
            return True
    return False


def read_lines(path: Path, encoding: str) -> list[str]:
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ContentError(
            f"Its {size:,} bytes are past the limit of {MAX_TEXT_BYTES:,} for text. Save it as "
            ".npy or HDF5."
        )
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise ContentError(
            f"Expected text in {encoding}, but {error}. Save it as UTF-8, or pass encoding=, such "
            'as "cp1252" for Excel\'s CSV or "utf-16" for its Unicode text.'
        ) from None
    if not text.isascii():
        text = text.removeprefix("\ufeff").replace("\N{MINUS SIGN}", "-")
        text = re.sub(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3})", "", text)
    lines = text.split("\n")
    if "#" in text:
        return [TRAILING_COMMENT.sub("", line) if "#" in line else line for line in lines]
    return lines


def _split_words(line: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', line[:2000])


def _count_numbers(line: str) -> int:
    return sum(map(is_number, _split_words(line)))


_COMMA_PAIR = r"\s*[-+]?\d+(,\d+)?([eEdD][-+]?\d+)?\s*"


def _detect_delimiter(sample: str, decimal: str | None) -> str:
    unquoted = re.sub(r'"[^"]*"', '""', sample)
    for mark in ";\t|":
        if mark in unquoted and ",\t" not in unquoted:
            return mark
    words = [word for word in unquoted.split() if "," in word]
    are_decimal_commas = all(re.fullmatch(_COMMA_PAIR, word) for word in words)
    return (
        WHITESPACE_DELIMITER
        if not words or (are_decimal_commas and (decimal == "," or len(unquoted.split()) > 1))
        else ","
    )


def _resolve_comma(lines: list[str], rows: list[int], preamble: list[str]) -> str:
    """The delimiter of lines like "1,5": two whole numbers, or one with a decimal comma."""
    body = [lines[row] for row in rows]
    if any("," in line and not re.fullmatch(_COMMA_PAIR, line) for line in body):
        return ","
    if any("," not in line or re.search(r",0\d|-0,", line) for line in body):
        return WHITESPACE_DELIMITER
    if preamble and re.fullmatch(r"[^,]*,[^,\s][^,]*", preamble[0]):
        return ","
    raise ContentError(
        f"Line {rows[0] + 1} has {body[0].strip()!r}, which may be one number or two. Pass "
        'decimal="," for decimal commas, decimal="." for two columns, or that with delimiter=" " '
        "if the commas separate thousands."
    )


def _is_data(line: str, sample_cells: list[str], delimiter: str) -> bool:
    """Whether `line` is no title or header. An ambiguous one is data, so that it raises later."""
    cells = normalize_cells(split_cells(line, delimiter))
    if MISSING_VALUE_LINE.fullmatch(line):
        return False
    if not any(map(is_text, _split_words(line))) or MALFORMED_NUMBER.fullmatch(line.strip()):
        return True
    if cells and all(map(MALFORMED_NUMBER.fullmatch, cells)):
        return True
    label_indices = {index for index, cell in enumerate(sample_cells) if is_text(cell)}
    word_count = sum(
        is_text(cell) for index, cell in enumerate(cells) if index not in label_indices
    )
    number_count = sum(map(is_number, cells))
    return number_count > 0 and (
        word_count == 0
        or (len(cells) >= len(normalize_cells(sample_cells)) and number_count >= word_count)
    )


def _is_malformed_row(line: str, sample_cells: list[str], delimiter: str) -> bool:
    """Whether the line just above the data has numbers where no title or header would."""
    cells = normalize_cells(split_cells(line, delimiter))
    if not cells or MISSING_VALUE_LINE.fullmatch(line):
        return False
    numbers = list(filter(is_number, cells))
    is_full_width = len(cells) == len(normalize_cells(sample_cells))
    has_fraction = any(not number.isdecimal() for number in numbers)
    if delimiter == WHITESPACE_DELIMITER:
        return is_full_width and has_fraction
    return bool(numbers) and (is_full_width or (has_fraction and is_number(cells[0])))
