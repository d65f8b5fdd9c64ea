"""Linear (P1) elements on triangles, integrated exactly."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..interpolation import EDGE_TOLERANCE, require_inside
from ..sparse.system import FieldMatrix, FloatArray, IndexArray
from .outline import project_onto_curved_outline


def compute_triangle_geometry(
    points: FloatArray, triangles: IndexArray
) -> tuple[FloatArray, FloatArray]:
    """Each triangle's area, and the ``(triangles, 3, 2)`` gradients of its basis functions."""
    opposite_sides = points[triangles[:, [2, 0, 1]]] - points[triangles[:, [1, 2, 0]]]
    determinants = (
        opposite_sides[:, 0, 0] * opposite_sides[:, 1, 1]
        - opposite_sides[:, 0, 1] * opposite_sides[:, 1, 0]
    )
    is_degenerate = np.abs(determinants) <= 1e-14 * (opposite_sides**2).sum(axis=(1, 2))
    if is_degenerate.any():
        index = np.argmax(is_degenerate)
        raise ValueError(
            f"Triangle {index}, with corners {points[triangles[index]].tolist()}, has no area. "
            "Remove it, or merge its repeated points."
        )
    return np.abs(determinants) / 2, opposite_sides[..., ::-1] * (-1, 1) / determinants[
        :, None, None
    ]


def assemble_triangle_mass(points: FloatArray, triangles: IndexArray) -> sparse.csr_array:
    """The ``(nodes, nodes)`` mass matrix: the integrals of phi_a phi_b."""
    areas, _ = compute_triangle_geometry(points, triangles)
    a, b = np.indices((3, 3)).reshape(2, -1)
    values = np.outer(areas, 1 + (a == b)).ravel() / 12
    return sparse.csr_array((values, (triangles[:, a].ravel(), triangles[:, b].ravel())))


def assemble_triangle_stiffness(
    points: FloatArray, triangles: IndexArray, interpolation: sparse.csr_array
) -> FieldMatrix:
    """The stiffness matrix, linear in the field: the integrals of k grad(phi_a) . grad(phi_b).

    k is piecewise linear, with nodal values ``interpolation @ field``.
    """
    areas, gradients = compute_triangle_geometry(points, triangles)
    a, b = np.tril_indices(3)
    values = areas[:, None] * (gradients[:, a] * gradients[:, b]).sum(axis=-1)
    # The gradients are constant, so only the mean of k over the three corners matters.
    entry_indices = np.arange(values.size).repeat(3), triangles.repeat(len(a), axis=0).ravel()
    weights = sparse.csr_array((values.repeat(3) / 3, entry_indices))
    return FieldMatrix(triangles[:, a].ravel(), triangles[:, b].ravel(), weights @ interpolation)


def build_barycentric_weights(
    points: FloatArray, triangles: IndexArray, outline: IndexArray, sensors: FloatArray
) -> sparse.csr_array:
    """The ``(m, nodes)`` matrix that maps nodal values to their values at the `sensors`.

    A sensor between a curved boundary and its chord reads the nearest point of the `outline`.
    """
    cells, weights = _find_sensor_cells(points, triangles, sensors)
    outside_indices = np.flatnonzero(~weights.any(axis=1))
    projected_sensors, is_on_curve = project_onto_curved_outline(
        points, outline, sensors[outside_indices]
    )
    if len(indices := outside_indices[is_on_curve]):
        cells[indices], weights[indices] = _find_sensor_cells(
            points, triangles, projected_sensors[is_on_curve]
        )
    require_inside(sensors, weights.any(axis=1), "sensor", "the mesh")
    entry_indices = np.arange(len(sensors)).repeat(3), triangles[cells].ravel()
    return sparse.csr_array((weights.ravel(), entry_indices), (len(sensors), len(points)))


def _find_sensor_cells(
    points: FloatArray, triangles: IndexArray, sensors: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Each sensor's triangle and barycentric coordinates, which are zero outside the mesh."""
    _, gradients = compute_triangle_geometry(points, triangles)
    centers = points[triangles].mean(axis=1)
    tolerance = EDGE_TOLERANCE * np.ptp(points, axis=0).max()
    search_radius = np.linalg.norm(points[triangles] - centers[:, None], axis=-1).max() + tolerance
    tree = KDTree(centers)
    cells = np.zeros(len(sensors), int)
    weights = np.zeros((len(sensors), 3))
    for index, sensor in enumerate(sensors):
        if candidates := tree.query_ball_point(sensor, search_radius):
            barycentric = 1 / 3 + np.einsum(
                "tcx,tx->tc", gradients[candidates], sensor - centers[candidates]
            )
            signed_distances = (barycentric / np.linalg.norm(gradients[candidates], axis=-1)).min(
                axis=1
            )
            best_index = np.argmax(signed_distances)
            if signed_distances[best_index] >= -tolerance:
                cells[index] = candidates[best_index]
                weights[index] = barycentric[best_index]
    return cells, weights
