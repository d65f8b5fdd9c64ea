"""One array from a file of any supported kind."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from .base import (
    ContentError,
    Contents,
    LazyArray,
    Metadata,
    PathLike,
    check_array_size,
    format_list,
    report_read_errors,
)
from .containers import open_hdf5, open_npy, open_npz
from .esri import open_esri_float
from .images import open_png
from .matlab import open_matlab
from .netcdf import open_netcdf
from .tables import Columns, TextFormat
from .text import TEXT_EXTENSIONS, read_text_contents
from .tiff import open_tiff

OPENERS = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".mat": open_matlab,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
    ".hdf": open_hdf5,
    ".nc": open_netcdf,
    ".nc4": open_netcdf,
    ".cdf": open_netcdf,
    ".flt": open_esri_float,
    ".png": open_png,
    ".tif": open_tiff,
    ".tiff": open_tiff,
}
EXTENSIONS = (*OPENERS, *TEXT_EXTENSIONS)


def read_array(
    path: PathLike,
    *,
    key: str | None = None,
    columns: Columns | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_rows: int | None = None,
    skip_columns: int | None = None,
    empty_rows: str | None = None,
) -> np.ndarray:
    """The array in a NumPy, MATLAB, HDF5, NetCDF, GSLIB, Esri grid, PNG, TIFF or text file.

    It has the file's values and type, except that declared packing is undone and declared missing
    values are NaN. Text gives float64, with NaN for missing cells, and a vector for one column or
    one row. A file that can be read in two ways raises a ValueError that names the keyword to pass.

    Args:
        key: Which of several arrays; "a/b" for one in a struct or group.
        columns: The columns of a text file to read, by name or by number from 1.
        delimiter: ",", ";", "|", a tab, or " " for any run of spaces and tabs.
        decimal: "." or ",". The other mark may then separate thousands.
        encoding: A text file's encoding, if it is not UTF-8.
        skip_rows: Lines at the top that are not data; 0 keeps a row that looks like a header.
        skip_columns: Columns at the left that are not data; 0 keeps one that looks like an index.
        empty_rows: "skip" or "missing" (NaN), for empty rows among the data.
    """
    format = TextFormat(delimiter, decimal, encoding, skip_rows, skip_columns, empty_rows, columns)
    return load_array(Path(path).expanduser(), key, format)


def read_array_with_metadata(
    path: Path, *, key: str | None = None, **text_options: Any
) -> tuple[np.ndarray, Metadata]:
    """As `read_array`, with what the file declares about the array."""
    with open_array(path, key, TextFormat(**text_options)) as lazy_array:
        return load_real_values(lazy_array), lazy_array.metadata


def read_origin(
    path: PathLike, *, key: str | None = None, encoding: str = "utf-8-sig"
) -> str | None:
    """The origin that a file declares: "upper" if row 0 has the largest y, "lower" if the smallest.

    Esri and GSLIB grids, GeoTIFFs and NetCDF variables with a y coordinate declare one. Other files
    give None. Pass it as a forward model's `origin`.
    """
    path = Path(path).expanduser()
    format = TextFormat(encoding=encoding)
    if is_text_file(path):
        with report_read_errors(path):
            grids = read_text_contents(path, format, grids_only=True)
        return next((lazy_array.metadata.origin for lazy_array in grids.values()), None)
    with open_array(path, key, format) as lazy_array:
        return lazy_array.metadata.origin


def reorder_rows(array: np.ndarray, origin: str | None, target_origin: str | None) -> np.ndarray:
    """`array`, whose origin is `origin`, with its rows reversed if `target_origin` is the other."""
    return array[..., ::-1, :] if {origin, target_origin} == {"upper", "lower"} else array


def is_picture(path: PathLike) -> bool:
    """Whether `path` names a PNG or TIFF file, whose row 0 is the top."""
    return OPENERS.get(Path(path).suffix.lower()) in (open_png, open_tiff)


def is_text_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() in TEXT_EXTENSIONS


def load_array(path: Path, key: str | None, format: TextFormat) -> np.ndarray:
    with open_array(path, key, format) as lazy_array:
        return load_real_values(lazy_array)


def load_real_values(lazy_array: LazyArray) -> np.ndarray:
    array = lazy_array.load()
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise ContentError(
            f"Expected real numbers, but the array has type {array.dtype} and shape "
            f"{array.shape}. Save a real array that is not empty."
        )
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


@contextmanager
def open_array(path: Path, key: str | None, format: TextFormat) -> Iterator[LazyArray]:
    """The array `key`, after a check of its size. Only a text file is read before `load`."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Name a file in it, or read it with read_fields.")
    with report_read_errors(path), _open_contents(path, format) as contents:
        lazy_array = _select_array(contents, key)
        check_array_size(lazy_array.shape)
        yield lazy_array


def _open_contents(path: Path, format: TextFormat) -> AbstractContextManager[Contents]:
    if is_text_file(path):
        return nullcontext(read_text_contents(path, format))
    if path.suffix.lower() not in OPENERS:
        raise ContentError(
            f"Expected one of the extensions {format_list(EXTENSIONS)}, not {path.suffix!r}. "
            "Export the data in one of these forms."
        )
    return OPENERS[path.suffix.lower()](path)


def _select_array(contents: Contents, key: str | None) -> LazyArray:
    if not contents:
        raise ContentError("It holds no array of numbers. Check that it is the file you meant.")
    candidates = [
        lazy_array for lazy_array in contents.values() if not lazy_array.metadata.is_auxiliary
    ]
    if key is None and 1 in (len(candidates), len(contents)):
        return (candidates or list(contents.values()))[0]
    if key is not None and (name := str(key).strip("/")) in contents:
        return contents[name]
    if "" in contents:
        raise ContentError(f"It holds one array with no name, so leave out key={key!r}.")
    cause = "It holds several arrays" if key is None else f"It has no array {key!r}"
    choices = format_list(
        (f"{name!r} {lazy_array.shape}" for name, lazy_array in contents.items()), 50
    )
    raise ContentError(f"{cause}. Pass key= with one of {choices}.")
