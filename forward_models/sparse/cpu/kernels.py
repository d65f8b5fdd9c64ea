"""The compiled entry points of the CPU solvers: forward solve, adjoint solve and time stepping.

A ``*_group`` kernel takes up to ``len(lanes)`` rows, one in each SIMD lane, through the whole
computation while they are in the cache. Unused lanes repeat the last row.
"""

import math

import numpy as np

from ...backends.simd import Lanes, as_pointer, as_vector_pointer, broadcast_scalar, compile_kernel
from ..system import FloatArray, IndexArray
from .cholesky import CsrMatrix, MatrixEntries, add_row_product, compute_factor, solve_in_place
from .symbolic import FactorLayout

_SQRT_2 = math.sqrt(2)


@compile_kernel
def solve_group(
    layout: FactorLayout,
    entries: MatrixEntries,
    observation: CsrMatrix,
    loads: FloatArray,
    fields: FloatArray,
    readings: FloatArray,
    state: FloatArray,
    scratch: FloatArray,
    lanes: Lanes,
) -> None:
    """Fill `readings`, and fill `state` with the factor followed by each load case's solution."""
    lane_count = len(lanes)
    last_row = len(fields) - 1
    field_size = fields.shape[1]
    case_count, node_count = loads.shape
    reading_count = len(observation.row_starts) - 1
    scratch_values = as_pointer(scratch)
    field_values = as_pointer(fields)
    reading_values = as_pointer(readings)
    field = as_vector_pointer(scratch, lanes)
    factor = as_vector_pointer(state, lanes)

    # x * 0 is NaN exactly if x is not finite, so this sum is NaN in failed lanes and 0 in others.
    failure_flag = broadcast_scalar(field, 0.0)
    for index in range(field_size):
        for lane in range(lane_count):
            value = field_values[min(lane, last_row) * field_size + index]
            scratch_values[index * lane_count + lane] = value if value > 0 else np.nan
    for index in range(field_size):
        failure_flag += field[index] * 0.0
    compute_factor(layout, entries, field, factor, field + field_size)

    for case in range(case_count):
        solution = factor + (layout.panel_starts[-1] + case * node_count)
        for node in range(node_count):
            solution[node] = as_pointer(loads)[case * node_count + node]
        # Dirichlet lifting: the couplings to fixed nodes move to the right-hand side.
        for entry in range(entries.column_starts[-1], len(entries.rows)):
            coupling = add_row_product(
                broadcast_scalar(field, entries.constants[entry]),
                as_pointer(entries.weights.row_starts),
                as_pointer(entries.weights.columns),
                as_pointer(entries.weights.values),
                entry,
                field,
            )
            solution[entries.columns[entry]] -= coupling * solution[entries.rows[entry]]
        solve_in_place(layout, factor, solution)
        for node in range(node_count):
            failure_flag += solution[node] * 0.0

    row_starts = as_pointer(observation.row_starts)
    columns = as_pointer(observation.columns)
    weights = as_pointer(observation.values)
    for case in range(case_count):
        solution = factor + (layout.panel_starts[-1] + case * node_count)
        for reading in range(reading_count):
            # The field is no longer needed, so its first vector serves to extract the lanes.
            field[0] = add_row_product(
                failure_flag, row_starts, columns, weights, reading, solution
            )
            for lane in range(lane_count):
                offset = (min(lane, last_row) * case_count + case) * reading_count + reading
                reading_values[offset] = scratch_values[lane]


