"""Nodal interpolation and edge integrals, which Q1 and P1 elements have in common."""

from typing import Any

import numpy as np
from scipy import sparse

from ..arrays import as_finite_array
from ..sparse.system import FloatArray, IndexArray


def evaluate_at_nodes(
    value: Any, points: FloatArray, shape: tuple[int, ...], name: str
) -> FloatArray:
    """The ``(nodes,)`` values of a number, a function of (x, y) or an array of `shape`.

    Args:
        points: ``(nodes, 2)`` coordinates, in the row-major order of `shape`.
        name: The argument's name in error messages.
    """
    if callable(value):
        value = value(*points.T.reshape(2, *shape).copy())
    array = as_finite_array(value, name)
    if array.shape not in ((), shape):
        raise ValueError(
            f"{name} must give one number, or one for each node in shape {shape}, but has shape "
            f"{array.shape}. A function of (x, y) is valid on any mesh."
        )
    return np.broadcast_to(array, shape).flatten()


def assemble_edge_mass(points: FloatArray, edges: IndexArray) -> sparse.csr_array:
    """The ``(nodes, nodes)`` matrix of integrals of phi_a phi_b along the straight `edges`."""
    lengths = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1)
    values = np.outer(lengths, [2, 1, 1, 2]).ravel() / 6
    indices = edges[:, [0, 0, 1, 1]].ravel(), edges[:, [0, 1, 0, 1]].ravel()
    return sparse.csr_array((values, indices), (len(points), len(points)))
