"""Steady conduction in dolfinx, value and gradient.

It gets optimised forms with the lowest exact quadrature, keeps its matrix, load and symbolic
factorisation, and uses one factorisation for both solves. The fastest of its Cholesky back ends is
picked for each mesh.
"""

import math
import time
import timeit
from functools import partial

import basix.ufl
import dolfinx
import dolfinx.fem.petsc
import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from petsc4py import PETSc
from scipy.spatial import KDTree

from .meshes import Mesh

BACKENDS = {
    "PETSc, nested dissection": {"pc_factor_mat_ordering_type": "nd"},
    "PETSc, METIS": {"pc_factor_mat_ordering_type": "metisnd"},
    "PETSc, AMD": {"pc_factor_mat_ordering_type": "amd"},
    "CHOLMOD": {"pc_factor_mat_solver_type": "cholmod"},
    "CHOLMOD, supernodal": {
        "pc_factor_mat_solver_type": "cholmod",
        "mat_cholmod_factor": "supernodal",
    },
    "CHOLMOD, simplicial": {
        "pc_factor_mat_solver_type": "cholmod",
        "mat_cholmod_factor": "simplicial",
    },
    "MUMPS": {"pc_factor_mat_solver_type": "mumps"},
}


class DolfinxSolver:
    """Half the squared distance of the temperatures from `measurement`, and its gradient."""

    measurement = 0.0

    def __init__(self, source_mesh: Mesh):
        mesh = _convert_mesh(source_mesh)
        degree = 3 if source_mesh.is_grid else 1
        space = fem.functionspace(mesh, ("Lagrange", 1))
        #: For each dolfinx node, the index of the same node in `source_mesh`.
        self.node_order = KDTree(source_mesh.points).query(space.tabulate_dof_coordinates()[:, :2])[
            1
        ]
        self.conductivity = fem.Function(space)
        self.temperature = fem.Function(space)
        self.adjoint = fem.Function(space)
        self.load = fem.Function(space)
        self.residual = fem.Function(space)
        self.gradient = fem.Function(space)
        mesh.topology.create_connectivity(1, 2)
        facets = dolfinx.mesh.exterior_facet_indices(mesh.topology)
        self.boundary_dofs = fem.locate_dofs_topological(space, 1, facets)
        self.bcs = [fem.dirichletbc(0.0, self.boundary_dofs, space)]
        trial = ufl.TrialFunction(space)
        test = ufl.TestFunction(space)
        dx = ufl.dx(degree=degree)
        flags = ["-O3", "-march=native", "-ffast-math"]
        compile_form = partial(fem.form, jit_options={"cffi_extra_compile_args": flags})
        self.stiffness_form = compile_form(
            self.conductivity * ufl.dot(ufl.grad(trial), ufl.grad(test)) * dx
        )
        self.gradient_form = compile_form(
            -test * ufl.dot(ufl.grad(self.temperature), ufl.grad(self.adjoint)) * dx
        )
        fem.assemble_vector(self.load.x.array, compile_form(10.0 * test * dx))
        self.load.x.array[self.boundary_dofs] = 0
        self.matrix = fem.petsc.create_matrix(self.stiffness_form)
        self.matrix.setOption(PETSc.Mat.Option.SPD, True)
        self.select_backend(min(BACKENDS, key=self._time_backend))

    def select_backend(self, backend):
        prefix = f"solver{list(BACKENDS).index(backend)}_"
        options = {"ksp_type": "preonly", "pc_type": "cholesky", **BACKENDS[backend]}
        for key, value in options.items():
            PETSc.Options()[prefix + key] = value
        self.solver = PETSc.KSP().create(MPI.COMM_SELF)
        self.solver.setOptionsPrefix(prefix)
        self.solver.setFromOptions()
        self.solver.setOperators(self.matrix)

    def _time_backend(self, backend):
        self.select_backend(backend)
        field = np.ones((1, len(self.node_order)))
        try:
            return min(
                timeit.repeat(partial(self, field), timer=time.process_time, number=1, repeat=5)
            )
        except PETSc.Error:
            return math.inf  # This build of PETSc lacks the back end.

    def __call__(self, fields):
        values = np.empty(len(fields))
        gradients = np.empty_like(fields)
        for row, field in enumerate(fields):
            self.conductivity.x.array[:] = field
            self.matrix.zeroEntries()
            fem.petsc.assemble_matrix(self.matrix, self.stiffness_form, bcs=self.bcs)
            self.matrix.assemble()
            self.solver.solve(self.load.x.petsc_vec, self.temperature.x.petsc_vec)
            self.residual.x.array[:] = self.temperature.x.array - self.measurement
            self.solver.solve(self.residual.x.petsc_vec, self.adjoint.x.petsc_vec)
            self.gradient.x.array[:] = 0
            fem.assemble_vector(self.gradient.x.array, self.gradient_form)
            values[row] = self.residual.x.array @ self.residual.x.array / 2
            gradients[row] = self.gradient.x.array
        return values, gradients


def _convert_mesh(mesh: Mesh):
    if mesh.is_grid:
        cell = dolfinx.mesh.CellType.quadrilateral
        return dolfinx.mesh.create_unit_square(MPI.COMM_SELF, mesh.side - 1, mesh.side - 1, cell)
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,)))
    return dolfinx.mesh.create_mesh(MPI.COMM_SELF, mesh.cells, element, mesh.points)
