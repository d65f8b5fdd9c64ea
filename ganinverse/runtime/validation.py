"""Validation of arguments, and their conversion to tensors and numbers."""

import math
import numbers
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .cf_conventions import decode_derived_values, decode_values, mask_missing
from .limits import check_limit

#: A NumPy array, a tensor, a number, or a nested sequence of these.
type Array = Any

MAX_FIELD_SIZE = 2048 * 2048
MAX_ARRAY_SIZE = 2**31
MAX_COVARIANCE_SIZE = 20_000


def as_tensor(values: Array, name: str) -> Tensor:
    """A detached, dense float32 or float64 CPU tensor, with NaN for masked entries.

    It may share memory with `values`.
    """
    array = _as_ndarray(values, name)
    check_size(array.shape, name)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but its type is {array.dtype}.")
    dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _as_ndarray(values: Array, name: str) -> np.ndarray:
    if isinstance(shape := getattr(values, "shape", None), tuple):
        check_size(shape, name)
    if _is_sparse(values):
        if math.prod(values.shape) > MAX_COVARIANCE_SIZE**2:
            raise ValueError(
                f"{name} is sparse with shape {tuple(values.shape)}, but is stored densely, with "
                f"at most {MAX_COVARIANCE_SIZE:,} x {MAX_COVARIANCE_SIZE:,} values. Use a smaller "
                "matrix, or give standard deviations if it is diagonal."
            )
        values = values.to_dense() if isinstance(values, Tensor) else values.toarray()
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    # NumPy drops the masks of the arrays in a sequence, so each is converted separately.
    if isinstance(values, list | tuple | deque) and not set(map(type, values)) <= {float, int}:
        values = [_as_ndarray(element, name) for element in values]
    try:
        # Unlike asarray, this keeps the masked array that a netCDF4 variable converts to.
        array = np.asanyarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have one shape: {error}") from error
    if isinstance(array, np.ma.MaskedArray) and array.dtype.kind in "biuf":
        return mask_missing(np.asarray(array), np.ma.getmaskarray(array))
    # h5py, h5netcdf and Zarr leave the attributes to the caller. So does xarray, unless it has
    # unpacked the values and moved the packing to `encoding`.
    attributes = getattr(values, "attrs", None)
    encoding = getattr(values, "encoding", ())
    if attributes and "scale_factor" not in encoding and "add_offset" not in encoding:
        if encoding == {}:  # xarray's arithmetic and astype keep `attrs` but clear `encoding`.
            return decode_derived_values(np.asarray(array), attributes, name)
        return decode_values(np.asarray(array), attributes)
    return np.asarray(array)


def _is_sparse(values: Array) -> bool:
    if isinstance(values, Tensor):
        return values.layout != torch.strided
    return hasattr(values, "toarray") and hasattr(values, "nnz")


def check_size(shape: tuple[int, ...], name: str) -> None:
    if math.prod(shape) > MAX_ARRAY_SIZE:
        raise ValueError(
            f"{name} would have shape {tuple(shape)}, past the limit of {MAX_ARRAY_SIZE:,} "
            "values. Use fewer or smaller fields."
        )


def as_finite(values: Array, name: str) -> Tensor:
    """As `as_tensor`, refusing NaN and infinity."""
    tensor = as_tensor(values, name)
    is_invalid = ~tensor.isfinite()
    if is_invalid.any():
        raise ValueError(
            f"{name} must be finite, but {int(is_invalid.sum())} of its values are NaN or "
            f"infinite, the first at index {find_first_index(is_invalid)}. Masked entries count as "
            "NaN. Remove or replace them."
        )
    return tensor


