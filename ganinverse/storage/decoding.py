"""From a tree of JSON values back to objects. The tree is untrusted: a file can be edited."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.limits import limit_weight_count
from . import type_checks
from .schema import TypeSchema, get_schema
from .serialization import PHYSICS, ChunkedTensor, Placeholder
from .validation import UserCodeError

MAX_DEPTH = 64


@dataclasses.dataclass
class Decoder:
    """The inverse of `encode`.

    Attributes:
        read_tensor, rows: Return the tensor or the chunked tensor with a given name.
        build_physics: Builds an object of forward_models from its class name and its arguments.
        supplied: The user's code, by keyword.
        placeholders: Each node that needs the user's code, whether or not it was supplied.
        in_place: Put tensors back on the device that they came from, and not on the CPU.
        max_shape_size: The most values that a saved ``shape`` attribute may describe.
    """

    read_tensor: Callable[[str], Tensor]
    rows: Callable[[str], ChunkedTensor]
    build_physics: Callable[[str, dict[str, Any]], Any] | None = None
    supplied: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    placeholders: list[Placeholder] = dataclasses.field(default_factory=list)
    in_place: bool = False
    max_shape_size: float = math.inf

    def __call__(self, tree: Any, depth: int = 0) -> Any:
        if (depth := depth + 1) > MAX_DEPTH:
            raise ValueError(f"Its objects are nested more than {MAX_DEPTH} levels deep.")
        match tree:
            case list():
                return [self(item, depth) for item in tree]
            case {"float": str(text)}:
                return float(text)
            case {"rows": str(name)}:
                return self.rows(name)
            case {"array": {"tensor": _} as inner}:
                return self(inner, depth).cpu().numpy()
            case {"tensor": str(name)}:
                values = self.read_tensor(name)
                if axes := tree.get("memory"):
                    reordered = torch.empty_permuted(values.shape, axes, dtype=values.dtype)
                    values = reordered.copy_(values)
                return values.to(tree.get("device", "cpu")) if self.in_place else values
            case {"tuple": list(items)}:
                return tuple(self(item, depth) for item in items)
            case {"modules": list(items)}:
                return nn.ModuleList([self(item, depth) for item in items])
            case {"dict": list(pairs)}:
                return {self(key, depth): self(part, depth) for key, part in pairs}
            case {"type": str(label), "arguments": dict(parts)} | {
                "type": str(label),
                "parts": dict(parts),
            } if self.build_physics and label.startswith(f"{PHYSICS}."):
                arguments = {key: self(part, depth) for key, part in parts.items()}
                return self.build_physics(label.removeprefix(f"{PHYSICS}."), arguments)
            case {"type": str(label), "arguments": dict(parts), "weights": {"dict": _} as weights}:
                schema = get_schema(label)
                return _call_constructor(
                    schema.cls, self._decode_parts(schema, parts, depth), self(weights, depth)
                )
            case {"type": str(label), "parts": dict(parts)}:
                schema = get_schema(label)
                return _restore_attributes(schema.cls, self._decode_parts(schema, parts, depth))
            case dict():
                raise ValueError(f"It holds a malformed node with the keys {list(tree)!r:.80}.")
        return tree

    def _decode_parts(
        self, schema: TypeSchema, trees: dict[str, Any], depth: int
    ) -> dict[str, Any]:
        """The values of `trees`, by attribute name."""
        cls = schema.cls
        parts = {}
        for key, tree in trees.items():
            name = schema.get_attribute(key)
            is_external = name in getattr(cls, "external_fields", ())
            if is_external and isinstance(tree, dict) and "yours" in tree:
                self.placeholders.append(Placeholder(key, f"{tree['name']:.200}"))
                parts[name] = self.supplied.get(key, self.placeholders[-1])
                continue
            value = parts[name] = self(tree, depth)
            type_checks.check_value(cls, name, value)
            is_shape = key.endswith("shape") and isinstance(value, tuple | list)
            if is_shape and type_checks.is_declared(cls, name):
                check_shape(value, f"{cls.__name__}.{name}", self.max_shape_size)
        return parts


def check_shape(shape: Any, name: str, max_size: float) -> None:
    if not (
        len(shape) <= MAX_DEPTH
        and all(type(side) is int and side > 0 for side in shape)
        and math.prod(shape) <= max_size
    ):
        raise ValueError(f"{name} is {shape!r:.80}, which does not match its tensors.")


def _call_constructor(cls: type, arguments: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    if not type_checks.is_saved_by_arguments(cls):
        raise ValueError(f"A {cls.__name__} is not saved by its constructor's arguments.")
    message = f"The saved weights do not fit the network {cls.__name__}."
    user_code = [arguments.get(key) for key in getattr(cls, "external_fields", ())]
    for code in user_code:
        if isinstance(code, Placeholder):
            raise UserCodeError(code.request)
    # The layers of a user's module are not saved by arguments, so the file cannot enlarge them.
    weight_count = 2**63 if user_code else sum(weight.numel() for weight in weights.values())
    try:
        with torch.random.fork_rng(devices=[]), limit_weight_count(weight_count, message):
            module = cls(**arguments)
        if weights:
            try:
                module.load_state_dict(weights, assign=True)
            except RuntimeError as error:
                raise ValueError(f"{message} {error}") from error
    except ValueError as error:
        if not user_code:
            raise
        raise UserCodeError(str(error)) from error
    return module.requires_grad_(False).eval()


def _restore_attributes(cls: Any, parts: dict[str, Any]) -> Any:
    if type_checks.is_saved_by_arguments(cls):
        raise ValueError(f"A {cls.__name__} is not saved by its attributes.")
    if type_checks.has_fields(cls):
        return cls(**parts)
    for key in parts:
        type_checks.check_attribute_name(cls, key)
    if hasattr(cls, "from_parts"):
        value = cls.from_parts(parts)
    else:
        value = object.__new__(cls)
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
        for key, part in (type_checks.get_default_attributes(cls) | parts).items():
            if isinstance(value, nn.Module) and isinstance(part, Tensor) and not hasattr(cls, key):
                value.register_buffer(key, part)
            else:
                setattr(value, key, part)
        getattr(cls, "finish_loading", lambda _: None)(value)
    type_checks.check_required_attributes(value)
    return value
