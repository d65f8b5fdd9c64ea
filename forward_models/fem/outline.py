"""The boundary geometry of a plane mesh: curvature estimates and the conformity check."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from ..interpolation import EDGE_TOLERANCE
from ..sparse.system import FloatArray, IndexArray

# A sharper turn may be a corner. Gmsh puts at least 7 nodes on a circle, which turn by 51 degrees.
_MAX_ARC_TURN = math.radians(55)
# A smaller turn is the rounding of coordinates on a straight line.
_MAX_STRAIGHT_TURN = 1e-4
# The curvature is estimated from one node, and may grow along the edge.
_SAGITTA_SAFETY_FACTOR = 1.5
# A gap is a seam only if it is also this small relative to the triangles beside it.
_MAX_RELATIVE_GAP = 1e-3


def orient_edges(points: FloatArray, edges: IndexArray, interior_points: FloatArray) -> IndexArray:
    """The `edges`, reversed where needed to have their `interior_points` on the left."""
    starts, ends = points[edges.T]
    is_left = _compute_cross_product(ends - starts, interior_points - starts) > 0
    return np.where(is_left[:, None], edges, edges[:, ::-1])


def project_onto_curved_outline(
    points: FloatArray, outline: IndexArray, sensors: FloatArray
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """For `sensors` outside the mesh, their nearest points on the oriented `outline`.

    Also returns which sensors are near enough to lie on the curve that the edges approximate.
    """
    if not len(sensors):
        return sensors, np.zeros(0, bool)
    max_distances = _SAGITTA_SAFETY_FACTOR * _estimate_sagittas(points, outline)
    starts, ends = points[outline.T]
    projected_sensors = np.empty_like(sensors)
    is_on_curve = np.empty(len(sensors), bool)
    for index, sensor in enumerate(sensors):
        projections = _project_onto_segments(sensor, starts, ends)
        distances = np.linalg.norm(projections - sensor, axis=1)
        projected_sensors[index] = projections[np.argmin(distances)]
        is_on_curve[index] = (distances <= max_distances).any()
    return projected_sensors, is_on_curve


def require_conforming(points: FloatArray, triangles: IndexArray, outline: IndexArray) -> None:
    """Raise if a node of the `outline` touches a triangle of which it is not a corner.

    Such a node is repeated, hanging or in an overlap. Heat cannot cross there, and the seam would
    take the condition of the outer boundary.
    """
    corners = points[triangles]
    sides = np.roll(corners, -1, axis=1) - corners
    heights = np.abs(_compute_cross_product(sides[:, 0], sides[:, 1])) / np.linalg.norm(
        sides, axis=-1
    ).max(axis=1)
    max_gap = EDGE_TOLERANCE * np.ptp(points, axis=0).max()
    max_gaps = np.full(len(points), max_gap)
    np.minimum.at(max_gaps, triangles.ravel(), _MAX_RELATIVE_GAP * heights.repeat(3))

    outline_nodes = np.unique(outline)
    centers = corners.mean(axis=1)
    radii = np.linalg.norm(corners - centers[:, None], axis=-1).max(axis=1) + max_gap
    tree = KDTree(points[outline_nodes])
    counts = tree.query_ball_point(centers, radii, return_length=True)
    cells = np.flatnonzero(counts)
    nodes = outline_nodes[np.concatenate(tree.query_ball_point(centers[cells], radii[cells]))]
    cells = cells.repeat(counts[cells])
    is_foreign = (triangles[cells] != nodes[:, None]).all(axis=1)
    nodes = nodes[is_foreign]
    cells = cells[is_foreign]

    positions = points[nodes, None]
    starts = corners[cells]
    projections = _project_onto_segments(positions, starts, starts + sides[cells])
    gaps = np.linalg.norm(projections - positions, axis=-1).min(axis=1)
    is_inside = (
        np.abs(np.sign(_compute_cross_product(sides[cells], positions - starts)).sum(axis=1)) == 3
    )
    is_touching = is_inside | (gaps <= max_gaps[nodes])
    if not is_touching.any():
        return
    node = nodes[is_touching][0]
    cell = cells[is_touching][0]
    distances = np.linalg.norm(corners[cell] - points[node], axis=1)
    x, y = points[node]
    if distances.min() <= max_gaps[node]:
        cause = f"Nodes {node} and {triangles[cell, distances.argmin()]} are coincident at"
    else:
        cause = f"Node {node} touches triangle {cell} without being one of its corners, at"
    raise ValueError(
        f"{cause} ({x:g}, {y:g}), so the mesh is not connected there and no heat would cross; "
        f"this affects {len(np.unique(nodes[is_touching]))} nodes. Make adjacent parts share their "
        "nodes: in Gmsh, use BooleanFragments or Coherence before meshing. For an intended crack, "
        "pass allow_nonconforming=True."
    )


def _estimate_sagittas(points: FloatArray, outline: IndexArray) -> FloatArray:
    """The distance from each edge to the true boundary: curvature * length^2 / 8, or 0."""
    starts, ends = outline.T
    vectors = points[ends] - points[starts]
    lengths = np.linalg.norm(vectors, axis=1)
    edge_indices = np.zeros((2, len(points)), int)
    edge_indices[0, ends] = edge_indices[1, starts] = np.arange(len(outline))
    previous = edge_indices[0, starts]
    following = edge_indices[1, ends]
    # At each edge's start; positive where the domain is convex.
    turns = np.arctan2(
        _compute_cross_product(vectors[previous], vectors),
        (vectors[previous] * vectors).sum(axis=1),
    )
    is_straight = np.abs(turns) <= _MAX_STRAIGHT_TURN
    is_sharp = np.abs(turns) > _MAX_ARC_TURN
    straight_neighbors = is_straight[[previous, following]]
    # A sharp turn within a curve is a coarsely meshed tip. A slight one between two straight runs
    # is a corner of a polygon.
    is_corner = np.where(
        is_sharp,
        straight_neighbors.any(axis=0) | (is_sharp[previous] & is_sharp[following]),
        straight_neighbors.all(axis=0),
    )
    is_curved = ~(is_straight | is_corner)
    curvatures = is_curved * 2 * turns.clip(0) / (lengths + lengths[previous])
    return np.maximum(curvatures, curvatures[following]) * lengths**2 / 8


def _project_onto_segments(
    positions: FloatArray, starts: FloatArray, ends: FloatArray
) -> FloatArray:
    vectors = ends - starts
    fractions = ((positions - starts) * vectors).sum(axis=-1) / (vectors**2).sum(axis=-1)
    return starts + fractions.clip(0, 1)[..., None] * vectors


def _compute_cross_product(left: FloatArray, right: FloatArray) -> FloatArray:
    return left[..., 0] * right[..., 1] - left[..., 1] * right[..., 0]
