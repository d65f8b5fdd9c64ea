"""Find examples that are shifted, flipped or rotated copies of parts of each other.

Every square block of an example has a hash that is invariant to flips and quarter turns. A sample
of the hashes, chosen by value, is the example's set of keys, so copies share keys at any offset.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..geometry import FieldSpec
from ..runtime.chunking import split_chunks, subsample_evenly

#: A block is half as wide as an example, up to a limit. Its hash needs a width of at least 6.
MIN_SIDE = 14
MAX_BLOCK_SIDE = 32
#: A block with fewer corners between unequal values recurs by chance in a segmented image.
MIN_CORNER_COUNT = 10
KEYS_PER_EXAMPLE = 128
#: The size of the sample that decides whether all examples are hashed.
SAMPLE_VALUES = 2**20
MIN_SAMPLE_COUNT = 64
MAX_SAMPLE_COUNT = 1024
#: Two aligned examples are copies if their overlap has at least this correlation.
MIN_CORRELATION = 0.9999
VERIFIED_PAIR_COUNT = 32
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

#: Maps ``(n, H, W)`` examples to the float32 values that are hashed.
type _Encoder = Callable[[Tensor], Tensor]


class Overlap(NamedTuple):
    """How examples copy each other.

    Attributes:
        incidence: ``(example_count, key_count)``, 1 where an example has a key.
        has_crops: Whether overlapping examples also have unshared content, as patches of a
            larger image do. If not, they are whole copies on a uniform background.
    """

    incidence: sparse.csr_array
    has_crops: bool


def find_overlap(examples: Tensor) -> Overlap | None:
    """None unless a sample of the ``(n, H, W)`` examples holds copies."""
    field_spec = FieldSpec.from_batch(examples)
    if not field_spec.is_image or min(field_spec.spatial_shape) < MIN_SIDE:
        return None
    # Adjacent examples reveal the overlap in an ordered list, and distant ones in any other.
    sample_count = min(
        max(SAMPLE_VALUES // examples[0].numel(), MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT
    )
    half_count = sample_count // 2
    sample = torch.cat(
        [examples[:half_count], subsample_evenly(examples[half_count:], half_count)]
    ).cpu()
    is_continuous = bool((sample.diff(dim=2) == 0).float().mean() < 0.1)
    encode = _encode_order if is_continuous else Tensor.float
    incidence, keys = _build_incidence(sample, encode)
    shared = sparse.triu(incidence @ incidence.T, k=1).tocoo()
    crop_flags = []
    for pair in np.argsort(-shared.data, kind="stable")[:VERIFIED_PAIR_COUNT]:
        first, second = shared.row[pair], shared.col[pair]
        key = keys[np.intersect1d(incidence[[first]].indices, incidence[[second]].indices)[0]]
        is_crop = _classify_pair(sample[first], sample[second], key, encode)
        crop_flags += [] if is_crop is None else [is_crop]
    if len(crop_flags) < 2:
        return None
    return Overlap(
        _build_incidence(examples, encode)[0], has_crops=4 * sum(crop_flags) >= len(crop_flags)
    )


def _encode_order(examples: Tensor) -> Tensor:
    """For each inner pixel, the number of lower neighbors, which is invariant to rescaling."""
    windows = examples.unfold(1, 3, 1).unfold(2, 3, 1)
    return (windows < examples[:, 1:-1, 1:-1, None, None]).sum((3, 4)).float()


def _build_incidence(examples: Tensor, encode: _Encoder) -> tuple[sparse.csr_array, np.ndarray]:
    """The incidence matrix, and the key of each of its columns."""
    example_indices = []
    sampled_keys = []
    start = 0
    for chunk in map(encode, split_chunks(examples, examples[0].numel())):
        hashes = _hash_blocks(chunk).reshape(len(chunk), -1)
        threshold = np.uint64(2**64 // max(hashes.shape[1] // KEYS_PER_EXAMPLE, 1) - 1)
        is_complex = _count_corners(chunk).reshape(len(chunk), -1) >= MIN_CORNER_COUNT
        indices, positions = np.nonzero((hashes <= threshold) & is_complex)
        example_indices.append(indices + start)
        sampled_keys.append(hashes[indices, positions])
        start += len(chunk)
    keys, key_indices = np.unique(np.concatenate(sampled_keys), return_inverse=True)
    counts = sparse.csr_array(
        (np.ones(len(key_indices)), (np.concatenate(example_indices), key_indices)),
        shape=(len(examples), len(keys)),
    )
    # A key that repeats within an example, as in a periodic pattern, marks no position.
    is_distinctive = np.ones(len(keys), dtype=bool)
    is_distinctive[counts.indices[counts.data > 1]] = False
    return counts[:, is_distinctive], keys[is_distinctive]


def _hash_blocks(examples: Tensor) -> np.ndarray:
    """The hash of the block at each position of ``(n, H, W)`` examples, in modular arithmetic."""
    hashes = _hash_integers(examples.float().cpu().numpy().view(np.uint32).astype(np.uint64))
    # Two rounds of color refinement make each pixel's hash depend on its neighborhood.
    for _ in range(2):
        vertical = hashes[:, :-2, 1:-1] + hashes[:, 2:, 1:-1]
        horizontal = hashes[:, 1:-1, :-2] + hashes[:, 1:-1, 2:]
        hashes = _hash_integers(hashes[:, 1:-1, 1:-1] * MULTIPLIER + vertical + horizontal)
    return _hash_integers(_compute_window_sums(hashes, _get_block_side(examples) - 4))


def _count_corners(examples: Tensor) -> np.ndarray:
    """For each block, the number of 2x2 cells whose mixed difference is not zero."""
    is_corner = examples.float().diff(dim=1).diff(dim=2) != 0
    return _compute_window_sums(is_corner.cpu().numpy(), _get_block_side(examples) - 1)


def _get_block_side(examples: Tensor) -> int:
    return min(min(examples.shape[1:]) // 2, MAX_BLOCK_SIDE)


def _compute_window_sums(values: np.ndarray, side: int) -> np.ndarray:
    sums = np.pad(values, ((0, 0), (1, 0), (1, 0))).cumsum(1).cumsum(2)
    sums = sums[:, side:] - sums[:, :-side]
    return sums[:, :, side:] - sums[:, :, :-side]


def _hash_integers(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * MULTIPLIER + MULTIPLIER
    return (values ^ (values >> np.uint64(29))) * MULTIPLIER


def _classify_pair(first: Tensor, second: Tensor, key: np.uint64, encode: _Encoder) -> bool | None:
    """Whether two examples, aligned at `key`, are crops of one image; None if they disagree."""
    position = np.argwhere(_hash_blocks(encode(first[None]))[0] == key)[0]
    for flipped in (second, second.flip(0)):
        for turn_count in range(4):
            other = flipped.rot90(turn_count)
            offset = np.argwhere(_hash_blocks(encode(other[None]))[0] == key)[0] - position
            start = np.maximum(-offset, 0)
            stop = np.minimum(first.shape, np.subtract(other.shape, offset))
            region = tuple(map(slice, start, stop, strict=True))
            other_region = tuple(map(slice, start + offset, stop + offset, strict=True))
            overlaps = torch.stack([first[region], other[other_region]]).flatten(1).double()
            if torch.corrcoef(overlaps)[0, 1] >= MIN_CORRELATION:
                return _has_content_outside(first, region) and _has_content_outside(
                    other, other_region
                )
    return None


def _has_content_outside(example: Tensor, region: tuple[slice, ...]) -> bool:
    is_outside = torch.ones_like(example, dtype=torch.bool)
    is_outside[region] = False
    return len(example[is_outside].unique()) > 1
