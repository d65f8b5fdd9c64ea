"""The GPU solver, which keeps all data on the device and does not synchronize with the host."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...autodiff.adjoint import PullBack
from ...backends.sparse_product import SparseProduct
from ..system import LinearProblem
from .batching import compute_chunk_size, map_chunks, to_device_rows, to_index_tensor
from .multifrontal import Factor, MultifrontalCholesky, append_zero_row


class _SolverState(NamedTuple):
    """The results of a forward solve that its gradient needs."""

    factor: Factor
    solutions: Tensor  # (rows, cases, nodes + 1)
    is_solved: Tensor  # (rows, 1)


class DeviceSolver:
    """A `Solver` for a `LinearProblem`, in float64, for tensors on `device`."""

    def __init__(
        self,
        problem: LinearProblem,
        output_shape: tuple[int, ...],
        device: torch.device,
        kernels: ModuleType,
    ) -> None:
        is_fixed = problem.is_fixed
        loads = problem.loads
        self._output_shape = output_shape
        self._kernels = kernels
        self._cholesky = cholesky = MultifrontalCholesky(
            problem.stiffness, problem.constant, is_fixed, problem.coordinates, device, kernels
        )

        def build_product(matrix: sparse.sparray) -> SparseProduct:
            return SparseProduct(matrix, kernels.gather_sums)

        rows, columns = cholesky.rows, cholesky.columns
        self._entry_rows = to_index_tensor(rows, device)
        self._entry_columns = to_index_tensor(columns, device)
        self._loads = torch.from_numpy(np.pad(loads, ((0, 0), (0, 1)))).to(device)
        self._observation = build_product(problem.observation)
        self._observation_adjoint = build_product(
            append_zero_row(problem.observation.T * ~is_fixed[:, None])
        )
        # `compute_pair_products` counts a diagonal entry twice, as its own transpose.
        self._assembly_adjoint = build_product(
            cholesky.weights.T * np.where(rows == columns, -0.5, -1.0)
        )

        # Dirichlet lifting: couplings to nonzero prescribed values move to the right-hand side.
        fixed_nodes, free_nodes = np.where(is_fixed[rows], [rows, columns], [columns, rows])
        has_nonzero_value = is_fixed & (np.abs(loads).max(axis=0) > 0)
        lifted_entries = np.flatnonzero(has_nonzero_value[fixed_nodes])
        lifted_count = len(lifted_entries)
        self._lifted_entries = to_index_tensor(lifted_entries, device)
        self._prescribed_values = torch.from_numpy(loads[:, fixed_nodes[lifted_entries]]).to(device)
        self._lifting = build_product(
            sparse.csr_array(
                (np.ones(lifted_count), (free_nodes[lifted_entries], np.arange(lifted_count))),
                (len(is_fixed) + 1, lifted_count),
            )
        )

        products = (self._observation, self._observation_adjoint, self._lifting)
        product_size = max(product.working_size for product in products)
        case_size = cholesky.solve_working_size + 3 * len(rows) + 2 * product_size
        row_size = cholesky.factorize_working_size + 2 * self._assembly_adjoint.working_size
        self._chunk_size = compute_chunk_size(device, row_size + len(loads) * case_size)
        # The states retained for the gradient get the same memory budget. Others are recomputed.
        self._max_retained_rows = compute_chunk_size(device, cholesky.factor_size + loads.size)

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        rows = to_device_rows(fields)
        retained_states: dict[int, _SolverState] = {}

        def compute_readings(chunk: slice) -> Tensor:
            state = self._solve_rows(rows[chunk])
            if differentiate and min(chunk.stop, len(rows)) <= self._max_retained_rows:
                retained_states[chunk.start] = state
            readings = self._observation(state.solutions).flatten(1)
            return torch.where(state.is_solved, readings, math.nan)

        readings = map_chunks(compute_readings, len(rows), self._chunk_size)
        readings = readings.reshape(len(rows), *self._output_shape).to(fields.dtype)
        if not differentiate:
            return readings, None

        def compute_gradient(cotangent: Tensor) -> Tensor:
            cotangents = to_device_rows(cotangent)

            def compute_chunk_gradient(chunk: slice) -> Tensor:
                state = retained_states.get(chunk.start) or self._solve_rows(rows[chunk])
                return self._solve_adjoint(state, cotangents[chunk])

            gradients = map_chunks(compute_chunk_gradient, len(rows), self._chunk_size)
            return gradients.reshape(fields.shape).to(fields.dtype)

        return readings, compute_gradient

    def _solve_rows(self, fields: Tensor) -> _SolverState:
        values = self._cholesky.assemble_entries(fields)
        factor = self._cholesky.factorize(values)
        loads = self._loads.repeat(len(fields), 1, 1)
        if len(self._lifted_entries):
            loads -= self._lifting(values[:, None, self._lifted_entries] * self._prescribed_values)
        solutions = self._cholesky.solve_in_place(factor, loads)
        # NaN propagates through each of these reductions, and fails the comparisons.
        minimum, maximum = torch.aminmax(fields, dim=1, keepdim=True)
        maximum = maximum.maximum(_compute_max_norms(solutions.flatten(1)))
        return _SolverState(factor, solutions, (minimum > 0) & (maximum < math.inf))

    def _solve_adjoint(self, state: _SolverState, cotangents: Tensor) -> Tensor:
        """The gradients. A failed row gets NaN, or zero if its cotangent is zero."""
        loads = self._observation_adjoint(cotangents.unflatten(1, (len(self._loads), -1)))
        adjoints = self._cholesky.solve_in_place(state.factor, loads)
        products = self._kernels.compute_pair_products(
            self._entry_rows, self._entry_columns, state.solutions, adjoints
        )
        cotangent_norms = _compute_max_norms(cotangents)
        failure_values = cotangent_norms.masked_fill(cotangent_norms != 0, math.nan)
        return torch.where(state.is_solved, self._assembly_adjoint(products), failure_values)


def _compute_max_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, math.inf, dim=1, keepdim=True)
