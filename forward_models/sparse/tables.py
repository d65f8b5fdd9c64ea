"""The entries of a problem's matrix, renumbered in elimination order and merged for the kernels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .cpu.cholesky import CsrMatrix, MatrixEntries
from .cpu.symbolic import FactorLayout, SymbolicAnalysis
from .ordering import Dissection, compute_dissection
from .system import FieldMatrix, FloatArray, IndexArray
from .tuning import CPU_LEAF_SIZE


@dataclass(frozen=True)
class CpuTables:
    """The field-independent inputs of the CPU kernels.

    Attributes:
        order: The free nodes in elimination order, followed by the fixed nodes.
    """

    order: IndexArray
    layout: FactorLayout
    entries: MatrixEntries


def to_csr_matrix(matrix: sparse.csr_array) -> CsrMatrix:
    """`matrix` with int32 indices and float64 values, so that each kernel is compiled once."""
    return CsrMatrix(
        matrix.indptr.astype(np.int32),
        matrix.indices.astype(np.int32),
        matrix.data.astype(np.float64),
    )


def compute_node_order(
    rows: IndexArray,
    columns: IndexArray,
    is_fixed: NDArray[np.bool_],
    coordinates: FloatArray,
    leaf_size: int,
) -> tuple[Dissection, IndexArray]:
    """The dissection of the free nodes, and `CpuTables.order`, for the pattern (rows, columns)."""
    node_count = len(is_fixed)
    free_nodes = np.flatnonzero(~is_fixed)
    graph = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (node_count, node_count))
    free_graph = (graph + graph.T)[free_nodes][:, free_nodes]
    dissection = compute_dissection(free_graph, coordinates[free_nodes], leaf_size)
    return dissection, np.r_[free_nodes[dissection.order], np.flatnonzero(is_fixed)]


def list_entries(
    stiffness: FieldMatrix, constant: sparse.csr_array
) -> tuple[IndexArray, IndexArray]:
    """The rows and columns of the entries of `stiffness`, then of ``tril(constant)``."""
    lower = sparse.tril(constant, format="coo")
    return np.r_[stiffness.rows, lower.row], np.r_[stiffness.columns, lower.col]


def merge_entries(
    stiffness: FieldMatrix, constant: sparse.csr_array, entry_indices: IndexArray, keys: IndexArray
) -> tuple[IndexArray, sparse.csr_array, FloatArray]:
    """Select `entry_indices` from `list_entries`, and sum the entries whose `keys` are equal.

    Returns:
        The sorted unique keys, their ``(keys, field size)`` weights and their constant terms.
    """
    lower = sparse.tril(constant, format="coo")
    stiffness_count = len(stiffness.rows)
    unique_keys, key_indices = np.unique(keys[entry_indices], return_inverse=True)
    summation = sparse.csr_array(
        (np.ones(len(entry_indices)), (key_indices, entry_indices)),
        (len(unique_keys), stiffness_count + lower.nnz),
    )
    constants = summation[:, stiffness_count:] @ lower.data.astype(np.float64)
    return unique_keys, summation[:, :stiffness_count] @ stiffness.weights, constants


def build_cpu_tables(
    stiffness: FieldMatrix,
    constant: sparse.csr_array,
    is_fixed: NDArray[np.bool_],
    coordinates: FloatArray,
) -> CpuTables:
    """Analyze ``stiffness(k) + constant`` once, for all fields k; see `LinearProblem`."""
    rows, columns = list_entries(stiffness, constant)
    node_count = len(is_fixed)
    free_count = np.count_nonzero(~is_fixed)
    dissection, order = compute_node_order(rows, columns, is_fixed, coordinates, CPU_LEAF_SIZE)
    analysis = SymbolicAnalysis(dissection)

    inverse_order = np.argsort(order)
    columns, rows = np.sort([inverse_order[rows], inverse_order[columns]], axis=0)
    # The keys sort by column and then by row, with the entries in fixed rows last.
    keys = ((rows >= free_count) * node_count + columns) * node_count + rows
    entry_indices = np.flatnonzero(columns < free_count)
    keys, weights, constants = merge_entries(stiffness, constant, entry_indices, keys)
    column_starts = np.searchsorted(keys, np.arange(free_count + 1) * node_count)
    rows = keys % node_count
    columns = keys // node_count % node_count
    free_entries = slice(column_starts[-1])
    entries = MatrixEntries(
        column_starts=column_starts.astype(np.int32),
        rows=rows.astype(np.int32),
        columns=columns.astype(np.int32),
        offsets=analysis.find_offsets(rows[free_entries], columns[free_entries]).astype(np.int32),
        constants=constants,
        weights=to_csr_matrix(weights),
    )
    return CpuTables(order, analysis.layout, entries)
