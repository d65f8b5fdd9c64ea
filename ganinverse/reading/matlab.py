"""MATLAB files of every version, oriented and typed as MATLAB shows them."""

import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .base import (
    MAX_DEFLATE_RATIO,
    Contents,
    LazyArray,
    check_declared_size,
    create_unreadable_array,
)
from .containers import load_dataset

NUMERIC_CLASSES = {"double", "single", "logical"} | {
    f"{u}int{8 << n}" for u in ("", "u") for n in range(4)
}
#: Classes that annotate an array. They are not listed, so the array needs no key.
ANNOTATION_CLASSES = {"char", "string", "datetime"}
FILE_HEADER_SIZE = 128
#: Enough of a version 5 variable for its header, and for the whole of an object reference.
VARIABLE_PREFIX_SIZE = 2**16
MI_COMPRESSED = 15
UNSUPPORTED_CLASS_MESSAGE = (
    "Expected a full numeric array, but {!r} is a cell array, a struct array, a sparse matrix or "
    "an object. Convert it in MATLAB, as with full(A) or cat(3, A{{:}}), and save it again."
)


@contextmanager
def open_matlab(path: Path) -> Iterator[Contents]:
    import h5py

    contents: Contents = {}
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            file.visititems(lambda key, item: contents.update(_describe_hdf5_item(key, item)))
            yield contents
        return
    for name, shape, matlab_class in _list_variables(path):
        if matlab_class in NUMERIC_CLASSES and not name.startswith("__"):
            contents[name] = LazyArray(shape, partial(_load_variable, path, name))
        elif matlab_class == "struct" and shape == (1, 1):
            # The format gives no sizes of fields ahead of their values; it caps a variable at 2 GB.
            contents |= _list_struct_fields(name, _load_variable(path, name))
        elif matlab_class not in ANNOTATION_CLASSES and not name.startswith("__"):
            contents[name] = create_unreadable_array(shape, UNSUPPORTED_CLASS_MESSAGE.format(name))
    yield contents


def _list_variables(path: Path) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """The name, shape and class of each variable in a file before version 7.3.

    SciPy's whosmat fails on a whole file that holds an object such as a string, and does not
    detect truncation, so it is given one variable at a time.
    """
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import matfile_version

    file_size = path.stat().st_size
    if matfile_version(str(path))[0] == 0:
        for name, shape, matlab_class in whosmat(str(path)):
            check_declared_size(
                math.prod(shape) if matlab_class in NUMERIC_CLASSES else 0, file_size
            )
            yield name, shape, matlab_class
        return
    with path.open("rb") as file:
        header = file.read(FILE_HEADER_SIZE)
        while tag := file.read(8):
            data_type, byte_count = struct.unpack("<II" if header.endswith(b"IM") else ">II", tag)
            end_offset = file.tell() + byte_count
            check_declared_size(end_offset, file_size)
            prefix = header + tag + file.read(min(byte_count, VARIABLE_PREFIX_SIZE))
            file.seek(end_offset)
            try:
                name, shape, matlab_class = whosmat(io.BytesIO(prefix))[0]
            except TypeError:  # An object has no dimensions.
                name, reference = loadmat(io.BytesIO(prefix)).popitem()
                shape = ()
                matlab_class = _get_object_class(reference)
            # A logical matrix may be sparse. Any other value takes at least one byte.
            if matlab_class in NUMERIC_CLASSES - {"logical"}:
                ratio = MAX_DEFLATE_RATIO if data_type == MI_COMPRESSED else 1
                check_declared_size(math.prod(shape), ratio * byte_count)
            yield name, shape, matlab_class


def _get_object_class(reference: Any) -> str:
    return str(reference["_Class"].item())


def _load_variable(path: Path, name: str) -> Any:
    from scipy.io import loadmat

    load = partial(loadmat, str(path), variable_names=[name])
    # MATLAB stores whole doubles as small integers. mat_dtype undoes that, but would also drop
    # imaginary parts.
    with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
        try:
            value = load(mat_dtype=True)[name]
        except np.exceptions.ComplexWarning:
            value = load()[name]
    # A logical sparse matrix is listed as plain "logical".
    return value.toarray() if hasattr(value, "toarray") else value


def _list_struct_fields(key: str, value: Any) -> Contents:
    if value.dtype.kind in "SU":
        return {}
    if "_Class" in (value.dtype.names or ()):
        is_annotation = _get_object_class(value) in ANNOTATION_CLASSES
        return (
            {}
            if is_annotation
            else {key: create_unreadable_array((), UNSUPPORTED_CLASS_MESSAGE.format(key))}
        )
    if value.dtype.names and value.size == 1:
        members = (
            _list_struct_fields(f"{key}/{name}", value.flat[0][name]) for name in value.dtype.names
        )
        return {name: lazy_array for member in members for name, lazy_array in member.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {key: LazyArray(value.shape, lambda: value)}
    return {key: create_unreadable_array(value.shape, UNSUPPORTED_CLASS_MESSAGE.format(key))}


def _describe_hdf5_item(key: str, item: Any) -> Contents:
    matlab_class = np.bytes_(item.attrs.get("MATLAB_class", b"double")).decode()
    if (
        key.startswith("#")
        or matlab_class in ANNOTATION_CLASSES
        or "MATLAB_sparse" in item.parent.attrs
    ):
        return {}
    if not hasattr(item, "dtype"):
        is_sparse = "MATLAB_sparse" in item.attrs
        return (
            {key: create_unreadable_array((), UNSUPPORTED_CLASS_MESSAGE.format(key))}
            if is_sparse
            else {}
        )
    if item.attrs.get("MATLAB_empty"):
        return {key: LazyArray((0, 0), partial(np.empty, (0, 0)))}
    # MATLAB writes column-major values, which HDF5 sees with the axes reversed.
    shape = item.shape[::-1]
    load = partial(load_dataset, item)
    if matlab_class not in NUMERIC_CLASSES or item.dtype.kind == "O":
        return {key: create_unreadable_array(shape, UNSUPPORTED_CLASS_MESSAGE.format(key))}
    return {
        key: LazyArray(
            shape, lambda: load().T.astype(bool) if matlab_class == "logical" else load().T
        )
    }
