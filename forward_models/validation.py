"""Validation of the arguments that several forward models share. Failures raise ValueError."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import as_array, as_constant_array
from .base import Origin


def validate_integer(value: Any, name: str, *, minimum: int = 1, limit: int) -> int:
    """Return `value` as an int in ``[minimum, limit]``. A bool is rejected."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not minimum <= number <= limit:
        raise ValueError(
            f"{name} must be a whole number from {minimum} to {limit:,} but got {value!r}."
        )
    return number


def validate_grid_shape(
    shape: Any, name: str = "shape", *, minimum: int = 1, limit: int = 4096**2
) -> tuple[int, int]:
    """Return `shape` as (rows, columns), each at least `minimum`, with at most `limit` points."""
    try:
        row_count, column_count = map(operator.index, shape)
    except TypeError, ValueError:
        raise ValueError(
            f"{name} must be two whole numbers (rows, columns), such as (64, 64), "
            f"but got {shape!r}."
        ) from None
    if min(row_count, column_count) < minimum:
        raise ValueError(
            f"{name} must be at least {minimum} each way but got {(row_count, column_count)}."
        )
    if row_count * column_count > limit:
        raise ValueError(
            f"{name} may have at most {limit:,} points but {(row_count, column_count)} has "
            f"{row_count * column_count:,}. Use a coarser grid."
        )
    return row_count, column_count


def validate_array_shape(shape: Any, name: str) -> tuple[int, ...]:
    """Return `shape` as a tuple of positive sizes. A scalar n means ``(n,)``."""
    sizes = [shape] if np.ndim(shape) == 0 else shape
    return tuple(validate_integer(size, f"Each size in {name}", limit=2**31) for size in sizes)


def validate_extent(extent: Any) -> tuple[float, float, float, float]:
    """Return `extent` as (left, right, bottom, top), with left < right and bottom < top."""
    if as_constant_array(extent, "extent").shape == (4,):
        left, right, bottom, top = (validate_finite(edge, "Each edge in extent") for edge in extent)
        if left < right and bottom < top:
            return left, right, bottom, top
    raise ValueError(
        "extent must be (left, right, bottom, top) with left < right and bottom < top "
        f"but got {extent!r}."
    )


def validate_side_lengths(length: float | tuple[float, float]) -> tuple[float, float]:
    """Return the positive lengths along (x, y), from a pair or from the side of a square."""
    lengths = as_constant_array(length, "length")
    if lengths.shape not in ((), (2,)):
        raise ValueError(f"length must be one number, or two as (x, y), but got {length!r}.")
    length_x, length_y = np.broadcast_to(lengths, 2).tolist()
    return validate_positive(length_x, "length"), validate_positive(length_y, "length")


def validate_finite(value: Any, name: str) -> float:
    """Return `value` as a finite float."""
    if isinstance(value, Tensor | np.ndarray):
        as_constant_array(value, name)
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except TypeError, ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be one finite number but got {value!r}.")
    return number


def validate_positive(value: Any, name: str) -> float:
    """Return `value` as a finite, positive float."""
    number = validate_finite(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above zero but got {value!r}.")
    return number


def validate_origin(origin: Any) -> Origin:
    """Return `origin`: "lower" if row 0 of a field is at the bottom, or "upper" if at the top."""
    if not isinstance(origin, str) or origin not in ("lower", "upper"):
        raise ValueError(
            'origin must be "lower" (row 0 at the bottom, as on a PDE grid) or "upper" '
            f"(row 0 at the top, as in an image) but got {origin!r}."
        )
    return "lower" if origin == "lower" else "upper"


def as_tensor(values: Any, name: str = "The input") -> Tensor:
    """Convert `values` to a floating-point tensor. A non-tensor is copied, NaN where masked."""
    if not isinstance(values, Tensor):
        array = as_array(values)
        if array.dtype.kind not in "biufc":
            raise ValueError(f"{name} must be an array of numbers but got {values!r:.80}.")
        # torch supports neither negative strides nor the non-native byte order of some images.
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if values.is_complex():
        raise ValueError(f"{name} must be real but got {values.dtype}. Take the real part.")
    return values if values.is_floating_point() else values.to(torch.get_default_dtype())


def as_constant_tensor(values: Any, name: str) -> Tensor:
    """Copy the model argument `name` to a floating-point CPU tensor; see `as_constant_array`."""
    array = as_constant_array(values, name)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{name} must be an array of numbers but got {values!r:.80}.")
    return as_tensor(array, name)
