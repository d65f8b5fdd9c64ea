"""The dimensions, coordinates and attributes that NetCDF files and ArviZ data share."""

import re
from typing import Any, NamedTuple

import numpy as np

from ..geometry import Layout
from ..posterior.result import Posterior
from ..version import __version__
from .coordinates import compute_pixel_centers, has_sensor_axis, to_measurement_layout
from .statistics import count_missing_readings


class Variable(NamedTuple):
    """A variable in xarray's tuple form."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: dict[str, Any]


class Coordinates(NamedTuple):
    """The dimension names of an array, and its coordinate variables."""

    dims: tuple[str, ...]
    coords: dict[str, Variable]


def build_field_coordinates(posterior: Posterior, length_unit: str = "") -> Coordinates:
    """Dimensions (y, x) with coordinates for a 2-D grid; otherwise index dimensions."""
    field_spec = posterior.field_spec
    if field_spec.spatial_dims == 2:
        return Coordinates(
            ("y", "x"),
            _build_grid_variables(posterior.layout, field_spec.spatial_shape, "", length_unit),
        )
    return Coordinates(_list_dimension_names("entry", len(field_spec.shape)), {})


def build_measurement_coordinates(posterior: Posterior, length_unit: str = "") -> Coordinates:
    """Sensor or grid coordinates if the layout gives them; otherwise index dimensions."""
    shape = posterior.measurement.shape
    layout = posterior.layout
    if layout.sensors is not None and has_sensor_axis(layout, shape):
        sensor_variables = {
            f"sensor_{name}": Variable(
                ("sensor",), values, {"units": length_unit} if length_unit else {}
            )
            for name, values in zip("xy", layout.sensors.numpy().T, strict=True)
        }
        return Coordinates(
            (*_list_dimension_names("case", len(shape) - 1), "sensor"), sensor_variables
        )
    if layout.gridded_output and layout.mask is None and len(shape) >= 2:
        grid_variables = _build_grid_variables(
            to_measurement_layout(layout), shape[-2:], "reading_", length_unit
        )
        return Coordinates(
            (*_list_dimension_names("case", len(shape) - 2), "reading_y", "reading_x"),
            grid_variables,
        )
    return Coordinates(_list_dimension_names("reading", len(shape)), {})


def build_attributes(posterior: Posterior) -> dict[str, str | int | float]:
    """The verdict and the settings, in the types and names that NetCDF allows."""
    diagnostics = posterior.diagnostics
    attributes: dict[str, str | int | float] = {
        "inference_library": "ganinverse",
        "inference_library_version": __version__,
        "verdict": diagnostics.verdict,
        "converged": int(diagnostics.converged),
        "trusted": int(diagnostics.trusted),
        "warnings": "\n".join(diagnostics.warnings),
        "missing_readings": count_missing_readings(posterior),
    }
    if posterior.evidence is not None:
        attributes["log_evidence"], attributes["log_evidence_error"] = posterior.evidence
    for name, value in posterior.settings.items():
        is_netcdf_number = isinstance(value, float) or (type(value) is int and abs(value) < 2**63)
        attributes["setting_" + re.sub(r"\W+", "_", name)] = (
            value if is_netcdf_number else str(value)
        )
    return attributes


def _build_grid_variables(
    layout: Layout, shape: tuple[int, ...], prefix: str, length_unit: str
) -> dict[str, Variable]:
    length_unit = length_unit if layout.extent else "pixel"
    return {
        prefix + name: Variable(
            (prefix + name,),
            values,
            {"axis": name.upper()} | ({"units": length_unit} if length_unit else {}),
        )
        for name, values in zip("xy", compute_pixel_centers(layout, shape), strict=True)
    }


def _list_dimension_names(name: str, axis_count: int) -> tuple[str, ...]:
    return (name,) if axis_count == 1 else tuple(f"{name}_{axis}" for axis in range(axis_count))
