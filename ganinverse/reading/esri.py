"""Esri ASCII and floating-point grids, whose row 0 is north.

GDAL is not used, since it reads a word or an absent last value in an ASCII grid as 0.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .base import ContentError, Contents, LazyArray, Metadata, check_declared_size, decode_cf_values
from .tables import TextFormat

HEADER_LINE = re.compile(
    r"\s*(ncols|nrows|[xy]ll(?:corner|center)|cellsize|d[xy]|nodata(?:_value)?|byteorder)"
    r"\s+(\S+)\s*",
    re.I,
)
DATA_LINE = re.compile(r"\s*(?:[-+]?[\d.]|nan\b)", re.I)
#: The format's value for a header without NODATA_value.
DEFAULT_NODATA = "-9999"
METADATA = Metadata(origin="upper", is_grid=True)


def parse_esri_grid(lines: list[str], format: TextFormat) -> Contents | None:
    """The grid in the lines of a text file, or None if they have no Esri header."""
    header, start_index = _parse_header(lines)
    if "ncols" not in header or "nrows" not in header:
        return None
    if format.columns is not None or format.skip_columns or (format.skip_rows or 0) > start_index:
        raise ContentError(
            "An Esri grid is read whole. Leave out columns=, skip_columns= and skip_rows=."
        )
    row_count, column_count = _get_shape(header)

    def load() -> np.ndarray:
        # The format allows line breaks anywhere between values.
        rows = [
            _parse_line(line, number)
            for number, line in enumerate(lines[start_index:], start_index + 1)
            if line.strip(" \t\x1a")
        ]
        lengths = [len(row) for row in rows]
        is_transposed = row_count != column_count > 1 and set(lengths) == {row_count} != {1}
        if sum(lengths) != row_count * column_count or is_transposed:
            raise ContentError(
                f"Its header declares nrows={row_count} and ncols={column_count}, but it has "
                f"{sum(lengths):,} values in {len(rows):,} lines. Export it again, or correct the "
                "header."
            )
        return _mask_nodata(np.concatenate(rows).reshape(row_count, column_count), header)

    return {"": LazyArray((row_count, column_count), load, METADATA)}


@contextmanager
def open_esri_float(path: Path) -> Iterator[Contents]:
    """A .flt file of float32 values, with its header in a .hdr file."""
    header_path = path.with_suffix(".HDR" if path.suffix.isupper() else ".hdr")
    header = _parse_header(header_path.read_text().splitlines())[0] if header_path.is_file() else {}
    if not {"ncols", "nrows", "byteorder"} <= header.keys():
        raise ContentError(
            f"It needs {header_path.name} in its directory, with ncols, nrows and byteorder."
        )
    shape = _get_shape(header)

    def load() -> np.ndarray:
        check_declared_size(4 * shape[0] * shape[1], path.stat().st_size)
        dtype = ">f4" if header["byteorder"].upper().startswith("M") else "<f4"
        return _mask_nodata(np.array(np.memmap(path, dtype, "r").reshape(shape)), header)

    yield {"": LazyArray(shape, load, METADATA)}


def _parse_header(lines: list[str]) -> tuple[dict[str, str], int]:
    """The header's values by lower-case keyword, and the index of the line after it."""
    header = {}
    end_index = 0
    for index, line in enumerate(
        itertools.takewhile(lambda line: not DATA_LINE.match(line), lines)
    ):
        if match := HEADER_LINE.fullmatch(line):
            header[match[1].lower()] = match[2]
            end_index = index + 1
    return header, end_index


def _get_shape(header: dict[str, str]) -> tuple[int, int]:
    if not (header["nrows"].isdecimal() and header["ncols"].isdecimal()):
        raise ContentError(
            f"nrows and ncols must be integers, not {header['nrows']!r} and {header['ncols']!r}. "
            "Correct the header."
        )
    return int(header["nrows"]), int(header["ncols"])


def _parse_line(line: str, line_number: int) -> np.ndarray:
    try:
        # Values are separated by spaces, so a comma is the decimal mark of the writer's locale.
        return np.loadtxt([line.replace(",", ".")], comments=None, ndmin=1)
    except ValueError:
        raise ContentError(
            f"Expected numbers separated by spaces in line {line_number}, but found {line[:60]!r}. "
            "Correct it, and write the NODATA_value for a missing value."
        ) from None


def _mask_nodata(values: np.ndarray, header: dict[str, str]) -> np.ndarray:
    nodata = header.get("nodata_value", header.get("nodata", DEFAULT_NODATA))
    return decode_cf_values(values, {"NODATA_value": nodata.replace(",", ".")})
