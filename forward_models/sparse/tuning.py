"""Performance parameters of the sparse solvers. They affect results only through rounding."""

# Nested dissection stops at parts of this many nodes, which are eliminated as dense blocks. On the
# CPU, a further bisection saves less than its overhead.
CPU_LEAF_SIZE = 6
# The GPU kernels use tiles of 16, so bisecting a smaller part adds a level and saves nothing.
GPU_LEAF_SIZE = 16
# A pivot block is inverted in registers. A longer separator is split into a chain of fronts.
MAX_PIVOTS = 32

# The working memory of one SIMD group of rows (heuristic).
MAX_GROUP_BYTES = 2**29
# A thread must process this many vectors, about 0.1 ms of work, to amortize its wake-up.
MIN_VECTORS_PER_THREAD = 30_000
# The total size of the free blocks in the memory pool (heuristic).
MAX_POOL_BYTES = 2**28
# One call retains factors up to this size for the gradient. It recomputes the others, which is
# faster than faulting in memory from outside the pool.
MAX_RETAINED_FACTOR_BYTES = MAX_POOL_BYTES * 3 // 4

# The fraction of a device's memory that one chunk of a batch may use (heuristic).
DEVICE_MEMORY_FRACTION = 1 / 8
# The memory assumed for a device other than CUDA (heuristic).
DEFAULT_DEVICE_BYTES = 2**33

# For each Triton kernel, and for fronts of up to 16 and up to 32 pivots: (border nodes per tile,
# warps, registers per thread). The kernels are bound by memory latency, so the values favor
# occupancy (heuristic).
TRITON_LAUNCH_CONFIGS = {
    "eliminate": {16: (16, 1, 128), 32: (32, 4, 128)},
    "update": {16: (16, 1, 128), 32: (32, 4, 128)},
    "forward": {16: (16, 1, 64), 32: (32, 4, 64)},
    "backward": {16: (16, 1, 96), 32: (32, 4, 96)},
}
# A program of `gather_sums` computes this many outputs for this many rows, and reuses each index
# and weight across the rows (heuristic).
GATHER_BLOCK_SIZE = 128
GATHER_ROW_COUNT = 4
# A program of `compute_pair_products` computes this many entries (heuristic).
PAIR_BLOCK_SIZE = 512
