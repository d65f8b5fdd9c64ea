"""The back end for a user's UFL residual: dolfinx assembles, and SuperLU factorizes."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, geometry
from dolfinx.mesh import compute_midpoints, entities_to_geometry, exterior_facet_indices
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import SuperLU
from torch import Tensor

from ..autodiff.adjoint import PullBack, from_rows, mark_failures, to_rows
from ..fem.outline import orient_edges, project_onto_curved_outline
from ..interpolation import EDGE_TOLERANCE, require_inside
from ..sparse.system import FloatArray
from .newton import solve_newton


class Residual:
    """F(u, k) and its derivatives at the free degrees of freedom, as functions of plain arrays.

    It works on copies of the user's two functions, so the originals are never modified.
    """

    def __init__(self, form: Any, solution: Any, field: Any, bcs: Sequence[Any]) -> None:
        self._solution = solution.copy()
        self._field = field.copy()
        self._adjoint = solution.copy()
        form = _set_quadrature_degrees(
            ufl.replace(form, {solution: self._solution, field: self._field})
        )
        jacobian = ufl.algorithms.expand_derivatives(ufl.derivative(form, self._solution))
        self.is_linear = self._solution not in jacobian.coefficients()
        self._residual_form = fem.form(form)
        self._jacobian_form = fem.form(jacobian)
        self._gradient_form = fem.form(ufl.derivative(ufl.action(form, self._adjoint), self._field))
        self._matrix = fem.create_matrix(self._jacobian_form)
        self.is_free = np.ones(len(self._solution.x.array), bool)
        for bc in bcs:
            bc.set(self._solution.x.array)
            self.is_free[bc.dof_indices()[0]] = False
        self._adjoint.x.array[:] = 0
        self.initial_guess = self._solution.x.array.copy()

    def set_field(self, values: FloatArray) -> None:
        self._field.x.array[:] = values

    def assemble_value(self, u: FloatArray) -> FloatArray:
        self._solution.x.array[self.is_free] = u
        return fem.assemble_vector(self._residual_form).array[self.is_free]

    def assemble_jacobian(self, u: FloatArray) -> sparse.csc_array:
        self._solution.x.array[self.is_free] = u
        self._matrix.data[:] = 0
        fem.assemble_matrix(self._matrix, self._jacobian_form)
        return self._matrix.to_scipy().tocsr()[self.is_free].tocsc()[:, self.is_free]

    def assemble_field_gradient(self, u: FloatArray, z: FloatArray) -> FloatArray:
        """(dF/dk)' z."""
        self._solution.x.array[self.is_free] = u
        self._adjoint.x.array[self.is_free] = z
        return fem.assemble_vector(self._gradient_form).array.copy()


def _set_quadrature_degrees(form: Any) -> Any:
    """Return `form` with an explicit quadrature degree for each integral.

    Otherwise the compiler may integrate a derivative by another rule than the form itself, and the
    gradient would not be that of the discrete equations that were solved.
    """
    degrees: dict[str, int] = {}
    for group in ufl.algorithms.compute_form_data(form).integral_data:
        for integral in group.integrals:
            degree = int(np.max(integral.metadata()["estimated_polynomial_degree"]))
            degrees[group.integral_type] = max(degree, degrees.get(group.integral_type, 0))
    return ufl.Form(
        [
            integral.reconstruct(
                metadata={
                    "quadrature_degree": degrees.get(integral.integral_type(), 0),
                    **integral.metadata(),
                }
            )
            for integral in form.integrals()
        ]
    )


