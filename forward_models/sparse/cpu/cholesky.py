"""Supernodal Cholesky factorization and triangular solves, with one matrix in each SIMD lane.

The module `symbolic` describes the storage layout. The factor stores the reciprocals of its
diagonal entries. Arguments of type ``Any`` are vectors and pointers of `backends.simd`.
"""

from typing import Any, NamedTuple

from ...backends.simd import (
    as_pointer,
    broadcast_scalar,
    compute_inverse_sqrt,
    register_subroutine,
    subtract_tile_product,
)
from ..system import FloatArray
from .symbolic import TILE_AREA, TILE_SIZE, FactorLayout, Int32Array

# A pivot that cancels to this fraction of its diagonal entry is dominated by rounding error.
MIN_RELATIVE_PIVOT = 1e-12


class CsrMatrix(NamedTuple):
    """A matrix in compressed sparse row form."""

    row_starts: Int32Array
    columns: Int32Array
    values: FloatArray


class MatrixEntries(NamedTuple):
    """The lower triangle of the matrix in column-major order, with each column's diagonal first.

    Entry e has the value ``constants[e] + (weights @ field)[e]``, and the offset ``offsets[e]`` in
    the factor. Each entry from ``column_starts[-1]`` on couples a fixed node (its row) to a free
    node (its column).
    """

    column_starts: Int32Array
    rows: Int32Array
    columns: Int32Array
    offsets: Int32Array
    constants: FloatArray
    weights: CsrMatrix


@register_subroutine
def add_row_product(
    total: Any, row_starts: Any, columns: Any, values: Any, row: int, vector: Any
) -> Any:
    """``total + matrix[row] @ vector``, for the CSR matrix (row_starts, columns, values)."""
    for index in range(row_starts[row], row_starts[row + 1]):
        total += vector[columns[index]] * values[index]
    return total


@register_subroutine
def compute_factor(
    layout: FactorLayout, entries: MatrixEntries, field: Any, factor: Any, min_pivots: Any
) -> None:
    """Assemble and factorize the matrix for `field`. A lane that is not positive definite gets NaN.

    `min_pivots` is scratch space of one vector for each free node.
    """
    pivot_starts = as_pointer(layout.pivot_starts)
    panel_starts = as_pointer(layout.panel_starts)
    update_targets = as_pointer(layout.update_targets)
    offsets = as_pointer(entries.offsets)
    column_starts = as_pointer(entries.column_starts)
    constants = as_pointer(entries.constants)
    weight_starts = as_pointer(entries.weights.row_starts)
    field_indices = as_pointer(entries.weights.columns)
    weights = as_pointer(entries.weights.values)
    for index in range(TILE_AREA):
        factor[index] = 0.0
    tile_offset = 0
    for supernode in range(len(layout.pivot_starts) - 1):
        for order_index in range(
            layout.assembly_starts[supernode], layout.assembly_starts[supernode + 1]
        ):
            ancestor = layout.assembly_order[order_index]
            first_pivot = pivot_starts[ancestor]
            stop_pivot = pivot_starts[ancestor + 1]
            for index in range(panel_starts[ancestor], panel_starts[ancestor + 1]):
                factor[index] = 0.0
            for entry in range(column_starts[first_pivot], column_starts[stop_pivot]):
                value = broadcast_scalar(field, constants[entry])
                value = add_row_product(value, weight_starts, field_indices, weights, entry, field)
                factor[offsets[entry]] = value
            for node in range(first_pivot, stop_pivot):
                min_pivots[node] = factor[offsets[column_starts[node]]] * MIN_RELATIVE_PIVOT

        panel = factor + panel_starts[supernode]
        pivot_count = pivot_starts[supernode + 1] - pivot_starts[supernode]
        height = pivot_count + layout.border_starts[supernode + 1] - layout.border_starts[supernode]
        column = 0
        while column < height:
            if column > 0:
                inner_size = min(column, pivot_count)
                columns = _get_tile_rows(panel, column, pivot_count, height)
                for row in range(column, height, TILE_SIZE):
                    rows = _get_tile_rows(panel, row, pivot_count, height)
                    subtract_tile_product(
                        factor, update_targets, tile_offset, rows, columns, inner_size
                    )
                    tile_offset += TILE_AREA
            if column < pivot_count:
                panel_min_pivots = min_pivots + pivot_starts[supernode]
                _eliminate_columns(panel, column, pivot_count, height, panel_min_pivots)
                column = min(column + TILE_SIZE, pivot_count)
            else:
                column += TILE_SIZE


@register_subroutine
def _get_tile_rows(
    panel: Any, row: int, pivot_count: int, height: int
) -> tuple[Any, Any, Any, Any]:
    """Pointers to rows ``row:row + 4`` of `panel`, with the indices clamped to ``height - 1``."""
    triangle_row_count = min(row, pivot_count)
    triangle_size = triangle_row_count * (triangle_row_count + 1) >> 1
    offset = triangle_size + (row - triangle_row_count) * pivot_count
    row0 = panel + offset
    row1 = row0 + (min(row + 1, pivot_count) if row + 1 < height else 0)
    row2 = row1 + (min(row + 2, pivot_count) if row + 2 < height else 0)
    row3 = row2 + (min(row + 3, pivot_count) if row + 3 < height else 0)
    return row0, row1, row2, row3


