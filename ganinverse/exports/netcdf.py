"""Write a posterior as a NetCDF-4 file."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..posterior.draws import FieldDraws
from ..posterior.result import Posterior
from ..runtime.chunking import subsample_evenly
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import replace_atomically
from ..runtime.validation import validate_integer, validate_probability
from .arguments import Labels, as_labels, validate_posterior
from .dataset import (
    Coordinates,
    Variable,
    build_attributes,
    build_field_coordinates,
    build_measurement_coordinates,
)
from .hdf5_stream import DeferredErrorFile, open_hdf5_stream
from .statistics import DEFAULT_LEVEL, compute_statistic_fields


@write_on_rank_zero
def write_netcdf(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    draws: int | None = None,
    level: float = DEFAULT_LEVEL,
    labels: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the field's statistics and draws, the measurement, the verdict and the settings.

    Arrays keep their order of rows, so ``y`` descends where row 0 is at the top. Draws are written
    in chunks, so memory does not grow with their number.

    Args:
        draws: The maximum number of draws to write, evenly spaced; 0 for none. By default all.
        level: The probability of the central interval, whose bounds are ``lower`` and ``upper``.
        labels: Text for "field" and "measurement", and the unit of "length".
    """
    import h5netcdf

    validate_posterior(posterior, "write_netcdf")
    user_labels = as_labels(labels)
    level = validate_probability(level, "level")
    draw_count = posterior.draws.count
    if draws is not None:
        draw_count = min(validate_integer(draws, "draws", minimum=0), draw_count)
    with (
        replace_atomically(path, overwrite=overwrite) as temporary_path,
        open_hdf5_stream(temporary_path) as stream,
        h5netcdf.File(stream, "w") as file,
    ):
        file.attrs.update({**build_attributes(posterior), "interval_level": level})
        for name, variable in _build_variables(posterior, level, user_labels).items():
            _add_variable(file, name, variable)
        if draw_count:
            _add_draws(file, stream, posterior, draw_count, user_labels)
    return Path(path).expanduser()


def _build_variables(posterior: Posterior, level: float, labels: Labels) -> dict[str, Variable]:
    field_coordinates = build_field_coordinates(posterior, labels.length)
    measurement_coordinates = build_measurement_coordinates(posterior, labels.length)
    descriptions = {
        "mean": "posterior mean",
        "std": "posterior standard deviation",
        "lower": f"lower end of the {100 * level:g}% interval",
        "upper": f"upper end of the {100 * level:g}% interval",
        "map": "most probable field found",
    }
    variables = field_coordinates.coords | measurement_coordinates.coords
    for name, values in compute_statistic_fields(posterior, level).items():
        variables[name] = _build_variable(
            values, field_coordinates, labels.field, descriptions[name]
        )
    variables["measurement"] = _build_variable(
        posterior.measurement, measurement_coordinates, labels.measurement, "measured"
    )
    if fit := posterior.diagnostics.fit:
        variables["predicted"] = _build_variable(
            fit.predicted, measurement_coordinates, labels.measurement, "predicted"
        )
        variables["residual"] = _build_variable(
            fit.residual, measurement_coordinates, "", "residual, in noise stds"
        )
    if (mask := posterior.layout.mask) is not None:
        dims = tuple(f"mask_{axis}" for axis in range(mask.ndim))
        variables["mask"] = _build_variable(
            mask.to(torch.int8), Coordinates(dims, {}), "", "1 where an entry is read"
        )
    return variables


def _build_variable(
    values: Tensor, coordinates: Coordinates, label: str, description: str
) -> Variable:
    dims, coords = coordinates
    attrs = {"long_name": _format_long_name(label, description)}
    if auxiliary_names := [name for name in coords if name not in dims]:
        attrs["coordinates"] = " ".join(auxiliary_names)
    return Variable(dims, values.numpy(), attrs)


def _format_long_name(label: str, description: str) -> str:
    return f"{label}: {description}" if label else description


def _add_variable(file: Any, name: str, variable: Variable) -> None:
    for dim, size in zip(variable.dims, variable.values.shape, strict=True):
        if dim not in file.dimensions:
            file.dimensions[dim] = size
    file.create_variable(name, variable.dims, data=variable.values).attrs.update(variable.attrs)


def _add_draws(
    file: Any, stream: DeferredErrorFile, posterior: Posterior, draw_count: int, labels: Labels
) -> None:
    draw_indices = torch.arange(posterior.draws.count)
    if draw_count < len(draw_indices):
        draw_indices = subsample_evenly(draw_indices, draw_count)
    _add_variable(file, "draw", Variable(("draw",), draw_indices.numpy(), {}))
    dims = ("draw", *build_field_coordinates(posterior).dims)
    dtype = posterior.mean.numpy().dtype
    draws_variable = file.create_variable("draws", dims, dtype)
    draws_variable.attrs["long_name"] = _format_long_name(labels.field, "posterior draws")
    if posterior.log_density is not None:
        chain_indices = (draw_indices // posterior.log_density.shape[1]).numpy()
        _add_variable(file, "chain", Variable(("draw",), chain_indices, {}))
        draws_variable.attrs["coordinates"] = "chain"
    for output_slice, chunk in _iterate_selected_draws(posterior.draws, draw_indices.numpy()):
        stream.raise_error()
        draws_variable[output_slice] = chunk


def _iterate_selected_draws(
    draws: FieldDraws, draw_indices: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the draws at the ascending `draw_indices` in chunks, each with its output slice."""
    chunk_start = 0
    for chunk in draws.iterate_chunks():
        chunk_stop = chunk_start + len(chunk)
        output_start, output_stop = map(int, draw_indices.searchsorted((chunk_start, chunk_stop)))
        if output_stop > output_start:
            values = chunk.numpy()
            # Indexing copies, so skip it if the whole chunk is selected.
            if output_stop - output_start < len(chunk):
                values = values[draw_indices[output_start:output_stop] - chunk_start]
            yield slice(output_start, output_stop), values
        chunk_start = chunk_stop
