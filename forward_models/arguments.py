"""Recording of a built-in model's constructor arguments, so that it can be saved and rebuilt."""

import dataclasses
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def record_arguments(
    cls: type, positional: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Copy the arguments of ``cls(*positional, **keywords)`` by name, including the defaults.

    Returns:
        None if an argument is not plain data, or if the arguments do not match the signature.
    """
    try:
        call = inspect.signature(cls.__init__).bind(None, *positional, **keywords)  # type: ignore[misc]
    except TypeError:
        # copy and pickle call __new__ without arguments. For a user's call, __init__ raises.
        return None
    call.apply_defaults()
    arguments = dict(list(call.arguments.items())[1:])
    return _copy_data(arguments) if _is_plain_data(arguments) else None


def _is_plain_data(value: Any) -> bool:
    """Whether `value` holds only numbers, strings, arrays and recordable built-in objects."""
    if value is None or isinstance(value, str | numbers.Real | np.bool_ | Tensor):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    if isinstance(value, list | tuple | range):
        return all(map(_is_plain_data, value))
    if isinstance(value, Mapping):
        return all(map(_is_plain_data, value.items()))
    if not type(value).__module__.startswith(f"{__package__}."):
        return False
    if dataclasses.is_dataclass(value):
        return _is_plain_data(vars(value))
    return getattr(value, "arguments", None) is not None


def _copy_data(value: Any) -> Any:
    """Deep-copy plain data to the CPU. Scalars and wrapped models are shared."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return np.array(value)
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(map(_copy_data, value))
    if isinstance(value, Mapping):
        return {_copy_data(key): _copy_data(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return type(value)(**_copy_data(vars(value)))  # type: ignore[misc]
    return value
