"""Application of a kernel on packed arrays to a batch of tensors."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..backends.simd import Lanes, create_lanes
from ..backends.threads import run_in_threads
from . import kernels
from .tuning import MIN_STEPS_PER_THREAD, VECTOR_BYTES

#: ``parallel_for(task, item_count)`` calls ``task(start, stop)`` on ranges that cover
#: ``range(item_count)``, possibly in several threads.
ParallelFor = Callable[[Callable[[int, int], object], int], None]


def map_packed(
    operation: Callable[[np.ndarray, np.ndarray, Lanes, ParallelFor], None],
    batch: Tensor,
    output_shape: tuple[int, int],
    step_count: int,
) -> Tensor:
    """Map `batch` to ``(n, *output_shape)`` by ``operation(source, target, lanes, parallel_for)``.

    `operation` gets a packed group of rows and a packed target of zeros, and takes about
    `step_count` inner-loop steps. It runs on the CPU. The result has the dtype and device of
    `batch`.
    """
    float_batch = batch if batch.dtype in (torch.float32, torch.float64) else batch.float()
    sources = np.ascontiguousarray(float_batch.cpu().numpy(force=True))
    targets = np.empty((len(sources), *output_shape), sources.dtype)
    group_size = VECTOR_BYTES // sources.itemsize
    group_count = -(-len(sources) // group_size)
    # Threads take whole groups if that balances the load, and parts of one group otherwise.
    thread_count = torch.get_num_threads()
    is_split_by_group = group_count % thread_count == 0 or group_count >= 4 * thread_count

    def run_parallel_for(task: Callable[[int, int], object], item_count: int) -> None:
        min_items = item_count * MIN_STEPS_PER_THREAD // step_count
        run_in_threads(task, item_count, grain_size=item_count if is_split_by_group else min_items)

    def process_groups(start: int, stop: int) -> None:
        for group in range(start, stop):
            rows = slice(group * group_size, (group + 1) * group_size)
            row_count = len(sources[rows])
            lanes = create_lanes(1 if row_count == 1 else 4 if row_count <= 4 else group_size)
            source = _allocate_packed(sources.shape[1:], lanes, sources.dtype)
            target = _allocate_packed(output_shape, lanes, sources.dtype)
            kernels.pack_images(sources[rows], source, lanes)
            operation(source, target, lanes, run_parallel_for)
            kernels.unpack_images(target, targets[rows], lanes)

    grain_size = -(-MIN_STEPS_PER_THREAD // step_count) if is_split_by_group else group_count
    run_in_threads(process_groups, group_count, grain_size=grain_size)
    return torch.from_numpy(targets).to(batch)


def _allocate_packed(shape: tuple[int, ...], lanes: Lanes, dtype: np.dtype) -> np.ndarray:
    """A packed array of zeros, aligned so that no vector spans two cache lines."""
    packed_shape = (shape[0] + 2, shape[1] + 2, len(lanes))
    if len(lanes) == 1:
        return np.zeros(packed_shape, dtype)
    buffer = np.zeros(math.prod(packed_shape) * dtype.itemsize + VECTOR_BYTES, np.uint8)
    return np.ndarray(packed_shape, dtype, buffer, offset=-buffer.ctypes.data % VECTOR_BYTES)
