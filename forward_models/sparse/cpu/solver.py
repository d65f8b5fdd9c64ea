"""The CPU solver, which distributes the rows of a batch over SIMD lanes and threads."""

from collections.abc import Callable

import numpy as np
import torch
from llvmlite import binding
from torch import Tensor

from ...autodiff.adjoint import PullBack, from_rows, mark_failures, to_rows
from ...backends.simd import Lanes, create_lanes
from ...backends.threads import run_in_threads
from ..system import FloatArray, LinearProblem
from ..tables import build_cpu_tables, to_csr_matrix
from ..tuning import MAX_GROUP_BYTES, MAX_RETAINED_FACTOR_BYTES, MIN_VECTORS_PER_THREAD
from .kernels import solve_adjoint_group, solve_group
from .workspace import allocate_workspace

try:
    MAX_LANE_COUNT = 8 if binding.get_host_cpu_features().get("avx512f") else 4
except RuntimeError:  # LLVM cannot list the CPU's features on every platform.
    MAX_LANE_COUNT = 4


class CpuSolver:
    """A `Solver` for a `LinearProblem`, in float64. It copies device tensors to the CPU."""

    def __init__(self, problem: LinearProblem, output_shape: tuple[int, ...]) -> None:
        tables = build_cpu_tables(
            problem.stiffness, problem.constant, problem.is_fixed, problem.coordinates
        )
        observation = to_csr_matrix(problem.observation[:, tables.order])
        loads = np.ascontiguousarray(problem.loads[:, tables.order])
        self._constants = (tables.layout, tables.entries, observation, loads)
        self._output_shape = output_shape
        self._reading_count = len(loads) * problem.observation.shape[0]
        # For one row, the state holds the factor and the solutions, which the gradient needs.
        self._state_size = int(tables.layout.panel_starts[-1]) + loads.size
        self._scratch_size = problem.stiffness.weights.shape[1] + loads.size

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        rows = to_rows(fields)
        readings = np.empty((len(rows), self._reading_count))
        lanes = select_lanes(len(rows), self._state_size)
        lane_count = len(lanes)
        max_retained_rows = (
            MAX_RETAINED_FACTOR_BYTES // (8 * self._state_size) if differentiate else 0
        )
        retained_states: dict[int, FloatArray] = {}

        def solve_rows(group: slice, group_readings: FloatArray, scratch: FloatArray) -> FloatArray:
            state = allocate_workspace(lane_count * self._state_size)
            solve_group(*self._constants, rows[group], group_readings, state, scratch, lanes)
            return state

        def solve_groups(groups: list[slice]) -> None:
            scratch = allocate_workspace(lane_count * self._scratch_size)
            for group in groups:
                if group.stop <= max_retained_rows:
                    retained_states[group.start] = solve_rows(group, readings[group], scratch)
                else:
                    solve_rows(group, readings[group], scratch)

        run_groups(solve_groups, len(rows), lane_count, self._state_size)
        result = from_rows(readings, self._output_shape, fields)
        if not differentiate:
            return result, None
        has_failed = np.isnan(readings[:, 0])

        def compute_gradient(cotangent: Tensor) -> Tensor:
            cotangents = to_rows(cotangent)
            gradients = np.empty(rows.shape)

            def solve_adjoint_groups(groups: list[slice]) -> None:
                scratch = allocate_workspace(lane_count * self._scratch_size)
                # The most recent factors are the most likely to be in the CPU's cache.
                for group in reversed(groups):
                    state = retained_states.get(group.start)
                    if state is None:
                        state = solve_rows(group, np.empty_like(cotangents[group]), scratch)
                    solve_adjoint_group(
                        *self._constants, cotangents[group], gradients[group], state, scratch, lanes
                    )

            run_groups(solve_adjoint_groups, len(rows), lane_count, self._state_size)
            mark_failures(gradients, cotangents, has_failed)
            return from_rows(gradients, tuple(fields.shape[1:]), fields)

        return result, compute_gradient


def select_lanes(row_count: int, values_per_row: int) -> Lanes:
    """The `lanes` argument of a kernel that stores `values_per_row` float64 values for each row."""
    thread_count = torch.get_num_threads() if values_per_row >= MIN_VECTORS_PER_THREAD else 1
    max_rows = min(-(-row_count // thread_count), MAX_GROUP_BYTES // (8 * values_per_row))
    # Only three lane counts occur, because each is compiled separately.
    return create_lanes(1 if max_rows <= 1 else 4 if max_rows <= 4 else MAX_LANE_COUNT)


def run_groups(
    task: Callable[[list[slice]], None], row_count: int, lane_count: int, vectors_per_group: int
) -> None:
    """Call `task` once in each thread, with that thread's groups of `lane_count` rows.

    `vectors_per_group` estimates the work on one group, which limits the number of threads.
    """

    def run_range(start: int, stop: int) -> None:
        task([slice(group * lane_count, (group + 1) * lane_count) for group in range(start, stop)])

    group_count = -(-row_count // lane_count)
    run_in_threads(
        run_range, group_count, grain_size=-(-MIN_VECTORS_PER_THREAD // vectors_per_group)
    )
