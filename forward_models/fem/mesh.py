"""Triangle meshes with tagged boundary edges, from arrays, files and dolfinx."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import as_constant_array, as_finite_array
from ..sparse.system import MAX_NODES, FloatArray, IndexArray
from .msh_file import Tag, convert_meshio_mesh, read_msh
from .outline import orient_edges

_CUT_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
#: ``(2, 16)`` candidate directions for nested dissection. A separator is taken from one side of
#: its cut, so opposite directions give different separators.
CUT_DIRECTIONS = np.array([np.cos(_CUT_ANGLES), np.sin(_CUT_ANGLES)]).round(12)


@dataclass(frozen=True)
class Mesh:
    """A validated plane triangle mesh.

    Attributes:
        points: ``(nodes, 2)`` coordinates. Every point is a corner of some triangle.
        triangles: ``(triangles, 3)`` node indices.
        outline: ``(edges, 2)`` boundary edges, oriented with the domain on their left.
        tagged_edges: The ``(edges, 2)`` node indices of each tag.
        detached_tags: A file's curves that do not run along sides of triangles. They are not in
            `tagged_edges`, and are an error only if they are given a condition.
    """

    points: FloatArray
    triangles: IndexArray
    outline: IndexArray
    tagged_edges: dict[Tag, IndexArray]
    detached_tags: frozenset[Tag]

    def compute_edge_keys(self, edges: IndexArray) -> IndexArray:
        """A unique integer for each of `edges`, independent of its orientation."""
        return _compute_edge_keys(edges, len(self.points))


def read_mesh(source: Any, tags: Any = None) -> Mesh:
    """Read and validate a mesh in any of the forms that `MeshConduction` accepts."""
    tagged_edges: dict[Tag, Any] = {}
    if isinstance(source, str | os.PathLike):
        points, triangles, tagged_edges = read_msh(Path(source))
    elif hasattr(source, "cells_dict"):
        points, triangles, tagged_edges = convert_meshio_mesh(source)
    elif hasattr(source, "topology"):
        points, triangles = _convert_dolfinx_mesh(source)
        if hasattr(tags, "find"):
            tagged_edges = _convert_facet_tags(source, tags)
            tags = None
    elif isinstance(source, tuple | list) and len(source) == 2:
        points, triangles = source
    else:
        raise ValueError(
            "mesh must be a pair (points, triangles), the path of a Gmsh file, a meshio mesh or a "
            f"dolfinx mesh but got {type(source).__name__}."
        )
    if not isinstance(tags, Mapping | None):
        raise ValueError(
            "tags must map names to edges or to functions of (x, y), or be the facet tags of a "
            f"dolfinx mesh, but got {type(tags).__name__}."
        )
    return _build_mesh(points, triangles, tagged_edges, tags or {})


def _compute_edge_keys(edges: IndexArray, node_count: int) -> IndexArray:
    return edges.min(axis=1).astype(np.int64) * node_count + edges.max(axis=1)


def _validate_node_indices(value: Any, column_count: int, node_count: int, name: str) -> IndexArray:
    array = as_finite_array(value, name)
    if array.ndim != 2 or array.shape[1] != column_count or not len(array):
        raise ValueError(
            f"{name} must have shape (n, {column_count}), n >= 1, but has {array.shape}."
        )
    if (array % 1).any() or array.min() < 0 or array.max() >= node_count:
        raise ValueError(
            f"{name} must hold integers from 0 to {node_count - 1}, counting the points from "
            f"zero, but holds {array.min():g} to {array.max():g}."
        )
    return array.astype(np.int64)


def _build_mesh(
    points: Any, triangles: Any, source_tags: Mapping[Tag, Any], user_tags: Mapping[Tag, Any]
) -> Mesh:
    """Validate the arrays, drop unused points, and resolve the outline and the tags to edges."""
    points = as_finite_array(points, "points")
    if points.ndim != 2 or points.shape[1] not in (2, 3) or not 3 <= len(points) <= MAX_NODES:
        raise ValueError(
            f"points must have shape (n, 2) with n from 3 to {MAX_NODES:,} but has {points.shape}."
        )
    if (np.ptp(points[:, 2:], axis=0) > 1e-9 * np.ptp(points[:, :2], axis=0).max()).any():
        raise ValueError("The mesh must lie in a plane of constant z. Rotate it into one.")
    triangles = _validate_node_indices(triangles, 3, len(points), "triangles")
    # Mesh generators export unused construction points, such as the center of an arc.
    used_nodes = np.unique(triangles)
    new_indices = np.full(len(points), -1)
    new_indices[used_nodes] = np.arange(len(used_nodes))
    points = points[used_nodes, :2]
    triangles = new_indices[triangles]

    sides = triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    keys, first_indices, counts = np.unique(
        _compute_edge_keys(sides, len(points)), return_index=True, return_counts=True
    )
    if counts.max() > 2:
        shared_edge = sides[first_indices[counts.argmax()]]
        raise ValueError(
            f"The edge {points[shared_edge].tolist()} belongs to {counts.max()} triangles, but at "
            "most two may share one. Remove repeated or overlapping triangles."
        )
    outer_sides = first_indices[counts == 1]
    outline = orient_edges(points, sides[outer_sides], points[triangles[outer_sides // 3]].mean(1))
    tagged_edges = {}
    detached_tags = set()
    for name, tag in {**source_tags, **user_tags}.items():
        if callable(tag):
            is_marked = as_constant_array(tag(*points.T.copy()), f"The tag {name!r}")
            if is_marked.dtype != bool or is_marked.shape != (len(points),):
                raise ValueError(
                    f"The function for the tag {name!r} must give one bool for each point but "
                    f"gave {is_marked.dtype} of shape {is_marked.shape}. Try numpy.isclose(x, 0)."
                )
            tagged_edges[name] = outline[is_marked[outline].all(axis=1)]
            continue
        edges = new_indices[_validate_node_indices(tag, 2, len(new_indices), f"The tag {name!r}")]
        tag_keys, unique_indices = np.unique(
            _compute_edge_keys(edges, len(points)), return_index=True
        )
        if np.isin(tag_keys, keys).all():
            tagged_edges[name] = edges[unique_indices]
        elif name in user_tags:
            raise ValueError(f"The tag {name!r} must list sides of triangles but has other pairs.")
        else:
            detached_tags.add(name)
    return Mesh(points, triangles, outline, tagged_edges, frozenset(detached_tags))


def require_single_process(mesh: Any) -> None:
    """Raise ValueError if a dolfinx `mesh` is partitioned among MPI ranks."""
    if mesh.comm.size != 1:
        raise ValueError(
            f"The mesh must be on one process but is split among {mesh.comm.size} MPI ranks. "
            "Create it on MPI.COMM_SELF."
        )


def _convert_dolfinx_mesh(mesh: Any) -> tuple[FloatArray, IndexArray]:
    require_single_process(mesh)
    triangles = mesh.geometry.dofmaps[0]
    if mesh.topology.cell_name() != "triangle" or triangles.shape[1] != 3:
        raise ValueError(
            f"The mesh must consist of 3-node triangles but has {triangles.shape[1]}-node cells "
            f"of type {mesh.topology.cell_name()}. DolfinxModel takes any mesh."
        )
    return mesh.geometry.x, triangles


def _convert_facet_tags(mesh: Any, tags: Any) -> dict[Tag, IndexArray]:
    from dolfinx.mesh import entities_to_geometry

    if tags.dim != 1:
        raise ValueError(f"tags must mark facets, of dimension 1, but marks dimension {tags.dim}.")
    mesh.topology.create_connectivity(1, 2)
    return {int(tag): entities_to_geometry(mesh, 1, tags.find(tag)) for tag in set(tags.values)}
