"""Sparse matrix products by gathers, which need no atomic additions and so are deterministic."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from .device_cache import DeviceConstant

# The maximum number of terms that one stage sums for one output (heuristic).
MAX_TERMS = 32


def promote_to_float32(values: Tensor) -> Tensor:
    """`values` in float32, or unchanged if float64. Long sums are inaccurate in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def gather_sums(indices: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """``result[r, i]``, the sum over t of ``weights[t, i] * vectors[r, indices[t, i]]``."""
    return (vectors[:, indices] * weights).sum(1)


class SparseProduct(nn.Module):
    """``values @ matrix.T``, bitwise reproducible. `apply_linear_map` gives it derivatives.

    Every row of `matrix` is padded to the same number of terms (the ELLPACK format). To limit the
    padding, a row of more than `MAX_TERMS` entries is split into segments, which a further stage
    sums.

    Args:
        kernel: `gather_sums`, or a faster implementation of it.

    Attributes:
        working_size: The maximum number of values that a stage holds for one vector.
    """

    def __init__(
        self,
        matrix: sparse.sparray,
        kernel: Callable[[Tensor, Tensor, Tensor], Tensor] = gather_sums,
    ) -> None:
        super().__init__()
        stages = _build_stages(matrix)
        self._kernel = kernel
        self._stages = [
            (DeviceConstant(indices), DeviceConstant(weights)) for indices, weights in stages
        ]
        self.working_size = max(indices.size for indices, _ in stages)

    def forward(self, values: Tensor) -> Tensor:
        vectors = promote_to_float32(values.detach()).flatten(0, -2).contiguous()
        for indices, weights in self._stages:
            vectors = self._kernel(indices(vectors), weights(vectors), vectors)
        vectors = vectors.to(values.dtype)
        # For a 2-D batch, `apply_linear_map` requires a new tensor and not a view.
        return vectors if values.ndim == 2 else vectors.unflatten(0, values.shape[:-1])


def _build_stages(matrix: sparse.sparray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The indices and weights of each stage, both of shape ``(terms, segments)``."""
    matrix = sparse.csr_array(matrix).sorted_indices()
    stages = []
    while True:
        row_lengths = np.diff(matrix.indptr)
        term_count = int(np.clip(row_lengths.max(initial=0), 1, MAX_TERMS))
        segment_starts = np.r_[0, np.cumsum(np.maximum(-(-row_lengths // term_count), 1))]
        segment_count = segment_starts[-1]
        row = np.repeat(np.arange(len(row_lengths)), row_lengths)
        segment, term = np.divmod(np.arange(len(row)) - matrix.indptr[row], term_count)
        segment += segment_starts[row]
        indices = np.zeros((term_count, segment_count), np.int32)
        weights = np.zeros((term_count, segment_count))
        # Padding repeats its segment's first index, since 0 * NaN would import an unrelated NaN.
        indices[:, segment[term == 0]] = matrix.indices[term == 0]
        indices[term, segment] = matrix.indices
        weights[term, segment] = matrix.data
        stages.append((indices, weights))
        if segment_count == len(row_lengths):
            return stages
        matrix = sparse.csr_array(
            (np.ones(segment_count), np.arange(segment_count), segment_starts)
        )
