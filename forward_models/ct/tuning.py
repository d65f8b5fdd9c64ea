"""Performance parameters of the CT kernels. They affect results only through rounding."""

from typing import NamedTuple

# The width of a SIMD vector, which is also that of a cache line.
VECTOR_BYTES = 64
# A thread must take this many ray steps to amortize its wake-up.
MIN_STEPS_PER_THREAD = 200_000
# All rays cross one band of image lines before the next band starts, so that the band stays in the
# cache (the sizes are heuristic).
BAND_BYTES = 2**19
MIN_BAND_LINES = 32

# The number of matrix entries that `torch_backend` computes at once. Each takes about 60 bytes.
MAX_CHUNK_ENTRIES = 2**22
# The number of zero-padded values that FBP filters at once, which bounds its memory (heuristic).
MAX_FILTER_VALUES = 2**23


class TileConfig(NamedTuple):
    """The output of one Triton program: a tile of cells, for a pack of batch rows.

    The tile has `height` by `width` cells, and the pack has ``group_count * lane_count`` rows.
    Cells and lanes are distributed over the threads. Each thread processes all groups, since the
    geometry costs more than the sums. With fewer cells than threads, Triton lets every thread load
    the ray tables itself, instead of passing them through shared memory at each step.
    """

    height: int
    width: int
    group_count: int
    lane_count: int
    warp_count: int


# Keyed by the minimum batch size, in descending order. There are few, since each is compiled
# separately (the values are heuristic).
TILE_CONFIGS = {
    65: TileConfig(4, 8, 4, 32, 4),
    9: TileConfig(4, 8, 2, 32, 4),
    0: TileConfig(8, 8, 1, 4, 4),
}
