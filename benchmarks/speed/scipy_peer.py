"""Conduction in SciPy, with everything that does not depend on the conductivity precomputed."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from .meshes import Mesh

Solve = Callable[[np.ndarray], np.ndarray]


class StiffnessSystem:
    """The stiffness matrix of the free nodes, as a linear map from the nodal conductivity."""

    def __init__(self, mesh: Mesh) -> None:
        cells = mesh.cells
        node_count = len(mesh.points)
        integrals, areas = _integrate_squares(mesh) if mesh.is_grid else _integrate_triangles(mesh)
        a, b, c = (
            np.broadcast_to(index, integrals.shape).ravel()
            for index in (cells[:, :, None, None], cells[:, None, :, None], cells[:, None, None, :])
        )
        self.free_nodes = np.flatnonzero(~mesh.boundary_mask)
        if not mesh.is_grid:  # A grid's own order has the narrowest band.
            graph = sparse.csr_array((np.ones(len(a)), (a, b)))[self.free_nodes][:, self.free_nodes]
            self.free_nodes = self.free_nodes[reverse_cuthill_mckee(sparse.csr_matrix(graph))]
        self.free_count = len(self.free_nodes)
        free_indices = np.full(node_count, -1)
        free_indices[self.free_nodes] = np.arange(self.free_count)
        is_free_pair = (free_indices[a] >= 0) & (free_indices[b] >= 0)
        keys, entry_indices = np.unique(
            (free_indices[b] * self.free_count + free_indices[a])[is_free_pair], return_inverse=True
        )
        self.columns, self.rows = np.divmod(keys, self.free_count)
        self.entry_map = sparse.csr_array(
            (integrals.ravel()[is_free_pair], (entry_indices, c[is_free_pair])),
            (len(keys), node_count),
        )
        self.entry_map_transpose = self.entry_map.T.tocsr()
        self.pattern = sparse.csc_array((np.ones(len(keys)), (self.rows, self.columns)))
        self.lower_indices = np.flatnonzero(self.rows >= self.columns)
        self.band_indices = (
            (self.rows - self.columns)[self.lower_indices],
            self.columns[self.lower_indices],
        )
        nodal_areas = np.repeat(areas / cells.shape[1], cells.shape[1])
        self.load = 10.0 * np.bincount(cells.ravel(), nodal_areas)[self.free_nodes]

    def factorize_superlu(self, entries: np.ndarray) -> Solve:
        self.pattern.data[:] = entries
        symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        return splu(self.pattern, "MMD_AT_PLUS_A", **symmetric).solve

    def factorize_banded(self, entries: np.ndarray) -> Solve:
        band = np.zeros((self.band_indices[0].max() + 1, self.free_count), order="F")
        band[self.band_indices] = entries[self.lower_indices]
        factor = linalg.cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        return lambda load: linalg.cho_solve_banded((factor, True), load, check_finite=False)

    def compute_gradients(
        self, fields: np.ndarray, factorize: Callable[[StiffnessSystem, np.ndarray], Solve]
    ):
        """The gradient of |u|^2 / 2 for each field. One factorisation serves both solves."""
        gradients = np.empty_like(fields)
        for row, field in enumerate(fields):
            solve = factorize(self, self.entry_map @ field)
            u = solve(self.load)
            gradients[row] = self.entry_map_transpose @ (-u[self.rows] * solve(u)[self.columns])
        return gradients


FACTORIZATIONS = {
    "SciPy `splu`": StiffnessSystem.factorize_superlu,
    "SciPy banded": StiffnessSystem.factorize_banded,
}


def _integrate_squares(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """``[cell, a, b, c]`` is the integral of c grad(a) . grad(b); and the cells' areas."""
    mass = np.full((2, 2, 2), 1 / 12)
    mass[0, 0, 0] = mass[1, 1, 1] = 1 / 4
    slope = np.array([[0.5, -0.5], [-0.5, 0.5]])[..., None].repeat(2, axis=2)
    cell_count = len(mesh.cells)
    integrals = np.kron(mass, slope) + np.kron(slope, mass)
    return np.broadcast_to(integrals, (cell_count, 4, 4, 4)), np.full(cell_count, 1 / cell_count)


def _integrate_triangles(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    corners = mesh.points[mesh.cells]
    opposite_edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
    areas = abs(np.linalg.det(opposite_edges[:, :2])) / 2
    integrals = opposite_edges @ opposite_edges.transpose(0, 2, 1) / (12 * areas[:, None, None])
    return integrals[..., None].repeat(3, axis=3), areas
