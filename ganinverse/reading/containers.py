"""NumPy and HDF5 files."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .base import (
    MAX_DEFLATE_RATIO,
    ContentError,
    Contents,
    LazyArray,
    check_declared_size,
    create_unreadable_array,
    decode_cf_values,
)

#: The largest compression ratio of each method that NumPy writes.
ZIP_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}


@contextmanager
def open_npy(path: Path) -> Iterator[Contents]:
    yield _read_npy_contents("", lambda: path.open("rb"), path.stat().st_size)


@contextmanager
def open_npz(path: Path) -> Iterator[Contents]:
    with zipfile.ZipFile(path) as archive:
        contents: Contents = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                ratio = ZIP_RATIOS.get(member.compress_type, member.file_size)
                byte_count = min(member.file_size, ratio * path.stat().st_size)
                key = member.filename.removesuffix(".npy")
                contents |= _read_npy_contents(key, partial(archive.open, member), byte_count)
        yield contents


def _read_npy_contents(key: str, reopen: Callable[[], IO[bytes]], byte_count: int) -> Contents:
    def load() -> np.ndarray:
        check_declared_size(header_size + math.prod(shape) * dtype.itemsize, byte_count)
        with reopen() as file:
            return npy.read_array(file, allow_pickle=False)

    with reopen() as file:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        header_size = file.tell()
    return _create_contents(key, dtype, LazyArray(shape, load))


@contextmanager
def open_hdf5(path: Path) -> Iterator[Contents]:
    import h5py

    with h5py.File(path, "r") as file:
        contents: Contents = {}
        for key, dataset in list_datasets(file).items():
            lazy_array = LazyArray(dataset.shape, partial(_load_decoded, dataset))
            contents |= _create_contents(key, dataset.dtype, lazy_array)
        yield contents


def list_datasets(file: Any) -> dict[str, Any]:
    """The datasets of an open HDF5 file by path, without those that hold text or nothing."""
    import h5py

    datasets = {}

    def collect_dataset(key: str, item: Any) -> None:
        is_dataset = isinstance(item, h5py.Dataset) and item.shape is not None
        if is_dataset and not h5py.check_string_dtype(item.dtype):
            datasets[key] = item

    # This walk follows neither soft nor external links.
    file.visititems(collect_dataset)
    return datasets


def load_dataset(dataset: Any, *, allow_unwritten: bool = False) -> np.ndarray:
    """The stored values. `allow_unwritten` admits chunks that HDF5 replaces by the fill value."""
    if dataset.external or dataset.is_virtual:
        raise ContentError(
            f"{dataset.name!r} keeps its values in other files. Read those, or copy them in."
        )
    is_complete = has_storage = dataset.size == 0 or dataset.id.get_storage_size() > 0
    if dataset.chunks:
        chunk_count = math.prod(map(math.ceil, np.divide(dataset.shape, dataset.chunks)))
        is_complete = dataset.id.get_num_chunks() >= chunk_count
    if not (is_complete or (has_storage and allow_unwritten)):
        raise ContentError(
            f"{dataset.name!r} has shape {dataset.shape}, but {'part' if has_storage else 'all'} "
            "of it was never written. Export it again, with every value assigned."
        )
    return dataset[...]


def _load_decoded(dataset: Any) -> np.ndarray:
    fill_value = np.asarray(dataset.fillvalue)
    attributes = dataset.attrs
    # NetCDF's fill value marks missing values, unless it is the default one of a byte.
    is_netcdf = "_NCProperties" in dataset.file.attrs
    if is_netcdf and fill_value and fill_value.itemsize > 1:
        attributes = {"_FillValue": fill_value, **attributes}
    is_fill_missing = bool(np.isnan(decode_cf_values(fill_value, attributes)))
    values = load_dataset(dataset, allow_unwritten=is_fill_missing)
    if fill_value and not (is_fill_missing or is_netcdf) and (values == fill_value).any():
        raise ContentError(
            f"{dataset.name!r} contains its HDF5 fill value {fill_value}, which may mark missing "
            "values or be data. Declare it in the attribute _FillValue if it is missing, or save "
            "the dataset without fillvalue=."
        )
    return decode_cf_values(values, attributes)


def _create_contents(key: str, dtype: np.dtype, lazy_array: LazyArray) -> Contents:
    """No entry for strings, and an unreadable one for any other type that is not real."""
    if dtype.kind in "SU":
        return {}
    reason = (
        f"Expected real numbers, but the array's type is {dtype}. Python objects are never "
        "unpickled; save a plain array of numbers."
    )
    return {
        key: lazy_array
        if dtype.kind in "biuf"
        else create_unreadable_array(lazy_array.shape, reason)
    }
