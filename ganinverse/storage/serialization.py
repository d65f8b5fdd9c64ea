"""From objects to a tree of JSON values that names their tensors. No code is stored."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..runtime.devices import get_device_name
from .schema import SCHEMAS_BY_CLASS

PHYSICS = "forward_models"
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class ChunkedTensor(NamedTuple):
    """A tensor that may be too large for memory, as a source of its rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make_chunks: Callable[[], Iterable[Tensor]]


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for a user's code, which `load` takes by this keyword."""

    keyword: str
    name: str

    def __call__(self, *arguments: object) -> Tensor:
        raise ValueError(self.request)

    @property
    def request(self) -> str:
        return (
            f"The file was saved with a {self.keyword} of your own ({self.name}), and holds no "
            f"code. Pass the same one again: load(path, {self.keyword}=...)."
        )


class NotStorableError(ValueError):
    pass


def encode_value(value: Any, name: str, tensors: dict[str, Tensor | ChunkedTensor]) -> Any:
    """The tree of `value`. Its tensors are put in `tensors`, under their path from `name`."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, np.generic):
        return encode_value(value.item(), name, tensors)
    if isinstance(value, numbers.Real):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, ChunkedTensor):
        tensors[name] = value
        return {"rows": name}
    if isinstance(value, np.ndarray):
        native = np.array(value, value.dtype.newbyteorder("="), order="C")
        return {"array": encode_value(torch.from_numpy(native), name, tensors)}
    if isinstance(value, Tensor):
        # Results depend on the order in memory to the last bit, and so does speed. Of two axes
        # with the same stride, the one of length 1 lies inside the other.
        strides = value.stride()
        sizes = value.shape
        axes = sorted(range(value.ndim), key=lambda axis: (-strides[axis], -sizes[axis]))
        has_default_order = value.is_contiguous() and (value.ndim != 4 or axes == sorted(axes))
        tensors[name] = value.detach()
        device = {} if value.is_cpu else {"device": get_device_name(value.device)}
        return {"tensor": name} | ({} if has_default_order else {"memory": axes}) | device

    def encode_child(key: object, part: object) -> Any:
        return encode_value(part, f"{name}.{key}".lstrip("."), tensors)

    cls = type(value)
    if cls in (list, tuple, torch.Size, nn.ModuleList):
        items = [encode_child(*item) for item in enumerate(value)]
        return items if cls is list else {"modules" if cls is nn.ModuleList else "tuple": items}
    if isinstance(value, Mapping):
        return {
            "dict": [
                [encode_value(key, "", {}), encode_child(key, part)] for key, part in value.items()
            ]
        }
    if cls is Placeholder:
        return {"yours": value.keyword, "name": value.name}

    is_physics = cls.__module__.startswith(f"{PHYSICS}.")
    arguments = getattr(value, "arguments", None)
    schema = SCHEMAS_BY_CLASS.get(cls)
    if not (schema or (is_physics and (arguments is not None or dataclasses.is_dataclass(value)))):
        raise NotStorableError(f"{name or 'This'} is a {cls.__name__}, which cannot be saved.")
    parts = {}
    for attribute, part in (_get_attributes(value) if arguments is None else arguments).items():
        key = schema.get_key(attribute) if schema else attribute
        try:
            parts[key] = encode_child(key, part)
        except NotStorableError:
            if attribute not in getattr(cls, "external_fields", ()):
                raise
            parts[key] = {"yours": key, "name": getattr(part, "__name__", type(part).__name__)}
    label = schema.tag if schema else f"{PHYSICS}.{cls.__name__}"
    if arguments is None:
        return {"type": label, "parts": parts}
    weights = {} if is_physics else value.state_dict()
    return {"type": label, "arguments": parts, "weights": encode_child("weights", weights)}


def _get_attributes(value: Any) -> dict[str, Any]:
    if hasattr(value, "to_parts"):
        return value.to_parts()
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    parts = dict(vars(value))
    if isinstance(value, nn.Module):
        parts = {key: part for key, part in parts.items() if key not in MODULE_ATTRIBUTES}
        parts |= value._buffers | value._modules
    return {
        key: part
        for key, part in parts.items()
        if key not in getattr(value, "transient_fields", ())
    }
