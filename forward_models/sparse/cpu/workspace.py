"""A memory pool for the factors.

The allocator returns blocks of this size to the operating system at once, and the page faults of a
new block take longer than the factorization that fills it. Each thread reuses its own blocks, since
writing to a block in another core's cache is nearly as slow.
"""

import threading
import weakref

import numpy as np

from ..system import FloatArray
from ..tuning import MAX_POOL_BYTES

_CACHE_LINE_BYTES = 64

# The free blocks for each (thread id, size). There is no lock, since finalizers run at any time and
# a fork copies a held lock. A race costs only an allocation.
_free_blocks: dict[tuple[int, int], list[FloatArray]] = {}


def allocate_workspace(size: int) -> FloatArray:
    """`size` uninitialized values, aligned to a cache line so that no vector spans two lines.

    The block returns to the pool when the result is garbage-collected, even if a slice of it lives.
    """
    key = threading.get_ident(), size
    try:
        block = _free_blocks[key].pop()
    except KeyError, IndexError:
        block = np.empty(size + _CACHE_LINE_BYTES // 8 - 1)
        block = block[-block.ctypes.data % _CACHE_LINE_BYTES // 8 :][:size]
    view = block[:]
    weakref.finalize(view, _release_block, key, block).atexit = False
    return view


def _release_block(key: tuple[int, int], block: FloatArray) -> None:
    pool_bytes = sum(8 * size * len(blocks) for (_, size), blocks in _free_blocks.copy().items())
    if pool_bytes + block.nbytes > MAX_POOL_BYTES:
        # Evict the blocks of other sizes, left by earlier models, and those of finished threads.
        live_thread_ids = {thread.ident for thread in threading.enumerate()}
        for (thread_id, size), blocks in _free_blocks.copy().items():
            if size != len(block) or thread_id not in live_thread_ids:
                pool_bytes -= 8 * size * len(blocks)
                _free_blocks.pop((thread_id, size), None)
    if pool_bytes + block.nbytes <= MAX_POOL_BYTES:
        _free_blocks.setdefault(key, []).append(block)
