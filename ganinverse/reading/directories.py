"""A stack of fields from one file, a directory or a pattern."""

import errno
import math
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime.validation import MAX_FIELD_SIZE, check_size, validate_choice
from .arrays import (
    EXTENSIONS,
    OPENERS,
    is_picture,
    is_text_file,
    load_array,
    load_real_values,
    open_array,
    reorder_rows,
)
from .base import Metadata, PathLike, format_list
from .tables import Columns, TextFormat

HIDDEN_NAME = re.compile(r"\.|~\$|__MACOSX$")
DOCUMENTATION_NAME = re.compile(
    r"(read_?me|licen[cs]e|change(log|s)|citation|notes?)(?![a-z0-9])", re.I
)
#: These cannot be read, but may be fields, so they raise an error and are not skipped.
UNSUPPORTED_IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".bmp", ".gif")
#: Up to this many values, files are opened only once. Later ones wait until all sizes are checked.
MAX_EAGER_VALUES = 2**26


class FieldStack(NamedTuple):
    """Fields, the metadata of their first file, and the number of fields from each file."""

    values: np.ndarray
    metadata: Metadata
    field_counts: dict[Path, int]

    def describe_entry(self, index: tuple[int, ...]) -> str:
        """The file and pixel of ``values[index]``, for an error message."""
        field_index = index[0]
        pixel = index[1:]
        for file, field_count in self.field_counts.items():
            if field_index < field_count:
                position = f"field {field_index} of {file}" if field_count > 1 else file
                return f"pixel {pixel} of {position}"
            field_index -= field_count
        raise IndexError(index)


def read_fields(
    path: PathLike,
    *,
    key: str | None = None,
    stack_axis: int | None = None,
    columns: Columns | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    skip_rows: int | None = None,
    skip_columns: int | None = None,
    empty_rows: str | None = None,
) -> np.ndarray:
    """Fields as ``(n, H, W)`` or ``(n, d)``, from a file, a directory or a pattern like "a/*.tif".

    A file given alone holds the whole stack. In a directory or pattern, each file holds one field
    or a 3-d stack, and they are joined in natural order: "2.tif" before "10.tif". `stack_axis` is
    the axis that counts the fields in a stack: 0 by default, -1 for ``(H, W, n)``. The other
    keywords are those of `read_array`. Files that declare an origin take the first's row order.
    """
    return read_field_stack(
        path, key=key, stack_axis=stack_axis, columns=columns, delimiter=delimiter, decimal=decimal,
        encoding=encoding, skip_rows=skip_rows, skip_columns=skip_columns, empty_rows=empty_rows,
    ).values  # fmt: skip


def read_field_stack(
    path: PathLike, *, key: str | None = None, stack_axis: int | None = None, **text_options: Any
) -> FieldStack:
    """As `read_fields`, with what the files declare."""
    validate_choice(stack_axis, "stack_axis", (0, 1, 2, -1, None))
    format = TextFormat(**text_options)
    files = field_files(path)
    is_single_file = Path(path).expanduser().is_file()
    stacks: list[np.ndarray] = []
    metadata: list[Metadata] = []
    deferred_indices = []
    value_count = 0
    field_count = 0
    for index, file in enumerate(files):
        with open_array(file, key, format) as lazy_array:
            value_count += math.prod(lazy_array.shape)
            # Text has no header to give its size, so it is read in any case. The first file
            # is deferred, since its shape may put the whole directory past a limit.
            if is_text_file(file) or (index and value_count <= MAX_EAGER_VALUES):
                array = load_real_values(lazy_array)
            else:  # A view of one value takes the shape through the same steps as the data.
                array = np.broadcast_to(False, lazy_array.shape)
                deferred_indices.append(index)
        metadata.append(lazy_array.metadata)
        stacks.append(_as_stack(file, array, lazy_array.metadata, stack_axis, is_single_file))
        field_count += len(stacks[-1])
        shape = stacks[0].shape[1:]
        _check_shape(file, stacks[-1].shape[1:], files[0], shape)
        _check_metadata(file, lazy_array.metadata, files[0], metadata[0])
        check_size((field_count + len(files) - len(stacks), *shape), f"The fields in {path}")
    for index in deferred_indices:
        array = load_array(files[index], key, format)
        stacks[index] = _as_stack(files[index], array, metadata[index], stack_axis, is_single_file)
    stacks = [
        reorder_rows(stack, declared.origin, metadata[0].origin)
        for stack, declared in zip(stacks, metadata, strict=True)
    ]
    fields = np.ascontiguousarray(np.concatenate(stacks) if stacks[1:] else stacks[0])
    return FieldStack(fields, metadata[0], dict(zip(files, map(len, stacks), strict=True)))


