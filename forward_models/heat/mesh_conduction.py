"""Steady heat conduction on a triangle mesh."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from ..arguments import record_arguments
from ..base import Origin
from ..fem.mesh import CUT_DIRECTIONS, Mesh, read_mesh
from ..fem.msh_file import Tag
from ..fem.outline import require_conforming
from ..fem.pixel_overlay import build_pixel_overlay, reject_extent
from ..fem.triangles import (
    assemble_triangle_mass,
    assemble_triangle_stiffness,
    build_barycentric_weights,
)
from ..interpolation import Extent, as_points
from ..sparse.system import IndexArray
from ..validation import validate_origin
from .boundaries import Boundary, FixedTemperature, LoadValue
from .loads import BoundaryRegion
from .steady import SteadyConduction


class MeshConduction(SteadyConduction):
    """Conductivity k to temperature u, where -div(k grad u) = source on a triangle mesh.

    Linear (P1) elements with exact quadrature, in the mesh's units, through the solver of
    `HeatConduction`. The output is ``(nodes,)``, or ``(m,)`` with sensors, after an axis of load
    cases if there are any. A row that is not positive and finite everywhere is returned as NaN.

    Args:
        mesh: A pair ``(points, triangles)``, the path of a Gmsh file, or a meshio or dolfinx mesh.
        shape: If given, the input is k on this ``(H, W)`` grid, interpolated bilinearly onto the
            nodes. Otherwise it is k at the nodes.
        source: A number, a ``(nodes,)`` array or a function of (x, y); a list gives load cases.
        sensors: ``(m, 2)`` positions (x, y) inside the mesh, or on the curve that its outline
            approximates.
        boundaries: A condition for each of some tags, or one for the whole outline. A Gmsh file's
            physical curves are tags already, by name and by number.
        elsewhere: The condition on the rest of the outline; by default a fixed temperature of zero.
        tags: dolfinx facet tags; or names for ``(edges, 2)`` point indices, or for functions of
            (x, y) that are true at both ends of the outline's edges to be tagged.
        extent: ``(left, right, bottom, top)`` of the grid's outermost points; by default the
            mesh's bounding box.
        origin: Whether row 0 of the grid is at the bottom or at the top.
        allow_nonconforming: Accept repeated, hanging and overlapping nodes, as in a crack. No heat
            crosses there, and both faces belong to the outline.

    Attributes:
        points: ``(nodes, 2)`` positions: the mesh's points in order, without unused points.
        triangles: ``(triangles, 3)`` indices into `points`.
    """

    legacy_arguments: ClassVar[dict[str, Any]] = {"allow_nonconforming": True}

    def __init__(
        self,
        mesh: Any,
        shape: tuple[int, int] | None = None,
        *,
        source: LoadValue | ArrayLike | Tensor = 10.0,
        sensors: ArrayLike | Tensor | None = None,
        boundaries: Boundary | Mapping[Tag, Boundary] | None = None,
        elsewhere: Boundary | None = None,
        tags: Any = None,
        extent: Extent | None = None,
        origin: Origin = "lower",
        allow_nonconforming: bool = False,
    ) -> None:
        origin = validate_origin(origin)
        mesh = read_mesh(mesh, tags)
        points = mesh.points
        triangles = mesh.triangles
        if shape is None:
            reject_extent(extent)
            interpolation = sparse.eye_array(len(points), format="csr")
        else:
            shape, extent, interpolation = build_pixel_overlay(
                shape, extent, origin, points, points
            )
        if boundaries is not None and not isinstance(boundaries, Mapping):
            if elsewhere is not None:
                raise ValueError(
                    "boundaries gives one condition for the whole outline, which leaves nothing "
                    "for elsewhere. Leave elsewhere out, or pass boundaries={tag: condition}."
                )
            elsewhere = boundaries
            boundaries = None
        stiffness = assemble_triangle_stiffness(points, triangles, interpolation)
        if not allow_nonconforming:
            require_conforming(points, triangles, mesh.outline)
        observation = None
        if sensors is not None:
            positions = as_points(sensors)
            weights = build_barycentric_weights(points, triangles, mesh.outline, positions)
            observation = (positions, weights)
        super().__init__(
            points=points,
            node_shape=(len(points),),
            cut_directions=CUT_DIRECTIONS,
            stiffness=stiffness,
            mass=assemble_triangle_mass(points, triangles),
            source=source,
            boundaries=_resolve_boundaries(mesh, boundaries or {}, elsewhere),
            sensors=observation,
        )
        self.points = points
        self.triangles = triangles
        # Record the mesh's arrays and tagged edges, since a path or a tag function cannot be saved.
        self.arguments = record_arguments(
            MeshConduction,
            ((points, triangles), shape),
            {
                "source": source, "sensors": sensors, "boundaries": boundaries,
                "elsewhere": elsewhere, "origin": origin, "extent": extent,
                "tags": {tag: edges for tag, edges in mesh.tagged_edges.items() if len(edges)},
            },
        )  # fmt: skip
        self._drop_argument("allow_nonconforming")
        self.input_shape = shape or (len(points),)
        self.extent = extent
        self.origin = origin


def _resolve_boundaries(
    mesh: Mesh, boundaries: Mapping[Tag, Boundary], elsewhere: Boundary | None
) -> list[BoundaryRegion]:
    """Pair each tag's edges with its condition, and the remaining outline with `elsewhere`."""
    regions = []
    assigned_keys: dict[Tag, IndexArray] = {}
    for tag, condition in boundaries.items():
        if tag in mesh.detached_tags:
            raise ValueError(
                f"The curve {tag!r} has segments that are not sides of triangles. In Gmsh, embed "
                "it in the surface, or put the surface that it bounds in a physical group."
            )
        if not len(mesh.tagged_edges.get(tag, ())):
            known_tags = [name for name, edges in mesh.tagged_edges.items() if len(edges)]
            raise ValueError(
                f"No edge of the mesh has the tag {tag!r}; its tags are {known_tags}. Use one of "
                "those, or mark the edges with tags=. With Mesh.SaveAll, Gmsh keeps physical "
                "groups in MSH 4 but not in MSH 2."
            )
        keys = mesh.compute_edge_keys(mesh.tagged_edges[tag])
        for other_tag, other_keys in assigned_keys.items():
            if np.isin(keys, other_keys).any():
                raise ValueError(
                    f"The boundaries {other_tag!r} and {tag!r} share an edge, but an edge takes "
                    "one condition. Use tags that do not overlap."
                )
        assigned_keys[tag] = keys
        regions.append(BoundaryRegion(repr(tag), mesh.tagged_edges[tag], condition))
    outline_keys = mesh.compute_edge_keys(mesh.outline)
    # No edge has the key -1; it keeps the list from being empty.
    remaining_edges = mesh.outline[~np.isin(outline_keys, np.hstack([-1, *assigned_keys.values()]))]
    if len(remaining_edges):
        default_condition = FixedTemperature() if elsewhere is None else elsewhere
        regions.append(BoundaryRegion("elsewhere", remaining_edges, default_condition))
    return regions