def as_examples(
    fields: Array, minimum: int, name: str = "fields", *, finite: bool = True
) -> Tensor:
    """An ``(n, H, W)`` or ``(n, d)`` stack of at least `minimum` example fields."""
    examples = as_finite(fields, name) if finite else as_tensor(fields, name)
    if examples.ndim not in (2, 3) or 0 in examples.shape[1:]:
        raise ValueError(
            f"{name} must have shape (n, H, W), or (n, d) for vectors, but has shape "
            f"{tuple(examples.shape)}. Stack the examples along the first axis, with no "
            "channel axis."
        )
    if len(examples) < minimum:
        raise ValueError(f"At least {minimum} examples are needed, but {name} has {len(examples)}.")
    if examples[0].numel() > MAX_FIELD_SIZE:
        raise ValueError(
            f"Each field has shape {tuple(examples.shape[1:])}, past the limit of "
            f"{MAX_FIELD_SIZE:,} values. Use a coarser grid."
        )
    if torch.equal(examples.amin(0), examples.amax(0)):
        raise ValueError(f"All examples in {name} are identical, so there is nothing to learn.")
    return examples


def as_covariance(values: Array) -> Tensor:
    """A symmetric float64 matrix with no negative variance."""
    matrix = as_tensor(values, "covariance")
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1] <= MAX_COVARIANCE_SIZE:
        raise ValueError(
            f"covariance must be a square matrix of at most {MAX_COVARIANCE_SIZE:,} rows, but has "
            f"shape {tuple(matrix.shape)}."
        )
    matrix = as_finite(matrix, "covariance").double()
    std = matrix.diagonal().sqrt()
    if not ((matrix - matrix.T).abs() <= 1e-4 * torch.outer(std, std)).all():
        raise ValueError(
            "covariance must be symmetric with no negative diagonal entry, but is not. If it is "
            "a Cholesky factor L, pass L @ L.T."
        )
    return (matrix + matrix.T) / 2


def find_first_index(mask: Tensor) -> tuple[int, ...]:
    """The index of the first true entry of `mask`, in row-major order."""
    return tuple(map(int, np.unravel_index(int(mask.flatten().byte().argmax()), mask.shape)))


def validate_integer(value: Any, name: str, minimum: int = 1) -> int:
    """A whole number of at least `minimum`, within the size limit for `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return check_limit(int(value), name)


def validate_positive(value: Any, name: str) -> float:
    """A finite number above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}.")
    return float(value)


def validate_probability(value: Any, name: str) -> float:
    """A number strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.9, not {value!r}.")
    return float(value)


def validate_choice(value: Any, name: str, options: tuple[Any, ...]) -> None:
    """Refuse anything but one of `options`."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def as_paired(measurements: Array, field_count: int) -> Tensor:
    """``(field_count, *output_shape)`` stored measurements. They need not be finite."""
    stack = as_tensor(measurements, "measurements")
    if stack.shape[:1] != (field_count,) or stack.numel() == 0:
        raise ValueError(
            f"There are {field_count} fields, so measurements must have shape "
            f"({field_count}, ...), but has shape {tuple(stack.shape)}."
        )
    return stack[:, None] if stack.ndim == 1 else stack


def find_finite_rows(stack: Tensor) -> Tensor:
    return stack.flatten(1).isfinite().all(1)


def describe_dropped_pairs(usable_count: int, total_count: int) -> list[str]:
    """The warning, if any, for pairs that were not finite."""
    message = (
        f"{total_count - usable_count} of {total_count} pairs hold NaN or infinity and were left "
        "out. The result says nothing of fields like theirs; repair them if such fields can occur."
    )
    return [message] if usable_count < total_count else []


def describe_unsolved_examples(solved_count: int, total_count: int, remedy: str) -> list[str]:
    """The warning, if any, for examples that there was no time to solve."""
    message = (
        f"There was time to solve only {solved_count:,} of the {total_count:,} examples. {remedy}"
    )
    return [message] if solved_count < total_count else []


def as_rows(values: Array, name: str, width: int | None = None) -> Tensor:
    """An ``(n, width)`` table, of which a vector is the one column. It need not be finite."""
    table = as_tensor(values, name)
    rows = table[:, None] if table.ndim == 1 else table
    if rows.ndim != 2 or rows.numel() == 0 or width not in (None, rows.shape[1]):
        raise ValueError(
            f"{name} must have shape (n, {width or 'd'}), with a row for each case, but has shape "
            f"{tuple(table.shape)}."
        )
    return rows
