"""NetCDF files, decoded and oriented by the CF conventions.

h5py reads NetCDF-4 and SciPy the classic formats. Both refuse a truncated file, which the NetCDF C
library pads with zeros if it is classic.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runtime.cf_conventions import decode_text
from .base import ContentError, Contents, LazyArray, Metadata, check_array_size, decode_cf_values
from .containers import list_datasets, load_dataset

#: The value of unwritten entries without a _FillValue, by type. Bytes have none.
DEFAULT_FILL_VALUES = {
    "i2": -32767, "u2": 65535, "i4": -2147483647, "u4": 4294967295,
    "i8": -9223372036854775806, "u8": 18446744073709551614,
    "f4": 9.969209968386869e36, "f8": 9.969209968386869e36,
}  # fmt: skip
#: A dimension's name, or its coordinate's axis, standard_name or units.
AXIS_PATTERNS = {
    "x": re.compile(
        r"n?x|x[_c]\w*|\w+_x|r?lon|(grid_)?longitude|easting|projection_x_coordinate|"
        r"degrees?_?e(ast)?",
        re.I,
    ),
    "y": re.compile(
        r"n?y|y[_c]\w*|\w+_y|r?lat|(grid_)?latitude|northing|projection_y_coordinate|"
        r"degrees?_?n(orth)?",
        re.I,
    ),
}
#: Attributes that list variables which only describe this one.
REFERENCE_ATTRIBUTES = ("bounds", "climatology", "coordinates", "grid_mapping")


class Variable(NamedTuple):
    """`dimensions` are paths from the root group. `load` returns the stored values."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]
    load: Callable[[], np.ndarray]


@contextmanager
def open_netcdf(path: Path) -> Iterator[Contents]:
    import h5py
    from scipy.io import netcdf_file

    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            yield _describe_variables(_list_netcdf4_variables(file))
        return
    with path.open("rb") as stream:
        if stream.read(4) == b"CDF\x05":
            raise ContentError("The CDF-5 format is not supported. Convert it with nccopy -k nc4.")
        stream.seek(0)
        with netcdf_file(stream, mmap=True) as file:
            yield _describe_variables(_list_classic_variables(file))


def _list_netcdf4_variables(file: Any) -> dict[str, Variable]:
    variables = {}
    for key, dataset in list_datasets(file).items():
        is_placeholder = "not a netCDF variable" in decode_text(dataset.attrs.get("NAME"))
        if is_placeholder or dataset.dtype.kind not in "biuf":
            continue
        if dataset.is_scale and dataset.ndim == 1:
            dimensions: tuple[str, ...] = (key,)
        else:
            dimensions = tuple(scales[0].name[1:] if len(scales) else "" for scales in dataset.dims)
        # Unwritten chunks hold the fill value, which marks them as missing.
        load = partial(load_dataset, dataset, allow_unwritten=bool(dataset.fillvalue))
        variables[key] = Variable(dataset.shape, dimensions, dataset.attrs, load)
    return variables


def _list_classic_variables(file: Any) -> dict[str, Variable]:
    # The file cannot be closed while a view of its memory map is alive, so none is retained.
    def load(name: str) -> np.ndarray:
        return file.variables[name].data.copy()

    return {
        name: Variable(
            variable.shape, variable.dimensions, variable._attributes, partial(load, name)
        )
        for name, variable in file.variables.items()
        if variable.typecode() != "c"
    }


def _describe_variables(variables: dict[str, Variable]) -> Contents:
    referenced_names = {
        name.rstrip(":")
        for variable in variables.values()
        for attribute in REFERENCE_ATTRIBUTES
        for name in decode_text(variable.attributes.get(attribute)).split()
    }
    contents = {}
    for key, variable in variables.items():
        lazy_array = _describe_oriented_variable(variable, variables)
        is_auxiliary = (
            variable.dimensions in ((), (key,)) or posixpath.basename(key) in referenced_names
        )
        contents[key] = lazy_array._replace(
            metadata=lazy_array.metadata._replace(is_auxiliary=is_auxiliary)
        )
    return contents


def _describe_oriented_variable(variable: Variable, variables: dict[str, Variable]) -> LazyArray:
    """The variable with its axes as (..., y, x) and x increasing, if both can be identified."""
    axis_names = [_infer_axis(name, variables.get(name)) for name in variable.dimensions]
    if axis_names.count("x") != 1 or axis_names.count("y") != 1:
        return LazyArray(variable.shape, partial(_load_decoded, variable))
    grid_axes = [axis_names.index("y"), axis_names.index("x")]
    order = [axis for axis in range(len(axis_names)) if axis not in grid_axes] + grid_axes
    y_direction, x_direction = (
        _find_direction(variable.dimensions[axis], variables) for axis in grid_axes
    )

    def load() -> np.ndarray:
        return _load_decoded(variable).transpose(order)[..., :: x_direction or 1]

    origin = {1: "lower", -1: "upper", 0: None}[y_direction]
    shape = tuple(variable.shape[axis] for axis in order)
    return LazyArray(shape, load, Metadata(origin, is_grid=True))


def _infer_axis(dimension: str, coordinate: Variable | None) -> str | None:
    attributes = coordinate.attributes if coordinate else {}
    descriptions = [
        decode_text(attributes.get(name)) for name in ("axis", "standard_name", "units")
    ]
    for description in (*descriptions, posixpath.basename(dimension)):
        for axis_name, pattern in AXIS_PATTERNS.items():
            if pattern.fullmatch(description):
                return axis_name
    return None


def _find_direction(dimension: str, variables: dict[str, Variable]) -> int:
    """1 if the dimension's coordinate increases, -1 if it decreases, and 0 if it has none."""
    coordinate = variables.get(dimension)
    if coordinate is None or coordinate.dimensions != (dimension,) or coordinate.shape[0] < 2:
        return 0
    check_array_size(coordinate.shape)
    steps = np.diff(_load_decoded(coordinate).astype(float))
    if not ((steps > 0).all() or (steps < 0).all()):
        raise ContentError(
            f"The coordinate {dimension!r} neither increases nor decreases throughout. Sort the "
            "data by it, as with xarray's sortby."
        )
    return 1 if steps[0] > 0 else -1


def _load_decoded(variable: Variable) -> np.ndarray:
    values = variable.load()
    default_fill = DEFAULT_FILL_VALUES.get(values.dtype.str[1:])
    defaults = {} if default_fill is None else {"_FillValue": default_fill}
    return decode_cf_values(values, {**defaults, **variable.attributes})
