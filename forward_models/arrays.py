"""Conversion of a caller's values to NumPy arrays, without losing a mask or a gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def as_array(values: Any) -> np.ndarray:
    """Convert `values` to an array with NaN for masked entries. It may share their memory."""
    return _convert_leaves(values, _fill_masked)


def as_constant_array(values: Any, name: str) -> np.ndarray:
    """The model argument `name` as an array. It may share the memory of `values`.

    Raises:
        ValueError: If an entry is masked, or is a tensor whose gradient would be lost.
    """

    def convert_leaf(leaf: Any) -> np.ndarray:
        if isinstance(leaf, Tensor):
            _require_no_gradient(leaf, name)
            tensor = leaf.detach().cpu()
            # NumPy has no bfloat16.
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        array = np.asanyarray(leaf)
        if np.ma.is_masked(array):
            raise ValueError(
                f"{name} has masked entries, but a model needs a value for each entry. Remove "
                "them, or choose their value with numpy.ma.filled(array, value)."
            )
        return np.asarray(array)

    return _convert_leaves(values, convert_leaf)


def as_finite_array(values: Any, name: str) -> NDArray[np.float64]:
    """Copy the model argument `name` to float64. All entries must be real and finite."""
    array = as_constant_array(values, name)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be real numbers in a regular array but got {values!r:.80}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite but holds NaN or Inf. Replace those entries.")
    return array.astype(np.float64)


def _require_no_gradient(tensor: Tensor, name: str) -> None:
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    if is_recorded or unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} is a tensor that requires a gradient, but a model is differentiable only with "
            "respect to its input field. Pass tensor.detach() to use its value as a constant."
        )


def _fill_masked(values: Any) -> np.ndarray:
    # Unlike asarray, this keeps the masked array that a netCDF4 variable converts itself to.
    array = np.asanyarray(values)
    if np.ma.is_masked(array) and array.dtype.kind in "biuf":
        return np.where(np.ma.getmaskarray(array), np.nan, np.ma.getdata(array))
    return np.asarray(array)


def _convert_leaves(values: Any, convert_leaf: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Stack the converted leaves of nested sequences. A ragged one gives an object array."""
    if not isinstance(values, list | tuple):
        return convert_leaf(values)
    items = [
        item if isinstance(item, int | float) else _convert_leaves(item, convert_leaf)
        for item in values
    ]
    try:
        return np.asarray(items)
    except ValueError:
        return np.asarray(None)
