"""Multifrontal Cholesky factorization of a batch of matrices on one device, level by level."""

from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from ...backends.sparse_product import SparseProduct
from ..system import FieldMatrix, FloatArray
from ..tables import compute_node_order, list_entries, merge_entries
from ..tuning import GPU_LEAF_SIZE
from .symbolic import build_levels

#: The panels of each level.
Factor = list[Tensor]


class MultifrontalCholesky:
    """Factorizes ``stiffness(k) + constant`` on the free nodes, for a batch of fields k.

    See `LinearProblem` for the arguments. After its first call, no method synchronizes with the
    device or copies to it, so a CUDA graph can capture the later calls.

    Attributes:
        rows, columns, weights: On the host, the unique entries that involve a free node.
        factor_size: The number of values in one field's factor.
        factorize_working_size: The approximate peak number of values in `factorize`, per field.
        solve_working_size: The working size of `solve_in_place`, per vector.
    """

    def __init__(
        self,
        stiffness: FieldMatrix,
        constant: sparse.csr_array,
        is_fixed: NDArray[np.bool_],
        coordinates: FloatArray,
        device: torch.device,
        kernels: ModuleType,
    ) -> None:
        node_count = len(is_fixed)
        rows, columns = list_entries(stiffness, constant)
        dissection, order = compute_node_order(rows, columns, is_fixed, coordinates, GPU_LEAF_SIZE)
        # Entries are numbered along diagonals, which coalesces the memory reads on a grid.
        keys = np.abs(rows - columns).astype(np.int64) * node_count + np.minimum(rows, columns)
        entry_indices = np.flatnonzero(~(is_fixed[rows] & is_fixed[columns]))
        unique_keys, self.weights, constants = merge_entries(
            stiffness, constant, entry_indices, keys
        )
        diagonal_offsets, self.columns = np.divmod(unique_keys, node_count)
        self.rows = self.columns + diagonal_offsets

        self._kernels = kernels
        self._levels = build_levels(dissection, order, self.rows, self.columns, device)
        self._assembly = SparseProduct(append_zero_row(self.weights), kernels.gather_sums)
        self._constants = None
        if constants.any():
            self._constants = torch.from_numpy(np.r_[constants, 0.0]).to(device)

        self.factor_size = sum(level.entries.numel() for level in self._levels)
        max_front_values = max(level.front_count * level.front_size**2 for level in self._levels)
        temporary_size = max(5 * max_front_values, 2 * self._assembly.working_size)
        self.factorize_working_size = self.factor_size + temporary_size
        max_level_nodes = max(level.nodes.numel() for level in self._levels)
        self.solve_working_size = 4 * node_count + 5 * max_level_nodes

    def assemble_entries(self, fields: Tensor) -> Tensor:
        """The ``(rows, entries + 1)`` values of the matrix entries, followed by a zero."""
        values = self._assembly(fields)
        return values if self._constants is None else values.add_(self._constants)

    def factorize(self, values: Tensor) -> Factor:
        """The factors. A matrix that is not positive definite gives non-finite solutions."""
        factor = []
        updates = values.new_empty(0, 0, 0)
        for level in self._levels:
            panels, updates = self._kernels.eliminate_pivots(level, values, updates)
            factor.append(panels)
        return factor

    def solve_in_place(self, factor: Factor, vectors: Tensor) -> Tensor:
        """Overwrite contiguous ``(rows, cases, nodes + 1)`` loads with solutions, and return them.

        The values at fixed nodes are unchanged. The last element of each vector must be zero.
        """
        intermediate = torch.empty_like(vectors)
        updates = vectors.new_empty(0, 0, 0)
        level_panels = list(zip(self._levels, factor, strict=True))
        for level, panels in level_panels:
            updates = self._kernels.solve_forward(level, panels, vectors, intermediate, updates)
        for level, panels in reversed(level_panels):
            self._kernels.solve_backward(level, panels, intermediate, vectors)
        return vectors


def append_zero_row(matrix: sparse.sparray) -> sparse.csr_array:
    """`matrix` and a row of zeros, which gives its products the final zero that kernels need."""
    return sparse.vstack([matrix, sparse.csr_array((1, matrix.shape[1]))], format="csr")
