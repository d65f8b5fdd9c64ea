"""Bilinear (Q1) elements on a rectangular grid, integrated exactly.

Basis functions and fields are products of functions of x and of y, so every integral is a product
of integrals along a line. Nodes are numbered row by row, as a flattened ``(H, W)`` array is.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..base import Origin
from ..sparse.system import FieldMatrix, FloatArray, IndexArray


def build_grid_points(
    shape: tuple[int, int], lengths: tuple[float, float], origin: Origin
) -> FloatArray:
    """The ``(H * W, 2)`` positions (x, y) of the nodes; `lengths` are along x and y."""
    x = np.linspace(0, lengths[0], shape[1])
    y = np.linspace(0, lengths[1], shape[0])
    return np.stack(np.meshgrid(x, y[::-1] if origin == "upper" else y), axis=-1).reshape(-1, 2)


def build_grid_sides(shape: tuple[int, int], origin: Origin) -> dict[str, IndexArray]:
    """The ``(edges, 2)`` node pairs along each side; "top" is where y is largest."""
    nodes = np.arange(shape[0] * shape[1]).reshape(shape)[:: -1 if origin == "upper" else 1]
    lines = {"left": nodes[:, 0], "right": nodes[:, -1], "bottom": nodes[0], "top": nodes[-1]}
    return {name: np.c_[line[:-1], line[1:]] for name, line in lines.items()}


def build_boundary_mask(shape: tuple[int, int]) -> NDArray[np.bool_]:
    """The ``(H * W,)`` mask of the nodes on the four sides."""
    is_boundary = np.ones(shape, bool)
    is_boundary[1:-1, 1:-1] = False
    return is_boundary.ravel()


def compute_cell_area(shape: tuple[int, int], lengths: tuple[float, float]) -> float:
    """The area of one cell, which is also the lumped mass of an interior node."""
    return lengths[0] * lengths[1] / ((shape[0] - 1) * (shape[1] - 1))


def assemble_grid_mass(shape: tuple[int, int], lengths: tuple[float, float]) -> sparse.csr_array:
    """The ``(H * W, H * W)`` mass matrix: the integrals of phi_a phi_b."""
    factors = []
    for node_count, length in zip(shape, lengths[::-1], strict=True):
        rows, columns, mass, _ = _integrate_hat_functions(node_count, length, 1)
        factors.append(sparse.csr_array((mass.toarray()[:, 0], (rows, columns))))
    return sparse.csr_array(sparse.kron(*factors))


def assemble_grid_stiffness(
    shape: tuple[int, int], lengths: tuple[float, float], block_shape: tuple[int, int] | None = None
) -> FieldMatrix:
    """The stiffness matrix, linear in k: the integrals of k grad(phi_a) . grad(phi_b).

    k is constant on each of `block_shape` equal blocks, or bilinear on the nodes if that is None.
    """
    block_count_y, block_count_x = block_shape or (None, None)
    rows_y, columns_y, mass_y, stiffness_y = _integrate_hat_functions(
        shape[0], lengths[1], block_count_y
    )
    rows_x, columns_x, mass_x, stiffness_x = _integrate_hat_functions(
        shape[1], lengths[0], block_count_x
    )
    rows = np.add.outer(rows_y * shape[1], rows_x).ravel()
    columns = np.add.outer(columns_y * shape[1], columns_x).ravel()
    lower_triangle = np.flatnonzero(rows >= columns)
    weights = sparse.csr_array(sparse.kron(mass_y, stiffness_x, format="csr"))[lower_triangle]
    weights += sparse.csr_array(sparse.kron(stiffness_y, mass_x, format="csr"))[lower_triangle]
    return FieldMatrix(rows[lower_triangle], columns[lower_triangle], weights)


def _integrate_hat_functions(
    node_count: int, length: float, block_count: int | None
) -> tuple[IndexArray, IndexArray, sparse.csr_array, sparse.csr_array]:
    """The pairs (a, b) of overlapping hat functions, and the integrals of c a b and of c a' b'.

    Each matrix has a row for each pair and a column for each of the field's functions c: the hat
    functions, or the indicators of `block_count` equal intervals. Cells are split at block
    boundaries, and two Gauss points integrate the cubic on each subinterval exactly.
    """
    cell_count = node_count - 1
    interval_count = block_count or 1
    breakpoints = np.union1d(
        np.arange(node_count) * interval_count, np.arange(interval_count + 1) * cell_count
    )
    subinterval = np.repeat(np.arange(len(breakpoints) - 1), 2)
    cell, start_offset = np.divmod(breakpoints[subinterval], interval_count)
    relative_length = np.diff(breakpoints)[subinterval] / interval_count
    gauss_points = np.resize(0.5 + np.array([-0.5, 0.5]) / np.sqrt(3), len(subinterval))
    local_coordinate = start_offset / interval_count + relative_length * gauss_points
    hats = np.array([1 - local_coordinate, local_coordinate])
    slopes = np.array([-1.0, 1.0])
    spacing = length / cell_count
    if block_count is None:
        function_indices = np.array([cell, cell + 1])
        values = hats
    else:
        function_indices = breakpoints[subinterval][None] // cell_count
        values = np.ones((1, len(subinterval)))

    a, b, c = np.indices((2, 2, len(function_indices))).reshape(3, -1)
    pairs = 3 * cell + (2 * a + b)[:, None]
    weights = values[c] * relative_length / 2
    mass, stiffness = (
        sparse.csr_array((integrand.ravel(), (pairs.ravel(), function_indices[c].ravel())))
        for integrand in (
            weights * hats[a] * hats[b] * spacing,
            weights * (slopes[a] * slopes[b])[:, None] / spacing,
        )
    )
    pair_index = np.arange(3 * cell_count + 1)
    return (pair_index + 1) // 3, pair_index // 3 + (pair_index % 3 == 1), mass, stiffness
