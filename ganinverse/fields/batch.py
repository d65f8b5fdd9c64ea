"""Shared by the generators: the batch's shape, the random generator and chunked generation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.ranges import validate_bounded_integer
from ..runtime.rng import resolve_seed

MAX_SIDE = 8192
MAX_VALUES = 2**32  # 16 GiB of float32
_CHUNK_VALUES = 2**17  # Temporaries of this size stay in the CPU cache.


def validate_batch_shape(n: Any, shape: Any) -> tuple[int, int, int]:
    """``(n, H, W)`` for `n` fields of `shape`."""
    field_count = validate_bounded_integer(n, "n", 0)
    try:
        height, width = shape
    except TypeError, ValueError:
        raise ValueError(
            f"shape must be two whole numbers, such as (64, 64), not {shape!r}."
        ) from None
    height, width = (
        validate_bounded_integer(side, f"Each side of shape={shape!r}", 2, MAX_SIDE)
        for side in (height, width)
    )
    check_value_count(field_count, (height, width))
    return field_count, height, width


def check_value_count(field_count: int, shape: tuple[int, ...]) -> None:
    """Refuse a batch of more than `MAX_VALUES` values."""
    if field_count * math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"One call generates at most {MAX_VALUES:,} values, but n={field_count:,} fields of "
            f"shape {shape} have more. Generate them in several calls with different seeds."
        )


def make_numpy_rng(seed: int | None) -> np.random.Generator:
    """A private generator. With ``seed=None`` it is seeded from system entropy."""
    return np.random.default_rng(
        resolve_seed(None) if seed is None else validate_bounded_integer(seed, "seed", 0)
    )


def generate_in_chunks(
    batch_shape: tuple[int, ...],
    generate_chunk: Callable[[int], Tensor],
    *,
    values_per_field: int | None = None,
) -> Tensor:
    """A float32 batch from calls of ``generate_chunk(field_count)``, in bounded working memory.

    Args:
        batch_shape: ``(n, *shape)``.
        values_per_field: The size of the temporaries for one field; by default that of the field.
    """
    field_count = batch_shape[0]
    fields = torch.empty(batch_shape, dtype=torch.float32, device="cpu")
    chunk_size = max(1, _CHUNK_VALUES // (values_per_field or math.prod(batch_shape[1:])))
    for start in range(0, field_count, chunk_size):
        fields[start : start + chunk_size] = generate_chunk(min(chunk_size, field_count - start))
    return fields
