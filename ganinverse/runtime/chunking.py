"""Process a batch in chunks, to bound memory."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

# Field values in one chunk. A network's activations are some tens of times larger.
CHUNK_VALUES = 2**18
#: A GPU's chunks have one value for this many bytes of its memory, within limits.
DEVICE_BYTES = 2**13
MAX_DEVICE_VALUES = 2**22


def split_chunks(rows: Tensor, row_size: int) -> Iterator[Tensor]:
    """Chunks of `rows`, sized for a computation that holds `row_size` values for each row."""
    return iter(rows.split(get_chunk_size(row_size, rows.device)))


def get_chunk_size(row_size: int, device: torch.device | None = None) -> int:
    values = _get_device_chunk_values(device) if device and device.type == "cuda" else CHUNK_VALUES
    return max(1, values // row_size)


def get_capacity_factor(device: torch.device) -> int:
    """The ratio of the chunk size on `device` to that on a CPU."""
    return get_chunk_size(CHUNK_VALUES, device)


@cache
def _get_device_chunk_values(device: torch.device) -> int:
    """Based on total memory. Free memory varies between runs, and would change seeded results."""
    values = torch.cuda.get_device_properties(device).total_memory // DEVICE_BYTES
    return min(2 ** (values.bit_length() - 1), MAX_DEVICE_VALUES)


@torch.no_grad()
def map_rows(
    function: Callable[[Tensor], Tensor],
    rows: Tensor,
    row_size: int,
    device: torch.device | None = None,
) -> Tensor:
    """``function(rows)`` without gradients, computed on `device` and returned on the CPU."""
    result = None
    row_count = 0
    device = device or rows.device
    for chunk in rows.split(get_chunk_size(row_size, device)):
        values = function(chunk.to(device))
        if result is None:
            result = torch.empty(len(rows), *values.shape[1:], dtype=values.dtype)
        result[row_count : row_count + len(chunk)] = values
        row_count += len(chunk)
    assert result is not None
    return result


def subsample_evenly(rows: Tensor, max_count: int) -> Tensor:
    """At most `max_count` of the rows, evenly spaced."""
    return rows[
        torch.linspace(0, len(rows) - 1, min(len(rows), max_count), dtype=torch.float64).long()
    ]