def field_files(path: PathLike) -> list[Path]:
    """The files that `read_fields` reads, in natural order: "2.tif" before "10.tif"."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    matches = _expand_pattern(path / "*" if path.is_dir() else path)
    if not matches and not path.is_dir():
        raise FileNotFoundError(
            errno.ENOENT, "No file or directory has this name or pattern", str(path)
        )
    files_by_format: dict[object, list[Path]] = {}
    for file in sorted(set(matches), key=_get_natural_sort_key):
        suffix = file.suffix.lower()
        is_documentation = is_text_file(file) and DOCUMENTATION_NAME.match(file.name)
        if (
            suffix in (*EXTENSIONS, *UNSUPPORTED_IMAGE_EXTENSIONS)
            and not is_documentation
            and not file.is_dir()
        ):
            files_by_format.setdefault(OPENERS.get(suffix, suffix), []).append(file)
    if not files_by_format:
        raise ValueError(
            f"{path} has no file ending in {format_list(EXTENSIONS)}. For files in "
            'subdirectories, give a pattern such as "scans/*/*.tif".'
        )
    if len(files_by_format) > 1:
        # Beside other data, these are job logs and not GSLIB's output.
        files_by_format.pop(".out", None)
    if len(files_by_format) > 1:
        choices = (
            f"{_format_pattern(files)!r} ({len(files)} files)" for files in files_by_format.values()
        )
        raise ValueError(
            f"{path} holds data of several kinds. Select one by pattern: {format_list(choices)}."
        )
    return next(iter(files_by_format.values()))


def _format_pattern(files: list[Path]) -> str:
    suffixes = {file.suffix.lower() for file in files}
    return str(files[0].parent / f"*{min(suffixes, key=len)}{'*' * (len(suffixes) > 1)}")


def _expand_pattern(pattern: Path) -> list[Path]:
    """Unlike glob, this ignores letter case and takes a name that exists, brackets and all."""
    if pattern.exists():
        return [pattern]
    if pattern == pattern.parent or not re.search(r"[*?\[]", str(pattern)):
        return []
    directories = [directory for directory in _expand_pattern(pattern.parent) if directory.is_dir()]
    name = pattern.name.lower()
    children = [
        child
        for directory in directories
        for child in directory.iterdir()
        if fnmatchcase(child.name.lower(), name) and not HIDDEN_NAME.match(child.name)
    ]
    if name != "**":
        return children
    subdirectories = (child for child in children if child.is_dir() and not child.is_symlink())
    return directories + [
        match for child in subdirectories for match in _expand_pattern(child / "**")
    ]


def _get_natural_sort_key(file: Path) -> tuple[list[list[int | str]], Path]:
    parts = (re.split(r"(\d+)", part.casefold()) for part in file.with_suffix("").parts)
    return [[int(run) if n % 2 else run for n, run in enumerate(part)] for part in parts], file


def _as_stack(
    file: Path, array: np.ndarray, metadata: Metadata, axis: int | None, is_single_file: bool
) -> np.ndarray:
    shape = array.shape
    if array.ndim == 3:
        _check_stack_axis(file, shape, metadata, axis)
    if array.ndim == 3 or (array.ndim == 2 and is_single_file and not metadata.is_grid):
        return np.moveaxis(array, min(axis or 0, array.ndim - 1), 0)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"Expected a field or a stack of shape (n, H, W), but {file} has shape {shape}. Save "
            "one channel, with the fields along one axis."
        )
    # MATLAB has no 1-d arrays: its vectors are single rows or columns.
    return array.reshape(1, -1) if 1 in shape and not metadata.is_grid else array[None]


def _check_stack_axis(
    file: Path, shape: tuple[int, ...], metadata: Metadata, axis: int | None
) -> None:
    if axis is None and metadata.has_channels:
        raise ValueError(
            f"{file} has shape {shape} with an axis of channels, which are different quantities "
            "and not different fields. Save one channel, or pass stack_axis=0 if they are fields."
        )
    # MATLAB stacks along the last axis, and Python along the first. Only many square fields
    # show which it is.
    is_many_squares = shape[1] == shape[2] and shape[0] > 2 * shape[1]
    if axis is None and file.suffix.lower() == ".mat" and not is_many_squares:
        raise ValueError(
            f"{file} has shape {shape}, which may be {shape[2]} fields, as MATLAB stacks them, "
            f"or {shape[0]}. Pass stack_axis=-1 or stack_axis=0."
        )
    if axis and (metadata.origin or (metadata.is_grid and not is_picture(file))):
        raise ValueError(
            f"{file} declares its x and y axes, so it is read as (n, y, x) = {shape}. Leave out "
            "stack_axis."
        )


def _check_metadata(file: Path, metadata: Metadata, first: Path, expected: Metadata) -> None:
    if metadata.encoding != expected.encoding:
        raise ValueError(
            f"Images must share one scale, but {first} is {expected.encoding} and {file} is "
            f"{metadata.encoding}. Convert them to one type, or select one type with a pattern."
        )
    origins = {metadata.origin, expected.origin}
    if len(origins) > 1 and None in origins and not (is_picture(file) and "upper" in origins):
        raise ValueError(
            f"Only one of {first} and {file} declares the direction of y, so their rows may be in "
            "opposite orders. Save them in one format, or select one type with a pattern."
        )


def _check_shape(
    file: Path, shape: tuple[int, ...], first: Path, expected: tuple[int, ...]
) -> None:
    if shape != expected:
        raise ValueError(
            f"All fields must have one shape, but {first} has {expected} and {file} has {shape}. "
            "Remove that file, or select files with a pattern."
        )
    if math.prod(shape) > MAX_FIELD_SIZE:
        raise ValueError(
            f"Each field in {file} has shape {shape}, past the limit of {MAX_FIELD_SIZE:,} values. "
            "Use a coarser grid."
        )
