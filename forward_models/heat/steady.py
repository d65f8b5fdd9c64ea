"""The base class of the steady conduction models, independent of the element type."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..autodiff.adjoint import Solver, compute_value_and_gradient, solve_with_adjoint
from ..backends.device_cache import DeviceCache
from ..backends.device_check import DeviceCheck, sample_test_rows
from ..base import ForwardModel
from ..sparse.cpu.solver import CpuSolver
from ..sparse.dispatch import list_solver_candidates, should_use_cpu_solver
from ..sparse.gpu.solver import DeviceSolver
from ..sparse.system import FieldMatrix, FloatArray, LinearProblem
from .loads import BoundaryRegion, assemble_loads


class SteadyConduction(ForwardModel):
    """Conductivity to temperature, from a mesh's assembled matrices.

    The solver's tables are float64 arrays and not buffers, so ``.float()`` cannot round them.

    Args:
        points: ``(nodes, 2)`` coordinates.
        node_shape: The shape of an array of nodal values.
        cut_directions: ``(2, directions)`` candidate directions for nested dissection.
        sensors: Their ``(m, 2)`` coordinates and the ``(m, nodes)`` interpolation matrix, or None.
    """

    positive = True

    def __init__(
        self,
        *,
        points: FloatArray,
        node_shape: tuple[int, ...],
        cut_directions: FloatArray,
        stiffness: FieldMatrix,
        mass: sparse.csr_array,
        source: Any,
        boundaries: Sequence[BoundaryRegion],
        sensors: tuple[FloatArray, sparse.csr_array] | None,
    ) -> None:
        super().__init__()
        convection, is_fixed, loads = assemble_loads(points, node_shape, mass, source, boundaries)
        if sensors is None:
            observation = sparse.eye_array(len(points), format="csr")
            self.output_shape = (*loads.shape[:-1], *node_shape)
        else:
            positions, observation = sensors
            self.output_shape = (*loads.shape[:-1], len(positions))
            self.sensors = torch.from_numpy(positions)
        problem = LinearProblem(
            stiffness,
            convection,
            is_fixed,
            np.atleast_2d(loads),
            observation,
            points @ cut_directions,
        )
        self._cpu_solver = CpuSolver(problem, self.output_shape)
        self._problem = problem
        self._device_solvers = DeviceCache()

    def evaluate(self, fields: Tensor) -> Tensor:
        if should_use_cpu_solver(fields.device):
            return solve_with_adjoint(self._cpu_solver, fields)
        device = fields.device
        return solve_with_adjoint(
            self._device_solvers.get_or_build(device, self._select_solver, device), fields
        )

    def _select_solver(self, device: torch.device) -> Solver:
        """Select a verified solver for `device`. It computes in float64 for every input dtype."""
        # At a Biot number near 1, neither conduction nor convection hides an error in the other.
        conductivity = float(self._problem.constant.sum()) or 1.0
        check = DeviceCheck[Solver](
            type(self).__name__,
            self._cpu_solver,
            partial(compute_value_and_gradient, field_scale=conductivity),
            [sample_test_rows(self.input_shape).exp(), sample_test_rows(self.output_shape)],
        )
        build_solver = partial(DeviceSolver, self._problem, self.output_shape, device)
        return check.select_implementation(device, list_solver_candidates(device, build_solver))
