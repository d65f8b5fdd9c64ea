"""Write a posterior's entrywise statistics as a VTK file, for ParaView."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry import Layout
from ..posterior.result import Posterior
from ..runtime.distributed import write_on_rank_zero
from ..runtime.files import replace_atomically
from ..runtime.validation import as_finite, validate_probability
from .arguments import validate_posterior
from .coordinates import compute_pixel_centers, compute_pixel_edges
from .statistics import DEFAULT_LEVEL, compute_statistic_fields

#: ``(nodes, 2 or 3)`` points, meshio's name for the cells, and their corners.
Cells = tuple[np.ndarray, str, np.ndarray]


@write_on_rank_zero
def write_vtk(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    mesh: Any = None,
    level: float = DEFAULT_LEVEL,
    overwrite: bool = False,
) -> Path:
    """Write ``mean``, ``std``, ``lower``, ``upper`` and any ``map`` in the domain's coordinates.

    Values on nodes become point data, and blocks or pixels become cell data.

    Args:
        path: Ends in ``.vtu``, or in ``.vtk`` for the legacy format.
        mesh: For a vector field with one value on each node or triangle: the `MeshConduction`
            model, or a pair ``(points, triangles)``.
        level: The probability of the central interval, whose bounds are ``lower`` and ``upper``.
    """
    import meshio

    validate_posterior(posterior, "write_vtk")
    level = validate_probability(level, "level")
    field_spec = posterior.field_spec
    shape = field_spec.shape
    # Some readers of legacy files do not support version 5.1, which is meshio's default.
    formats = {".vtu": "vtu", ".vtk": "vtk42"}
    if (suffix := Path(path).suffix.lower()) not in formats:
        raise ValueError(f"ParaView needs a name that ends in .vtu or .vtk, not {str(path)!r}.")
    is_supported = field_spec.spatial_dims == 2 if mesh is None else not field_spec.is_grid
    if not is_supported:
        raise ValueError(
            f"write_vtk takes an (H, W) field alone, or a vector field with mesh=, but got shape "
            f"{shape} {'without' if mesh is None else 'with'} a mesh. write_netcdf takes any shape."
        )
    points, cell_type, corners = (
        _build_grid_cells(posterior.layout, shape)
        if mesh is None
        else _validate_triangle_mesh(mesh)
    )
    if (value_count := field_spec.value_count) not in (len(points), len(corners)):
        raise ValueError(
            f"The field has {value_count} entries, but the mesh has {len(points)} nodes and "
            f"{len(corners)} triangles. Pass the model that the posterior came from as mesh=."
        )
    with replace_atomically(path, overwrite=overwrite) as temporary_path:
        values = {
            name: field.flatten().numpy()
            for name, field in compute_statistic_fields(posterior, level).items()
        }
        is_nodal = value_count == len(points)
        meshio.Mesh(
            np.pad(points, ((0, 0), (0, 3 - points.shape[1]))),
            [(cell_type, corners)],
            point_data=values if is_nodal else None,
            cell_data=None if is_nodal else {name: [array] for name, array in values.items()},
        ).write(temporary_path, formats[suffix])
    return Path(path).expanduser()


def _build_grid_cells(layout: Layout, shape: tuple[int, ...]) -> Cells:
    is_cell_data = layout.cell_centred or min(shape) == 1
    x, y = (compute_pixel_edges if is_cell_data else compute_pixel_centers)(layout, shape)
    node_indices = np.arange(len(y) * len(x)).reshape(len(y), len(x))
    corners = np.stack(
        [
            node_indices[:-1, :-1],
            node_indices[:-1, 1:],
            node_indices[1:, 1:],
            node_indices[1:, :-1],
        ],
        axis=-1,
    )
    # Corners must run anticlockwise, or the cells face away and their areas are negative.
    corners = corners[..., ::-1] if layout.origin == "upper" else corners
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2), "quad", corners.reshape(-1, 4)


def _validate_triangle_mesh(mesh: Any) -> Cells:
    mesh_arrays = (mesh.points, mesh.triangles) if hasattr(mesh, "triangles") else mesh
    if not isinstance(mesh_arrays, tuple | list) or len(mesh_arrays) != 2:
        raise ValueError(
            "mesh must be a MeshConduction model or a pair (points, triangles), not a "
            f"{type(mesh).__name__}."
        )
    points = as_finite(mesh_arrays[0], "The mesh's points").numpy()
    corners = np.asarray(mesh_arrays[1])
    if points.shape[1:] not in ((2,), (3,)) or corners.shape[1:] != (3,):
        raise ValueError(
            "A mesh needs (nodes, 2) points and (triangles, 3) corners, but they have shapes "
            f"{points.shape} and {corners.shape}."
        )
    if corners.dtype.kind not in "iu" or ((corners < 0) | (corners >= len(points))).any():
        raise ValueError(
            f"The triangles must hold integers from 0 to {len(points) - 1}, but hold "
            f"{corners.dtype} from {corners.min()} to {corners.max()}."
        )
    return points, "triangle", corners
