"""Validation of numbers, pairs and intervals against inclusive bounds."""

import math
import operator
from contextlib import suppress
from typing import Any

import numpy as np

from .limits import check_limit
from .validation import validate_integer


def validate_bounded_integer(
    value: Any, name: str, minimum: int, maximum: int | None = None
) -> int:
    """An integer in [`minimum`, `maximum`]. A 0-d integer tensor or array is accepted too."""
    with suppress(TypeError):
        value = operator.index(value)
    return check_limit(validate_integer(value, name, minimum), name, maximum)


def validate_number(
    value: Any, name: str, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """A finite float in [`minimum`, `maximum`]."""
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise ValueError(
            f"{name} must be a finite number in [{minimum:g}, {maximum:g}], not {value!r}."
        )
    return number


def validate_pair(
    value: Any, name: str, minimum: float = -math.inf, maximum: float = math.inf
) -> tuple[float, float]:
    """Two finite floats in [`minimum`, `maximum`], in either order."""
    if np.shape(value) != (2,):
        raise ValueError(f"{name} must be a pair of numbers, not {value!r}.")
    first, second = (validate_number(element, name, minimum, maximum) for element in value)
    return first, second


def validate_interval(
    value: Any, name: str, minimum: float = -math.inf, maximum: float = math.inf
) -> tuple[float, float]:
    """``(low, high)`` within [`minimum`, `maximum`]. A single number gives both endpoints."""
    endpoints = (value, value) if np.ndim(value) == 0 else value
    low, high = validate_pair(endpoints, name, minimum, maximum)
    if low > high:
        raise ValueError(f"{name} must be (low, high) with low <= high, not {value!r}.")
    return low, high
