"""A discretized linear problem, in a form that is independent of the mesh and of the solver."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.integer]

MAX_NODES = 1025**2


@dataclass(frozen=True)
class FieldMatrix:
    """A symmetric matrix that is linear in a field k.

    Entry e has the value ``(weights @ k)[e]`` at ``(rows[e], columns[e])`` and at the transposed
    position. Only one of the two positions is listed, and duplicates are summed.
    """

    rows: IndexArray
    columns: IndexArray
    weights: sparse.csr_array


@dataclass(frozen=True)
class LinearProblem:
    """Readings ``observation @ u``, where ``(stiffness(k) + constant) u = load`` at free nodes.

    The matrix must be positive definite on the free nodes whenever k is positive.

    Attributes:
        constant: A symmetric ``(nodes, nodes)`` matrix.
        is_fixed: ``(nodes,)``, true at the Dirichlet nodes, where u is prescribed.
        loads: ``(cases, nodes)`` right-hand sides; at a fixed node, the prescribed value.
        observation: ``(readings, nodes)``.
        coordinates: ``(nodes, directions)`` positions along which nested dissection may bisect.
    """

    stiffness: FieldMatrix
    constant: sparse.csr_array
    is_fixed: NDArray[np.bool_]
    loads: FloatArray
    observation: sparse.csr_array
    coordinates: FloatArray