@compile_kernel
def solve_adjoint_group(
    layout: FactorLayout,
    entries: MatrixEntries,
    observation: CsrMatrix,
    loads: FloatArray,
    cotangents: FloatArray,
    gradients: FloatArray,
    state: FloatArray,
    scratch: FloatArray,
    lanes: Lanes,
) -> None:
    """Fill `gradients` with the sum over load cases of -z' (dA/dk) u, where A z = O' cotangent.

    O is `observation`. `state` holds the factor of A and the solutions u, from `solve_group`.
    """
    lane_count = len(lanes)
    last_row = len(gradients) - 1
    field_size = gradients.shape[1]
    case_count, node_count = loads.shape
    reading_count = len(observation.row_starts) - 1
    scratch_values = as_pointer(scratch)
    cotangent_values = as_pointer(cotangents)
    gradient_values = as_pointer(gradients)
    gradient = as_vector_pointer(scratch, lanes)
    factor = as_vector_pointer(state, lanes)
    adjoints = gradient + field_size

    row_starts = as_pointer(observation.row_starts)
    columns = as_pointer(observation.columns)
    weights = as_pointer(observation.values)
    for case in range(case_count):
        adjoint = adjoints + case * node_count
        for node in range(node_count):
            adjoint[node] = 0.0
        for reading in range(reading_count):
            # The gradient is not yet in use, so its first vector serves to pack the lanes.
            for lane in range(lane_count):
                offset = (min(lane, last_row) * case_count + case) * reading_count + reading
                scratch_values[lane] = cotangent_values[offset]
            for index in range(row_starts[reading], row_starts[reading + 1]):
                adjoint[columns[index]] += gradient[0] * weights[index]
        for fixed_node in range(layout.pivot_starts[-1], node_count):
            adjoint[fixed_node] = 0.0
        solve_in_place(layout, factor, adjoint)

    for index in range(field_size):
        gradient[index] = 0.0
    row_starts = as_pointer(entries.weights.row_starts)
    columns = as_pointer(entries.weights.columns)
    weights = as_pointer(entries.weights.values)
    solutions = factor + layout.panel_starts[-1]
    for entry in range(len(entries.rows)):
        i = as_pointer(entries.rows)[entry]
        j = as_pointer(entries.columns)[entry]
        product = broadcast_scalar(gradient, 0.0)
        for case in range(case_count):
            adjoint = adjoints + case * node_count
            solution = solutions + case * node_count
            product += adjoint[i] * solution[j]
            product += adjoint[j] * solution[i]
        product *= 0.5 if i == j else 1.0
        for index in range(row_starts[entry], row_starts[entry + 1]):
            gradient[columns[index]] -= product * weights[index]
    for index in range(field_size):
        for lane in range(lane_count):
            offset = min(lane, last_row) * field_size + index
            gradient_values[offset] = scratch_values[index * lane_count + lane]


@compile_kernel
def factorize_matrix(
    layout: FactorLayout,
    entries: MatrixEntries,
    field: FloatArray,
    factor: FloatArray,
    scratch: FloatArray,
) -> None:
    """Fill `factor` for a single `field`. `scratch` holds one value for each free node."""
    lanes = (0,)
    compute_factor(
        layout,
        entries,
        as_vector_pointer(field, lanes),
        as_vector_pointer(factor, lanes),
        as_vector_pointer(scratch, lanes),
    )


@compile_kernel
def advance_group(
    layout: FactorLayout,
    factor: FloatArray,
    free_nodes: IndexArray,
    step_count: int,
    initial_states: FloatArray,
    final_states: FloatArray,
    scratch: FloatArray,
    lanes: Lanes,
) -> None:
    """Fill `final_states` at `free_nodes` by `step_count` steps of the scheme in `time_stepping`.

    All lanes share the one-lane `factor`. `scratch` holds two vectors for each free node.
    """
    lane_count = len(lanes)
    last_row = len(initial_states) - 1
    free_count = len(free_nodes)
    scratch_values = as_pointer(scratch)
    state = as_vector_pointer(scratch, lanes)
    stage = state + free_count
    shared_factor = as_vector_pointer(factor, (0,))
    for node in range(free_count):
        for lane in range(lane_count):
            row = min(lane, last_row)
            scratch_values[node * lane_count + lane] = initial_states[row, free_nodes[node]]
    for _ in range(step_count):
        for node in range(free_count):
            stage[node] = state[node]
        solve_in_place(layout, shared_factor, stage)
        for node in range(free_count):
            state[node] = stage[node] + (stage[node] - state[node]) * _SQRT_2
        solve_in_place(layout, shared_factor, state)
    for node in range(free_count):
        for lane in range(lane_count):
            row = min(lane, last_row)
            final_states[row, free_nodes[node]] = scratch_values[node * lane_count + lane]
