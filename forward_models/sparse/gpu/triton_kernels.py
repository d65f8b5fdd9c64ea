"""The functions of `torch_kernels` as Triton kernels. Importing this module requires Triton.

One program processes one front of one field, and reads no memory that the same launch writes, so
there are no barriers and no atomics. Padding is masked, and is neither read nor written. An update
matrix is stored as its packed upper triangle, in row-major order. Sizes are run-time arguments, so
a few compilations cover every mesh and batch size. Arguments are named as in `Level`.

Triton distributes a warp's threads along the first axis of a gathered tile. Such tiles are
therefore held transposed, with the contiguous index first.
"""

# Triton interprets annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tuning import GATHER_BLOCK_SIZE, GATHER_ROW_COUNT, PAIR_BLOCK_SIZE, TRITON_LAUNCH_CONFIGS
from .symbolic import Level


def gather_sums(indices: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """As `torch_kernels.gather_sums`."""
    term_count, output_size = indices.shape
    row_count, input_size = vectors.shape
    sums = vectors.new_empty(row_count, output_size)
    _launch_kernel(
        _gather_sums,
        triton.cdiv(output_size, GATHER_BLOCK_SIZE) * triton.cdiv(row_count, GATHER_ROW_COUNT),
        (indices, weights, vectors, sums, term_count, output_size, row_count, input_size),
        {"BLOCK_SIZE": GATHER_BLOCK_SIZE, "BLOCK_ROWS": GATHER_ROW_COUNT},
    )
    return sums


def compute_pair_products(rows: Tensor, columns: Tensor, u: Tensor, z: Tensor) -> Tensor:
    """As `torch_kernels.compute_pair_products`."""
    entry_count = len(rows)
    products = u.new_empty(len(u), entry_count)
    _launch_kernel(
        _compute_pair_products,
        triton.cdiv(entry_count, PAIR_BLOCK_SIZE) * len(u),
        (rows, columns, u, z, products, entry_count, *u.shape[1:]),
        {"BLOCK_SIZE": PAIR_BLOCK_SIZE},
    )
    return products


def eliminate_pivots(level: Level, values: Tensor, child_updates: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch_kernels.eliminate_pivots`, with packed update matrices."""
    row_count, value_count = values.shape
    panels = values.new_empty(row_count, level.front_count, level.pivot_count, level.front_size)
    updates = values.new_empty(row_count, level.front_count, _count_triangle(level.border_size))
    # A triangle of width w has n = w (w + 1) / 2 entries, so w^2 <= 2 n < (w + 1)^2.
    child_border_size = math.isqrt(2 * child_updates.shape[2])
    shared_arguments = (
        panels,
        *_get_level_arguments(level),
        *_get_child_arguments(level, child_updates, child_border_size),
    )
    _launch_kernel(
        _compute_panels,
        row_count * level.front_count,
        (level.entries, values, value_count, *shared_arguments),
        _get_launch_config("eliminate", level),
    )
    config = _get_launch_config("update", level)
    tile_count = _count_triangle(triton.cdiv(level.border_size, config["TILE_SIZE"]))
    program_count = row_count * level.front_count * tile_count
    _launch_kernel(_compute_updates, program_count, (updates, *shared_arguments), config)
    return panels, updates


def solve_forward(
    level: Level, panels: Tensor, loads: Tensor, intermediate: Tensor, child_updates: Tensor
) -> Tensor:
    """As `torch_kernels.solve_forward`."""
    row_count, case_count, vector_size = loads.shape
    updates = loads.new_empty(row_count * case_count, level.front_count, level.border_size)
    arguments = (
        *(level.nodes, loads, intermediate, updates, case_count, vector_size, panels),
        *_get_level_arguments(level),
        *_get_child_arguments(level, child_updates, child_updates.shape[2]),
    )
    program_count = row_count * case_count * level.front_count
    _launch_kernel(_solve_forward, program_count, arguments, _get_launch_config("forward", level))
    return updates


def solve_backward(level: Level, panels: Tensor, intermediate: Tensor, solution: Tensor) -> None:
    """As `torch_kernels.solve_backward`."""
    row_count, case_count, vector_size = solution.shape
    arguments = (
        *(level.nodes, intermediate, solution, case_count, vector_size, panels),
        *_get_level_arguments(level),
    )
    program_count = row_count * case_count * level.front_count
    _launch_kernel(_solve_backward, program_count, arguments, _get_launch_config("backward", level))


def _get_level_arguments(level: Level) -> tuple[Tensor, int, int, int]:
    return level.sizes, level.front_count, level.pivot_count, level.border_size


def _get_child_arguments(
    level: Level, child_updates: Tensor, child_border_size: int
) -> tuple[Tensor | int, ...]:
    child_count = level.children.shape[1]
    stride = child_updates.shape[1:].numel()
    return (
        level.children,
        level.child_indices,
        child_count,
        child_updates,
        stride,
        child_border_size,
    )


def _count_triangle(width: int) -> int:
    """The number of entries in a triangle of `width` columns, with its diagonal."""
    return width * (width + 1) // 2


def _get_launch_config(kernel_name: str, level: Level) -> dict[str, int]:
    configs = TRITON_LAUNCH_CONFIGS[kernel_name]
    max_pivots = min(size for size in configs if size >= level.pivot_count)
    tile_size, warp_count, max_registers = configs[max_pivots]
    return {
        "MAX_PIVOTS": max_pivots,
        "TILE_SIZE": tile_size,
        "num_warps": warp_count,
        "maxnreg": max_registers,
    }


def _launch_kernel(
    kernel: Any, program_count: int, arguments: tuple[Any, ...], config: dict[str, int]
) -> None:
    if program_count:
        # Triton launches on the current device, regardless of the tensors' device.
        with torch.cuda.device_of(arguments[0]):
            kernel[(program_count,)](*arguments, **config, num_stages=1)


def _compile_unspecialized(function: Callable[..., None]) -> Any:
    """`triton.jit` without a recompilation for each alignment of the lowercase arguments."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def _split_program_id(inner_count):
    """``divmod(program id, inner_count)``. The quotient is int64, so offsets cannot overflow."""
    return (tl.program_id(0) // inner_count).to(tl.int64), tl.program_id(0) % inner_count


@triton.jit
def _get_packed_offset(row, column, width):
    """The offset of the entry with ``row <= column`` in a packed upper triangle of `width`.

    With ``row == column == width``, it is the size of the triangle.
    """
    return (row * (2 * width - row - 1) >> 1) + column


@triton.jit
def _add_child_matrices(
    total, rows, columns, row_mask, column_mask,
    front, front_size, children, child_indices, child_count, child_updates, child_border_size,
):  # fmt: skip
    """Extend-add: `total` plus the children's updates at the local indices `rows` by `columns`."""
    update_size = _get_packed_offset(child_border_size, child_border_size, child_border_size)
    # The loop is unrolled by two, so that the latencies of the loads overlap.
    for pair in range(front * child_count, (front + 1) * child_count, 2):
        for member in tl.static_range(2):
            update = child_updates + tl.load(children + pair + member).to(tl.int64) * update_size
            indices = child_indices + (pair + member) * front_size
            i = tl.load(indices + rows, row_mask, other=-1)[:, None]
            j = tl.load(indices + columns, column_mask, other=-1)[None, :]
            offset = tl.where(
                i < j,
                _get_packed_offset(i, j, child_border_size),
                _get_packed_offset(j, i, child_border_size),
            )
            total += tl.load(update + offset, (i >= 0) & (j >= 0), other=0.0)
    return total


@triton.jit
def _add_child_vectors(
    total, local_indices, mask,
    front, front_size, children, child_indices, child_count, child_updates, child_border_size,
):  # fmt: skip
    """`total` plus the children's update vectors at `local_indices` of `front`."""
    for pair in range(front * child_count, (front + 1) * child_count, 2):
        for member in tl.static_range(2):
            update = child_updates + tl.load(children + pair + member) * child_border_size
            indices = child_indices + (pair + member) * front_size + local_indices
            total += _gather_values(update, indices, mask)
    return total


@triton.jit
def _gather_values(values, index_pointers, mask):
    """``values[index]`` for each loaded index; zero where it is masked or negative."""
    index = tl.load(index_pointers, mask, other=-1)
    return tl.load(values + index, index >= 0, other=0.0)


@triton.jit
def _invert_factor(block, size, MAX_PIVOTS: tl.constexpr):
    """inv(L)', where L L' is the leading `size` rows and columns of `block`; zero elsewhere.

    Gauss-Jordan steps keep the block symmetric. Just before step j, its column j holds the Schur
    complement on and below the diagonal, and a multiple of column j of inv(L)' above it.
    """
    index = tl.arange(0, MAX_PIVOTS)
    rows = index[:, None]
    columns = index[None, :]
    inverse = tl.zeros_like(block)
    for j in range(size):
        column = tl.sum(tl.where(columns == j, block, 0.0), 1)
        pivot = tl.sum(tl.where(index == j, column, 0.0), 0)
        # The second term is NaN for an infinite pivot, which would otherwise give a zero column.
        column = tl.where(index == j, 1.0, column) * (tl.rsqrt(pivot) + 0.0 * pivot)
        inverse = tl.where(columns == j, column[:, None], inverse)
        block = tl.where((rows == j) | (columns == j), 0.0, block)
        block -= column[:, None] * column[None, :]
    return tl.where(rows <= columns, inverse, 0.0)


@triton.jit
def _multiply_tiles(left, right):
    return tl.dot(left, right, input_precision="ieee", out_dtype=tl.float64)


@_compile_unspecialized
def _compute_panels(
    entries, values, value_count, panels, sizes, front_count, pivot_count, border_size,
    children, child_indices, child_count, child_updates, child_stride, child_border_size,
    MAX_PIVOTS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    """Each program stores the panel [inv(L), W] of one front."""
    row, front = _split_program_id(front_count)
    front_size = pivot_count + border_size
    actual_pivot_count = tl.load(sizes + 2 * front)
    actual_border_size = tl.load(sizes + 2 * front + 1)
    values += row * value_count
    child_updates += row * child_stride
    entries += front * pivot_count * front_size
    panels += (row * front_count + front) * pivot_count * front_size
    pivots = tl.arange(0, MAX_PIVOTS)
    pivot_mask = pivots < actual_pivot_count
    row_offsets = pivots[None, :] * front_size

    block_mask = pivot_mask[:, None] & pivot_mask[None, :]
    block_offsets = row_offsets + pivots[:, None]
    block = _gather_values(values, entries + block_offsets, block_mask)
    block = _add_child_matrices(
        block, pivots, pivots, pivot_mask, pivot_mask,
        front, front_size, children, child_indices, child_count, child_updates, child_border_size,
    )  # fmt: skip
    inverse = _invert_factor(block, actual_pivot_count, MAX_PIVOTS)
    tl.store(panels + block_offsets, inverse, block_mask)
    for start in range(pivot_count, pivot_count + actual_border_size, TILE_SIZE):
        border = start + tl.arange(0, TILE_SIZE)
        border_mask = border < pivot_count + actual_border_size
        tile_mask = border_mask[:, None] & pivot_mask[None, :]
        tile_offsets = row_offsets + border[:, None]
        tile = _gather_values(values, entries + tile_offsets, tile_mask)
        tile = _add_child_matrices(
            tile, border, pivots, border_mask, pivot_mask, front, front_size,
            children, child_indices, child_count, child_updates, child_border_size,
        )  # fmt: skip
        tl.store(panels + tile_offsets, _multiply_tiles(tile, inverse), tile_mask)


@_compile_unspecialized
def _compute_updates(
    updates, panels, sizes, front_count, pivot_count, border_size,
    children, child_indices, child_count, child_updates, child_stride, child_border_size,
    MAX_PIVOTS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    """Each program stores one tile of the upper triangle of C - W' W."""
    tiles_per_side = tl.cdiv(border_size, TILE_SIZE)
    tile_count = _get_packed_offset(tiles_per_side, tiles_per_side, tiles_per_side)
    row, level_tile = _split_program_id(front_count * tile_count)
    front = level_tile // tile_count
    tile = level_tile % tile_count
    # Pairing long rows of tiles with short ones folds the triangle into a rectangle.
    pair = tile // (tiles_per_side + 1)
    index_in_pair = tile % (tiles_per_side + 1)
    is_in_long_row = index_in_pair < tiles_per_side - pair
    tile_row = tl.where(is_in_long_row, pair, tiles_per_side - 1 - pair)
    tile_column = tl.where(is_in_long_row, pair + index_in_pair, index_in_pair - 1)
    front_size = pivot_count + border_size
    actual_pivot_count = tl.load(sizes + 2 * front)
    actual_border_size = tl.load(sizes + 2 * front + 1)
    if tile_column * TILE_SIZE < actual_border_size:
        child_updates += row * child_stride
        update_size = _get_packed_offset(border_size, border_size, border_size)
        updates += (row * front_count + front) * update_size
        panels += (row * front_count + front) * pivot_count * front_size + pivot_count
        pivots = tl.arange(0, MAX_PIVOTS)
        i = tile_column * TILE_SIZE + tl.arange(0, TILE_SIZE)
        j = tile_row * TILE_SIZE + tl.arange(0, TILE_SIZE)
        pivot_mask = pivots < actual_pivot_count
        i_mask = i < actual_border_size
        j_mask = j < actual_border_size
        left_pointers = panels + pivots[None, :] * front_size + i[:, None]
        left = tl.load(left_pointers, i_mask[:, None] & pivot_mask, 0.0)
        right_pointers = panels + pivots[:, None] * front_size + j[None, :]
        right = tl.load(right_pointers, pivot_mask[:, None] & j_mask, 0.0)
        product = _multiply_tiles(left, right)
        total = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float64)
        total = _add_child_matrices(
            total, pivot_count + i, pivot_count + j, i_mask, j_mask, front, front_size,
            children, child_indices, child_count, child_updates, child_border_size,
        )  # fmt: skip
        offsets = _get_packed_offset(j[None, :], i[:, None], border_size)
        tl.store(updates + offsets, total - product, i_mask[:, None] & (j[None, :] <= i[:, None]))


@_compile_unspecialized
def _solve_forward(
    nodes, loads, intermediate, updates, case_count, vector_size,
    panels, sizes, front_count, pivot_count, border_size,
    children, child_indices, child_count, child_updates, child_stride, child_border_size,
    MAX_PIVOTS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    vector, front = _split_program_id(front_count)
    front_size = pivot_count + border_size
    actual_pivot_count = tl.load(sizes + 2 * front)
    actual_border_size = tl.load(sizes + 2 * front + 1)
    child_updates += vector * child_stride
    updates += (vector * front_count + front) * border_size - pivot_count
    panels += (_get_batch_row(vector, case_count) * front_count + front) * pivot_count * front_size
    pivots = tl.arange(0, MAX_PIVOTS)
    pivot_mask = pivots < actual_pivot_count
    panel_rows = panels + pivots[:, None] * front_size

    inverse = _load_inverse(panel_rows, pivots, pivot_mask)
    offsets = vector * vector_size + tl.load(
        nodes + front * front_size + pivots, pivot_mask, other=0
    )
    pivot_loads = _add_child_vectors(
        tl.load(loads + offsets, pivot_mask, other=0.0), pivots, pivot_mask,
        front, front_size, children, child_indices, child_count, child_updates, child_border_size,
    )  # fmt: skip
    pivot_values = tl.sum(inverse * pivot_loads[None, :], 1)
    tl.store(intermediate + offsets, pivot_values, pivot_mask)
    for start in range(pivot_count, pivot_count + actual_border_size, TILE_SIZE):
        border = start + tl.arange(0, TILE_SIZE)
        border_mask = border < pivot_count + actual_border_size
        coupling = _load_coupling(panel_rows, border, pivot_mask, border_mask)
        border_loads = _add_child_vectors(
            tl.zeros((TILE_SIZE,), tl.float64), border, border_mask, front, front_size,
            children, child_indices, child_count, child_updates, child_border_size,
        )  # fmt: skip
        update = border_loads - tl.sum(coupling * pivot_values[:, None], 0)
        tl.store(updates + border, update, border_mask)


@_compile_unspecialized
def _solve_backward(
    nodes, intermediate, solution, case_count, vector_size,
    panels, sizes, front_count, pivot_count, border_size,
    MAX_PIVOTS: tl.constexpr, TILE_SIZE: tl.constexpr,
):  # fmt: skip
    vector, front = _split_program_id(front_count)
    front_size = pivot_count + border_size
    actual_pivot_count = tl.load(sizes + 2 * front)
    actual_border_size = tl.load(sizes + 2 * front + 1)
    nodes += front * front_size
    solution += vector * vector_size
    panels += (_get_batch_row(vector, case_count) * front_count + front) * pivot_count * front_size
    pivots = tl.arange(0, MAX_PIVOTS)
    pivot_mask = pivots < actual_pivot_count
    panel_rows = panels + pivots[:, None] * front_size

    inverse = _load_inverse(panel_rows, pivots, pivot_mask)
    # A reduction across threads is slow, so it runs once, after the loop.
    partial_sums = tl.zeros((MAX_PIVOTS, TILE_SIZE), tl.float64)
    for start in range(pivot_count, pivot_count + actual_border_size, TILE_SIZE):
        border = start + tl.arange(0, TILE_SIZE)
        border_mask = border < pivot_count + actual_border_size
        coupling = _load_coupling(panel_rows, border, pivot_mask, border_mask)
        partial_sums += coupling * _gather_values(solution, nodes + border, border_mask)[None, :]
    border_terms = tl.sum(partial_sums, 1)
    pivot_nodes = tl.load(nodes + pivots, pivot_mask, other=0)
    pivot_values = tl.load(intermediate + vector * vector_size + pivot_nodes, pivot_mask, other=0.0)
    residual = pivot_values - border_terms
    tl.store(solution + pivot_nodes, tl.sum(inverse * residual[:, None], 0), pivot_mask)


@triton.jit
def _get_batch_row(vector, case_count):
    # A 64-bit division would cost as much as a small front.
    return (vector.to(tl.int32) // case_count).to(tl.int64)


@triton.jit
def _load_inverse(panel_rows, pivots, pivot_mask):
    lower_mask = pivot_mask[:, None] & (pivots[None, :] <= pivots[:, None])
    return tl.load(panel_rows + pivots[None, :], lower_mask, other=0.0)


@triton.jit
def _load_coupling(panel_rows, border, pivot_mask, border_mask):
    mask = pivot_mask[:, None] & border_mask[None, :]
    return tl.load(panel_rows + border[None, :], mask, other=0.0)


@_compile_unspecialized
def _gather_sums(
    indices, weights, vectors, sums, term_count, output_size, row_count, input_size,
    BLOCK_SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    row_block, block = _split_program_id(tl.cdiv(output_size, BLOCK_SIZE))
    row = (row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :]
    i = (block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE))[:, None]
    mask = (row < row_count) & (i < output_size)
    total = tl.zeros((BLOCK_SIZE, BLOCK_ROWS), tl.float64)
    for term in range(term_count):
        index = tl.load(indices + term * output_size + i, i < output_size, other=0)
        weight = tl.load(weights + term * output_size + i, i < output_size, other=0.0)
        total += weight * tl.load(vectors + row * input_size + index, mask, other=0.0)
    tl.store(sums + row * output_size + i, total, mask)


@_compile_unspecialized
def _compute_pair_products(
    rows, columns, u, z, products, entry_count, case_count, vector_size, BLOCK_SIZE: tl.constexpr
):
    row, block = _split_program_id(tl.cdiv(entry_count, BLOCK_SIZE))
    entry = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    i = tl.load(rows + entry, entry < entry_count, other=0)
    j = tl.load(columns + entry, entry < entry_count, other=0)
    total = tl.zeros((BLOCK_SIZE,), tl.float64)
    for case in range(case_count):
        start = (row * case_count + case) * vector_size
        total += tl.load(z + start + i) * tl.load(u + start + j)
        total += tl.load(z + start + j) * tl.load(u + start + i)
    tl.store(products + row * entry_count + entry, total, entry < entry_count)
