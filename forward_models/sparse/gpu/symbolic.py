"""Symbolic analysis of the multifrontal factorization: the assembly tree, as levels of fronts.

A front is a dense symmetric matrix over a set of pivots and their border nodes. It is the sum of
the matrix's entries in the pivots' rows and of the update matrices of its children, which are all
in the previous level. Eliminating the pivots gives an update matrix on the border, for the parent.
The fronts of a level are independent, so one launch processes them all, for every row of a batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..ordering import Dissection
from ..system import IndexArray
from ..tuning import MAX_PIVOTS
from .batching import to_index_tensor


class Level(NamedTuple):
    """Fronts padded to `pivot_count` pivots followed by `border_size` border nodes.

    A local index is a position in a padded front. The tensors are int32, and -1 is padding.

    Attributes:
        sizes: ``(front_count, 2)``: each front's pivot count and border size without padding.
        nodes: ``(front_count, front_size)``: the node at each local index.
        entries: ``(front_count, pivot_count, front_size)``: the index of the matrix entry there.
        children: ``(front_count, child_count)``: fronts of the previous level, padded with 0 to an
            even count.
        child_indices: ``(front_count, child_count, front_size)``: for each local index, the index
            of the same node in that child's border.
    """

    pivot_count: int
    border_size: int
    sizes: Tensor
    nodes: Tensor
    entries: Tensor
    children: Tensor
    child_indices: Tensor

    @property
    def front_count(self) -> int:
        return len(self.nodes)

    @property
    def front_size(self) -> int:
        return self.pivot_count + self.border_size


def build_levels(
    dissection: Dissection,
    order: IndexArray,
    rows: IndexArray,
    columns: IndexArray,
    device: torch.device,
) -> list[Level]:
    """The levels, leaves first, for a matrix whose unique entries are at (rows, columns).

    `order` lists the free nodes in elimination order, followed by the fixed nodes.
    """
    starts, borders = _split_supernodes(dissection)
    free_count = starts[-1]
    pivot_counts = np.diff(starts)
    border_sizes = np.diff(borders.indptr)
    all_fronts = np.arange(len(pivot_counts))
    front_of_node = np.repeat(all_fronts, pivot_counts)
    has_parent = border_sizes > 0
    parents = np.full(len(all_fronts), -1)
    parents[has_parent] = front_of_node[borders.indices[borders.indptr[:-1][has_parent]]]
    border_keys = np.repeat(all_fronts, border_sizes) * free_count + borders.indices

    def find_local_indices(fronts: IndexArray, nodes: IndexArray, pivot_count: int) -> IndexArray:
        """The index of each of `nodes` in its front, which is padded to `pivot_count` pivots."""
        border_indices = np.searchsorted(border_keys, fronts * free_count + nodes)
        border_indices -= borders.indptr[fronts]
        is_pivot = front_of_node[nodes] == fronts
        return np.where(is_pivot, nodes - starts[fronts], pivot_count + border_indices)

    inverse_order = np.argsort(order)
    upper_rows, upper_columns = np.sort([inverse_order[rows], inverse_order[columns]], axis=0)
    free_entries = np.flatnonzero(upper_columns < free_count)
    levels = []
    child_fronts: IndexArray = np.empty(0, np.int64)
    for fronts in reversed(list(_iterate_tree_levels(parents))):
        pivot_count = int(pivot_counts[fronts].max())
        border_size = int(border_sizes[fronts].max())
        front_size = pivot_count + border_size
        index_in_level = np.full(len(all_fronts), -1)
        index_in_level[fronts] = np.arange(len(fronts))

        nodes = np.full((len(fronts), front_size), -1)
        front, index = _enumerate_ranges(pivot_counts[fronts])
        nodes[front, index] = order[starts[fronts][front] + index]
        front, index = _enumerate_ranges(border_sizes[fronts])
        nodes[front, pivot_count + index] = order[borders[fronts].indices]

        entries = np.full((len(fronts), pivot_count, front_size), -1, np.int32)
        entry = free_entries[index_in_level[front_of_node[upper_rows[free_entries]]] >= 0]
        entry_fronts = front_of_node[upper_rows[entry]]
        front = index_in_level[entry_fronts]
        row = find_local_indices(entry_fronts, upper_rows[entry], pivot_count)
        column = find_local_indices(entry_fronts, upper_columns[entry], pivot_count)
        entries[front, row, column] = entry
        is_pivot = column < pivot_count
        entries[front[is_pivot], column[is_pivot], row[is_pivot]] = entry[is_pivot]

        child_counts = np.bincount(index_in_level[parents[child_fronts]], minlength=len(fronts))
        front, sibling = _enumerate_ranges(child_counts)
        children = np.zeros((len(fronts), child_counts.max() + child_counts.max() % 2), np.int64)
        children[front, sibling] = np.arange(len(child_fronts))
        child_indices = np.full((*children.shape, front_size), -1)
        child, index = _enumerate_ranges(border_sizes[child_fronts])
        index_in_parent = find_local_indices(
            parents[child_fronts][child], borders[child_fronts].indices, pivot_count
        )
        child_indices[front[child], sibling[child], index_in_parent] = index

        sizes = np.c_[pivot_counts[fronts], border_sizes[fronts]]
        arrays = (sizes, nodes, entries, children, child_indices)
        tensors = (to_index_tensor(array, device) for array in arrays)
        levels.append(Level(pivot_count, border_size, *tensors))
        child_fronts = fronts
    return levels


def _split_supernodes(dissection: Dissection) -> tuple[IndexArray, sparse.csr_array]:
    """`starts` and `borders` after splitting supernodes into chains of at most `MAX_PIVOTS`."""
    pivot_counts = np.diff(dissection.starts)
    free_count = dissection.starts[-1]
    chain_lengths = -(-pivot_counts // MAX_PIVOTS)
    supernode, index_in_chain = _enumerate_ranges(chain_lengths)
    pivot_offsets = index_in_chain * pivot_counts[supernode] // chain_lengths[supernode]
    starts = np.r_[dissection.starts[supernode] + pivot_offsets, free_count]
    # The later pivots of its supernode are part of a front's border.
    front, index = _enumerate_ranges(dissection.starts[supernode + 1] - starts[1:])
    later_pivots = sparse.csr_array(
        (np.ones(len(front), bool), (front, starts[front + 1] + index)),
        (len(supernode), free_count),
    )
    borders = dissection.borders[supernode] + later_pivots
    borders.sort_indices()
    return starts, borders


def _iterate_tree_levels(parents: IndexArray) -> Iterator[IndexArray]:
    """The fronts at each depth, roots first, sorted by the position of their parents."""
    fronts = np.flatnonzero(parents < 0)
    while len(fronts):
        yield fronts
        # A root's parent, -1, indexes the extra last element.
        index_in_level = np.full(len(parents) + 1, -1)
        index_in_level[fronts] = np.arange(len(fronts))
        fronts = np.flatnonzero(index_in_level[parents] >= 0)
        fronts = fronts[np.argsort(index_in_level[parents[fronts]], kind="stable")]


def _enumerate_ranges(counts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """All pairs (i, j) with ``j < counts[i]``, in lexicographic order, as two arrays."""
    outer = np.repeat(np.arange(len(counts)), counts)
    return outer, np.arange(len(outer)) - (np.cumsum(counts) - counts)[outer]
