"""Nested dissection: a fill-reducing elimination order for the Cholesky factor of a mesh."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .system import FloatArray, IndexArray

# A supernode's sort key holds a path of this many bits and its depth, and must fit in int64.
_MAX_DEPTH = 48
_DEPTH_RADIX = 64


@dataclass(frozen=True)
class Dissection:
    """Supernodes (separators and leaves) in elimination order, children before parents.

    Attributes:
        order: The nodes in elimination order. The other attributes index nodes in this order.
        starts: Supernode s eliminates the nodes ``starts[s]:starts[s + 1]``, its pivots.
        borders: ``(supernodes, nodes)`` pattern of the later nodes that each supernode updates.
        first_descendants: The first supernode in each one's subtree; itself for a leaf.
    """

    order: IndexArray
    starts: IndexArray
    borders: sparse.csr_array
    first_descendants: IndexArray


def compute_dissection(
    graph: sparse.csr_array, coordinates: FloatArray, leaf_size: int
) -> Dissection:
    """Bisect a symmetric `graph` recursively along `coordinates`, down to `leaf_size` nodes.

    `graph` must include its diagonal. All parts of one level are bisected at once, so the Python
    loop runs over levels only.
    """
    node_count = graph.shape[0]
    ranks = [np.unique(column, return_inverse=True)[1] for column in coordinates.T]
    # A part's path from the root is a binary number, with one bit for each bisection.
    path = np.zeros(node_count, np.int64)
    depth = np.zeros(node_count, np.int64)
    active_nodes = np.arange(node_count)
    border_owners = []
    border_nodes = []
    for level in range(_MAX_DEPTH + 1):
        if not len(active_nodes):
            break
        depth[active_nodes] = level
        part_indices = np.unique(path[active_nodes], return_inverse=True)[1]
        neighbors = graph[active_nodes]
        active_ranks: list[IndexArray] = [rank[active_nodes] for rank in ranks]
        side = _bisect_parts(neighbors[:, active_nodes], part_indices, active_ranks, leaf_size)
        is_pivot = (side < 0) | (level == _MAX_DEPTH)

        # A supernode's border consists of the ancestors' nodes that are adjacent to its whole part.
        representatives = np.full(part_indices.max() + 1, -1)
        representatives[part_indices[is_pivot]] = active_nodes[is_pivot]
        edge_owners = np.repeat(representatives[part_indices], np.diff(neighbors.indptr))
        is_border_edge = (depth[neighbors.indices] < level) & (edge_owners >= 0)
        border_owners.append(edge_owners[is_border_edge])
        border_nodes.append(neighbors.indices[is_border_edge])

        active_nodes = active_nodes[~is_pivot]
        path[active_nodes] = 2 * path[active_nodes] + side[~is_pivot]

    # Sorting by the end of the subtree's range of paths, deepest first, gives a postorder.
    subtree_start = path << (_MAX_DEPTH - depth)
    subtree_stop = (path + 1) << (_MAX_DEPTH - depth)
    keys, supernodes, pivot_counts = np.unique(
        subtree_stop * _DEPTH_RADIX - depth, return_inverse=True, return_counts=True
    )
    order = np.argsort(supernodes, kind="stable")
    starts = np.concatenate([[0], np.cumsum(pivot_counts)])
    rows = supernodes[np.concatenate(border_owners)]
    columns = np.argsort(order)[np.concatenate(border_nodes)]
    borders = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (len(keys), node_count))
    start_keys = subtree_start[order[starts[:-1]]] * _DEPTH_RADIX
    return Dissection(order, starts, borders, np.searchsorted(keys, start_keys, side="right"))


def _bisect_parts(
    graph: sparse.csr_array, part_indices: IndexArray, ranks: list[IndexArray], leaf_size: int
) -> NDArray[np.int8]:
    """Each node's side, 0 or 1, of the best median cut of its part; -1 in a separator or leaf.

    `ranks` holds the nodes' coordinate ranks for each direction. The cost is the ratio cut: the
    size of the separator over the product of the sizes of the two sides.
    """
    part_sizes = np.bincount(part_indices)
    median_indices = np.cumsum(part_sizes) - part_sizes + (part_sizes - 1) // 2
    best_cost = np.where(part_sizes > leaf_size, np.inf, 0.0)
    side = np.full(len(part_indices), -1, np.int8)
    for rank in ranks:
        rank_count = rank.max() + 1
        sorted_keys = np.sort(part_indices * rank_count + rank)
        median = (sorted_keys[median_indices] % rank_count)[part_indices]
        max_neighbor_rank = np.maximum.reduceat(rank[graph.indices], graph.indptr[:-1])
        is_upper = rank > median
        is_separator = ~is_upper & (max_neighbor_rank > median)
        separator_sizes = np.bincount(part_indices, is_separator)
        upper_sizes = np.bincount(part_indices, is_upper)
        side_sizes = np.maximum(upper_sizes + separator_sizes / 2, 0.5)
        size_products = side_sizes * (part_sizes - side_sizes)
        cost = np.where(upper_sizes > 0, (separator_sizes + 0.5) / size_products, np.inf)
        is_better = (cost < best_cost)[part_indices]
        side[is_better] = np.where(is_separator, -1, is_upper)[is_better]
        best_cost = np.minimum(best_cost, cost)
    return side