def build_evaluation_matrix(space: Any, sensors: FloatArray) -> sparse.csr_array:
    """The matrix from degrees of freedom to the values at `sensors`, components fastest."""
    mesh = space.mesh
    points = np.c_[sensors, np.zeros(len(sensors))]
    dimension = mesh.topology.dim
    cells = np.arange(mesh.topology.index_map(dimension).size_local, dtype=np.int32)
    trees = geometry.bb_tree(mesh, dimension), geometry.create_midpoint_tree(mesh, dimension, cells)
    nearest_cells = geometry.compute_closest_entity(*trees, mesh, points)
    tolerance = EDGE_TOLERANCE * np.ptp(mesh.geometry.x, axis=0).max()
    is_inside = geometry.squared_distance(mesh, dimension, nearest_cells, points) <= tolerance**2
    if len(outside_indices := np.flatnonzero(~is_inside)):
        points[outside_indices, :2], is_inside[outside_indices] = _project_sensors(
            mesh, sensors[outside_indices]
        )
        nearest_cells = geometry.compute_closest_entity(*trees, mesh, points)
    require_inside(sensors, is_inside, "sensor", "the mesh")

    # Probing one basis function at a time works for every element that dolfinx can evaluate.
    probe = fem.Function(space)
    block_size = space.dofmap.bs
    component_count = int(np.prod(space.value_shape))
    matrix = sparse.lil_array((len(sensors) * component_count, len(probe.x.array)))
    for index, (point, cell) in enumerate(zip(points, nearest_cells, strict=True)):
        cell_dofs = np.add.outer(space.dofmap.cell_dofs(cell) * block_size, np.arange(block_size))
        for dof in cell_dofs.ravel():
            probe.x.array[dof] = 1
            for component, value in enumerate(probe.eval(point, np.array([cell])).ravel()):
                matrix[index * component_count + component, dof] = value
            probe.x.array[dof] = 0
    return matrix.tocsr()


def _project_sensors(mesh: Any, sensors: FloatArray) -> tuple[FloatArray, NDArray[np.bool_]]:
    """`project_onto_curved_outline` on a plane dolfinx mesh."""
    mesh.topology.create_connectivity(1, 2)
    facets = exterior_facet_indices(mesh.topology)
    facet_cells = mesh.topology.connectivity(1, 2)
    midpoints = compute_midpoints(mesh, 2, facet_cells.array[facet_cells.offsets[facets]])
    points = mesh.geometry.x[:, :2]
    facet_nodes = entities_to_geometry(mesh, 1, facets)
    outline = orient_edges(points, facet_nodes[:, :2], midpoints[:, :2])
    projected_sensors, is_on_curve = project_onto_curved_outline(points, outline, sensors)
    # A higher-order facet follows the curve more closely than its chord does.
    return (projected_sensors if facet_nodes.shape[1] == 2 else sensors), is_on_curve


class DolfinxSolver:
    """A `Solver` that solves the rows sequentially, each from the same initial guess."""

    def __init__(
        self,
        residual: Residual,
        interpolation: sparse.csr_array,
        observation: sparse.csr_array,
        output_shape: tuple[int, ...],
        *,
        positive: bool,
        tolerance: float,
        max_iterations: int,
    ) -> None:
        self._residual = residual
        self._interpolation = interpolation
        self._observation = observation[:, residual.is_free]
        self._offset = observation @ np.where(residual.is_free, 0, residual.initial_guess)
        self._output_shape = output_shape
        self._positive = positive
        self._tolerance = tolerance
        self._max_iterations = max_iterations
        # The compiled forms read their arguments from shared dolfinx functions.
        self._lock = threading.Lock()

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        rows = to_rows(fields)
        residual = self._residual
        readings = np.full((len(rows), len(self._offset)), np.nan)
        states = {}
        for index, row in enumerate(rows):
            if (state := self._solve_row(row)) is not None:
                solution, _ = state
                readings[index] = self._observation @ solution + self._offset
                if differentiate:
                    states[index] = state
        is_failed = np.isnan(readings[:, 0])

        def compute_gradient(cotangent: Tensor) -> Tensor:
            cotangents = to_rows(cotangent)
            gradients = np.empty(rows.shape)
            for index, (u, factors) in states.items():
                with self._lock:
                    z = factors.solve(cotangents[index] @ self._observation, trans="T")
                    residual.set_field(self._interpolation @ rows[index])
                    gradients[index] = -residual.assemble_field_gradient(u, z) @ self._interpolation
            mark_failures(gradients, cotangents, is_failed)
            return from_rows(gradients, tuple(fields.shape[1:]), fields)

        pull_back = compute_gradient if differentiate else None
        return from_rows(readings, self._output_shape, fields), pull_back

    def _solve_row(self, row: FloatArray) -> tuple[FloatArray, SuperLU] | None:
        if not np.isfinite(row).all() or (self._positive and row.min() <= 0):
            return None
        residual = self._residual
        with self._lock, np.errstate(all="ignore"):
            residual.set_field(self._interpolation @ row)
            return solve_newton(
                residual.assemble_value,
                residual.assemble_jacobian,
                residual.initial_guess[residual.is_free],
                is_linear=residual.is_linear,
                tolerance=self._tolerance,
                max_iterations=self._max_iterations,
            )
