"""One thread pool for the serial, ``nogil`` numba kernels.

numba's ``parallel=True`` can reset torch's thread count, and terminates forked child processes.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

import torch


def _create_pool() -> None:
    global _pool
    # Threads start on demand, so at most torch.get_num_threads() of them are used by one call.
    _pool = ThreadPoolExecutor(os.cpu_count() or 1, thread_name_prefix="forward_models")


_pool: ThreadPoolExecutor
_create_pool()
if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool's state but none of its threads.
    os.register_at_fork(after_in_child=_create_pool)


def run_in_threads(
    task: Callable[[int, int], object], item_count: int, *, grain_size: int = 1
) -> None:
    """Call ``task(start, stop)`` on disjoint ranges that cover ``range(item_count)``, and wait.

    There are at most ``torch.get_num_threads()`` ranges, each of at least `grain_size` items unless
    `item_count` is smaller. Waking a thread takes tens of microseconds, which the work on
    `grain_size` items should exceed.
    """
    range_count = min(torch.get_num_threads(), item_count // max(grain_size, 1))
    if range_count <= 1:
        if item_count:
            task(0, item_count)
        return
    boundaries = (item_count * index // range_count for index in range(range_count + 1))
    local_range, *pool_ranges = pairwise(boundaries)
    futures: list[Future[object]] = [_pool.submit(task, *bounds) for bounds in pool_ranges]
    try:
        task(*local_range)
        for bounds, future in zip(pool_ranges, futures, strict=True):
            # Running queued work in this thread prevents deadlock in nested and concurrent calls.
            if future.cancel():
                task(*bounds)
            else:
                future.result()
    except BaseException:
        # No kernel may still write to the caller's arrays when the exception propagates.
        wait([future for future in futures if not future.cancel()])
        raise
