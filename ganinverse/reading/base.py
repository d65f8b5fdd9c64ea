"""Shared by all readers: lazily loaded arrays, their metadata, and errors that name the file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime.cf_conventions import decode_values
from ..runtime.validation import check_size

type PathLike = str | os.PathLike[str]

#: Deflate encodes at most 258 bytes in 2 bits.
MAX_DEFLATE_RATIO = 1032


class ContentError(ValueError):
    """Invalid content that a reader detected, as opposed to a library's error on a damaged file."""


class PixelEncoding(NamedTuple):
    """The sample type and photometric interpretation. Images share a scale if these are equal."""

    sample_type: str
    photometric: str = "MinIsBlack"

    def __str__(self) -> str:
        return f"{self.sample_type} {self.photometric}"


class Metadata(NamedTuple):
    """What a file declares about an array.

    Attributes:
        origin: "upper" if row 0 has the largest y, "lower" if the smallest, None if undeclared.
        is_grid: Whether the last two axes are known to be the rows and columns of a field.
        has_channels: Whether an axis indexes channels (different quantities) and not fields.
        is_auxiliary: Whether the array describes another array, and so is read only by its key.
        encoding: The pixel encoding if the array is an image, and otherwise None.
    """

    origin: str | None = None
    is_grid: bool = False
    has_channels: bool = False
    is_auxiliary: bool = False
    encoding: PixelEncoding | None = None


class LazyArray(NamedTuple):
    """An array in an open file, whose values are allocated only by `load`."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    metadata: Metadata = Metadata()


#: A file's arrays by key. A format without array names has a single array, with the key "".
type Contents = dict[str, LazyArray]


def create_unreadable_array(shape: tuple[int, ...], reason: str) -> LazyArray:
    """A placeholder whose `load` raises ``ContentError(reason)``.

    It is listed in `Contents`, so that another array is not selected by default.
    """

    def raise_error() -> np.ndarray:
        raise ContentError(reason)

    return LazyArray(shape, raise_error)


def check_array_size(shape: tuple[int, ...]) -> None:
    """Raise `ContentError` if `shape` exceeds the limit of `check_size`."""
    try:
        check_size(shape, "The array")
    except ValueError as error:
        raise ContentError(error) from None


def check_declared_size(declared_bytes: int, available_bytes: int) -> None:
    """Raise `ContentError` if `declared_bytes` exceeds `available_bytes`, before any allocation."""
    if declared_bytes > available_bytes:
        raise ContentError(
            f"The file is truncated: its header declares {declared_bytes:,} bytes, but it holds at "
            f"most {available_bytes:,}. Copy or export it again."
        )


def decode_cf_values(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """Call `decode_values`. An invalid attribute raises `ContentError`, as it is not corruption."""
    try:
        return decode_values(values, attributes)
    except ValueError as error:
        raise ContentError(error) from None


def format_list(items: Iterable[str], max_count: int = 20) -> str:
    """Join the first `max_count` of `items` with commas, and append the number omitted."""
    names = list(items)
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count} more" if names[max_count:] else ""
    )


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Raise any error in reading `path` as a ValueError that names it."""
    # Libraries also raise OSError for a corrupt file, so open `path` first to let
    # FileNotFoundError and PermissionError propagate.
    path.open("rb").close()
    try:
        yield
    except ContentError as error:
        raise ValueError(f"{path}: {error}") from None
    except MemoryError, Warning:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} could not be read as a {path.suffix} file ({error}). It may be truncated, "
            "damaged or in another format: copy or export it again, or correct its extension."
        ) from error
