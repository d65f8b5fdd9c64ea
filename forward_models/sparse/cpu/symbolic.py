"""Symbolic factorization: the offset of every entry of the Cholesky factor, computed once.

A supernode with p pivots and b border nodes has a panel of p + b rows in row-major order: the lower
triangle of the pivot block, then b full rows of p entries. Its updates are computed in square tiles
and subtracted directly from their targets, so no frontal matrix is formed.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ordering import Dissection
from ..system import IndexArray

Int32Array = NDArray[np.int32]

# The kernels in `cholesky` are unrolled for this size.
TILE_SIZE = 4
# The factor starts with this many dummy slots, which are the targets of a tile's unused entries.
TILE_AREA = TILE_SIZE * TILE_SIZE
_MAX_UPDATE_COUNT = 400_000_000


class FactorLayout(NamedTuple):
    """The index arrays that the numerical kernels read.

    Attributes:
        pivot_starts: Each supernode's first pivot, followed by the number of free nodes.
        panel_starts: The offset of each supernode's panel in the factor, followed by its size.
        border_starts, border_nodes: Each supernode's border nodes, in CSR form.
        update_targets: For each entry of each tile, in execution order, its offset in the factor.
        assembly_starts, assembly_order: In CSR form, the panels to assemble just before each
            supernode is eliminated, when they receive their first update. A panel that was
            assembled earlier would be evicted from the cache by then.
    """

    pivot_starts: Int32Array
    panel_starts: Int32Array
    border_starts: Int32Array
    border_nodes: Int32Array
    update_targets: Int32Array
    assembly_starts: Int32Array
    assembly_order: Int32Array


class SymbolicAnalysis:
    """The `layout` of the factor for a dissection, and the offset of any entry in the factor."""

    def __init__(self, dissection: Dissection) -> None:
        self._pivot_starts = dissection.starts
        self._borders = dissection.borders
        self._node_count = self._pivot_starts[-1]
        self._pivot_counts = np.diff(self._pivot_starts)
        self._border_sizes = np.diff(self._borders.indptr).astype(np.int64)
        panel_heights = self._pivot_counts + self._border_sizes
        if (panel_heights**2).sum() // 2 > _MAX_UPDATE_COUNT:
            raise ValueError(
                f"Factorising this mesh of {self._node_count:,} free nodes would take more than "
                f"{_MAX_UPDATE_COUNT:,} updates. Use a coarser mesh, and one whose cells do not "
                "overlap."
            )
        supernodes = np.arange(len(self._pivot_counts))
        panel_sizes = _compute_row_offsets(panel_heights, self._pivot_counts)
        self._panel_starts = TILE_AREA + np.concatenate([[0], np.cumsum(panel_sizes)])
        self._supernode_of_node = np.repeat(supernodes, self._pivot_counts)
        border_supernodes = np.repeat(supernodes, self._border_sizes)
        self._border_keys = border_supernodes * self._node_count + self._borders.indices
        assembly_order = np.argsort(dissection.first_descendants, kind="stable")
        assembly_starts = np.searchsorted(
            dissection.first_descendants[assembly_order], np.arange(len(supernodes) + 1)
        )
        arrays = (
            self._pivot_starts,
            self._panel_starts,
            self._borders.indptr,
            self._borders.indices,
            self._compute_update_targets(),
            assembly_starts,
            assembly_order,
        )
        self.layout = FactorLayout(*(np.ascontiguousarray(array, np.int32) for array in arrays))

    def find_offsets(self, rows: IndexArray, columns: IndexArray) -> IndexArray:
        """The offsets in the factor of entries of its pattern, with ``rows >= columns``."""
        supernodes = self._supernode_of_node[columns]
        first_pivots = self._pivot_starts[supernodes]
        pivot_counts = self._pivot_counts[supernodes]
        border_rows = np.searchsorted(self._border_keys, supernodes * self._node_count + rows)
        border_rows += pivot_counts - self._borders.indptr[supernodes]
        panel_rows = np.where(rows < first_pivots + pivot_counts, rows - first_pivots, border_rows)
        row_offsets = _compute_row_offsets(panel_rows, pivot_counts)
        return self._panel_starts[supernodes] + row_offsets + columns - first_pivots

    def _compute_update_targets(self) -> Int32Array:
        """`FactorLayout.update_targets`, vectorized over the supernodes of equal panel shape."""
        shapes, shape_indices = np.unique(
            np.c_[self._pivot_counts, self._border_sizes], axis=0, return_inverse=True
        )
        shape_indices = shape_indices.ravel()
        list_tile_entries = cache(_list_tile_entries)
        counts = np.array([len(list_tile_entries(*shape)[0]) for shape in shapes])[shape_indices]
        starts = np.cumsum(counts) - counts
        targets = np.tile(np.arange(TILE_AREA, dtype=np.int32), counts.sum() // TILE_AREA)
        for shape_index, (pivot_count, border_size) in enumerate(shapes):
            rows, columns, is_used = list_tile_entries(pivot_count, border_size)
            supernodes = np.flatnonzero(shape_indices == shape_index)[:, None]
            pivots = self._pivot_starts[supernodes] + np.arange(pivot_count)
            border = self._borders.indices[
                self._borders.indptr[supernodes] + np.arange(border_size)
            ]
            nodes = np.hstack([pivots, border])
            targets[starts[supernodes] + np.flatnonzero(is_used)] = self.find_offsets(
                nodes[:, rows[is_used]], nodes[:, columns[is_used]]
            )
        return targets


def _compute_row_offsets(rows: IndexArray, pivot_counts: IndexArray) -> IndexArray:
    """The offset of each of `rows` within a panel of `pivot_counts` columns."""
    triangle_rows = np.minimum(rows, pivot_counts)
    return triangle_rows * (triangle_rows + 1) // 2 + (rows - triangle_rows) * pivot_counts


def _list_tile_entries(
    pivot_count: int, border_size: int
) -> tuple[Int32Array, Int32Array, NDArray[np.bool_]]:
    """For each entry of one supernode's tiles: its row, its column and whether it is updated."""
    height = pivot_count + border_size
    column_starts = np.r_[TILE_SIZE:pivot_count:TILE_SIZE, pivot_count:height:TILE_SIZE]
    column_starts = column_starts.astype(np.int32)[:, None]
    row_starts = column_starts + np.arange(0, height, TILE_SIZE, dtype=np.int32)
    is_in_panel = row_starts < height
    tile_rows = row_starts[is_in_panel][:, None]
    tile_columns = np.broadcast_to(column_starts, row_starts.shape)[is_in_panel][:, None]
    row_in_tile, column_in_tile = np.divmod(np.arange(TILE_AREA, dtype=np.int32), TILE_SIZE)
    rows = tile_rows + row_in_tile
    columns = tile_columns + column_in_tile
    # The last tile of pivot columns must not extend into the border's first tile.
    is_in_own_block = (columns < pivot_count) | (tile_columns >= pivot_count)
    is_used = (columns <= rows) & (rows < height) & is_in_own_block
    return rows.ravel(), columns.ravel(), is_used.ravel()
