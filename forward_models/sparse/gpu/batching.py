"""Conversion of arrays and batches for the device solvers, and chunking to bound their memory."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..system import IndexArray
from ..tuning import DEFAULT_DEVICE_BYTES, DEVICE_MEMORY_FRACTION


def to_index_tensor(indices: IndexArray, device: torch.device) -> Tensor:
    """`indices` as a contiguous int32 tensor on `device`."""
    return torch.from_numpy(np.array(indices, np.int32, order="C")).to(device)


def to_device_rows(batch: Tensor) -> Tensor:
    """`batch` as a contiguous float64 matrix on the same device. It may share memory."""
    return batch.detach().flatten(1).double().contiguous()


def compute_chunk_size(device: torch.device, values_per_row: int) -> int:
    """The number of rows to process at once, if each needs `values_per_row` float64 values."""
    # Total memory is used and not free memory, so that a batch is always split at the same rows.
    memory_bytes = DEFAULT_DEVICE_BYTES
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return max(1, int(DEVICE_MEMORY_FRACTION * memory_bytes) // (8 * values_per_row))


def map_chunks(task: Callable[[slice], Tensor], row_count: int, chunk_size: int) -> Tensor:
    """The concatenation of ``task(chunk)`` over slices of `chunk_size` out of `row_count` rows."""
    # An empty batch is one empty chunk, which gives the result its shape.
    starts = range(0, max(row_count, 1), chunk_size)
    results = [task(slice(start, start + chunk_size)) for start in starts]
    return results[0] if len(results) == 1 else torch.cat(results)