@register_subroutine
def _eliminate_columns(
    panel: Any, column: int, pivot_count: int, height: int, min_pivots: Any
) -> None:
    """Factorize up to four columns from `column` on, which have received all earlier updates.

    ``lij`` is entry (i, j) of the diagonal tile's factor, or its reciprocal if i = j.
    """
    column_count = min(TILE_SIZE, pivot_count - column)
    row0, row1, row2, row3 = _get_tile_rows(panel + column, column, pivot_count, height)
    l00 = row0[0] = compute_inverse_sqrt(row0[0], min_pivots[column])
    l10 = l11 = l20 = l21 = l22 = l30 = l31 = l32 = l33 = l00
    row = row0
    if column_count > 1:
        l10 = row1[0] = row1[0] * l00
        l11 = row1[1] = compute_inverse_sqrt(row1[1] - l10 * l10, min_pivots[column + 1])
        row = row1
    if column_count > 2:
        l20 = row2[0] = row2[0] * l00
        l21 = row2[1] = (row2[1] - l20 * l10) * l11
        pivot = row2[2] - l20 * l20 - l21 * l21
        l22 = row2[2] = compute_inverse_sqrt(pivot, min_pivots[column + 2])
        row = row2
    if column_count > 3:
        l30 = row3[0] = row3[0] * l00
        l31 = row3[1] = (row3[1] - l30 * l10) * l11
        l32 = row3[2] = (row3[2] - l30 * l20 - l31 * l21) * l22
        pivot = row3[3] - l30 * l30 - l31 * l31 - l32 * l32
        l33 = row3[3] = compute_inverse_sqrt(pivot, min_pivots[column + 3])
        row = row3
    for row_index in range(column + column_count, height):
        row = row + min(row_index, pivot_count)
        x0 = row[0] = row[0] * l00
        if column_count > 1:
            x1 = row[1] = (row[1] - x0 * l10) * l11
            if column_count > 2:
                x2 = row[2] = (row[2] - x0 * l20 - x1 * l21) * l22
                if column_count > 3:
                    row[3] = (row[3] - x0 * l30 - x1 * l31 - x2 * l32) * l33


@register_subroutine
def solve_in_place(layout: FactorLayout, factor: Any, x: Any) -> None:
    """Overwrite `x` with the solution u of L L' u = x. A one-lane `factor` is broadcast."""
    pivot_starts = as_pointer(layout.pivot_starts)
    panel_starts = as_pointer(layout.panel_starts)
    border_starts = as_pointer(layout.border_starts)
    border = as_pointer(layout.border_nodes)
    supernode_count = len(layout.pivot_starts) - 1

    # Forward substitution. Both passes unroll the border by four rows.
    for supernode in range(supernode_count):
        x_pivots = x + pivot_starts[supernode]
        pivot_count = pivot_starts[supernode + 1] - pivot_starts[supernode]
        row = factor + panel_starts[supernode]
        for i in range(pivot_count):
            total = x_pivots[i]
            for j in range(i):
                total -= row[j] * x_pivots[j]
            x_pivots[i] = total * row[i]
            row = row + (i + 1)
        i = border_starts[supernode] + 0  # The addition promotes int32 to the type of a loop index.
        border_stop = border_starts[supernode + 1]
        while i + 4 <= border_stop:
            x0, x1, x2, x3 = x[border[i]], x[border[i + 1]], x[border[i + 2]], x[border[i + 3]]
            for j in range(pivot_count):
                x0 -= row[j] * x_pivots[j]
                x1 -= row[j + pivot_count] * x_pivots[j]
                x2 -= row[j + 2 * pivot_count] * x_pivots[j]
                x3 -= row[j + 3 * pivot_count] * x_pivots[j]
            x[border[i]], x[border[i + 1]], x[border[i + 2]], x[border[i + 3]] = x0, x1, x2, x3
            row = row + 4 * pivot_count
            i += 4
        for border_index in range(i, border_stop):
            total = x[border[border_index]]
            for j in range(pivot_count):
                total -= row[j] * x_pivots[j]
            x[border[border_index]] = total
            row = row + pivot_count

    # Backward substitution.
    for supernode in range(supernode_count - 1, -1, -1):
        x_pivots = x + pivot_starts[supernode]
        pivot_count = pivot_starts[supernode + 1] - pivot_starts[supernode]
        row = factor + panel_starts[supernode + 1]
        i = border_starts[supernode + 1] + 0
        border_start = border_starts[supernode]
        while i - 4 >= border_start:
            i -= 4
            row = row + -4 * pivot_count
            x0, x1, x2, x3 = x[border[i]], x[border[i + 1]], x[border[i + 2]], x[border[i + 3]]
            for j in range(pivot_count):
                total = x_pivots[j] - row[j] * x0 - row[j + pivot_count] * x1
                x_pivots[j] = total - row[j + 2 * pivot_count] * x2 - row[j + 3 * pivot_count] * x3
        for border_index in range(i - 1, border_start - 1, -1):
            row = row + -pivot_count
            x0 = x[border[border_index]]
            for j in range(pivot_count):
                x_pivots[j] -= row[j] * x0
        for i in range(pivot_count - 1, -1, -1):
            row = row + -(i + 1)
            x0 = x_pivots[i] = x_pivots[i] * row[i]
            for j in range(i):
                x_pivots[j] -= row[j] * x0
