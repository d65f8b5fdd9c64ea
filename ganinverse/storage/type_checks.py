"""What a file may hold for a stored class, derived from its annotations and its constructor."""

import dataclasses
import inspect
import numbers
from annotationlib import Format, get_annotations
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from torch import Tensor, nn

from ..runtime.limits import check_limit
from .serialization import MODULE_ATTRIBUTES


def has_fields(cls: type) -> bool:
    """Whether the constructor takes the attributes, as that of a dataclass or NamedTuple does."""
    return issubclass(cls, tuple) or dataclasses.is_dataclass(cls)


def is_saved_by_arguments(cls: type) -> bool:
    return hasattr(cls, "arguments") or "arguments" in _get_assigned_names(cls)


def is_declared(cls: type, name: str) -> bool:
    """False for an attribute that a user has added, by which nothing is allocated."""
    return (
        name in _get_annotations(cls)
        or name in _get_parameters(cls)
        or name in _get_assigned_names(cls)
    )


def check_value(cls: type, name: str, value: Any) -> None:
    """Refuse `value` as the attribute or constructor argument `name` of `cls`."""
    label = f"{cls.__name__}.{name:.80}"
    annotation = _get_annotations(cls).get(name, Any)
    if not _is_instance_of(value, annotation):
        raise ValueError(f"{label} has a value of the wrong type: {type(value).__name__}.")
    if callable(value) and not (is_declared(cls, name) and isinstance(value, nn.Module)):
        raise ValueError(f"{label} holds a callable {type(value).__name__}.")
    if type(value) is int and is_declared(cls, name):
        check_limit(value, name)


def check_attribute_name(cls: type, name: str) -> None:
    """Other unknown names pass, since `save` includes attributes that a user has added."""
    member = inspect.getattr_static(cls, name, None)
    if (
        name.startswith("__")
        or name in getattr(cls, "transient_fields", ())
        or (issubclass(cls, nn.Module) and name in MODULE_ATTRIBUTES)
        or callable(member)
        or hasattr(member, "__get__")
    ):
        raise ValueError(f"{cls.__name__}.{name:.80} is not a saved attribute.")


def get_default_attributes(cls: type) -> dict[str, Any]:
    """Attributes that an older file may lack, since their constructor parameter has a default."""
    return {
        name: parameter.default
        for name, parameter in _get_parameters(cls).items()
        if parameter.default is not parameter.empty
        and name in _get_assigned_names(cls)
        and not hasattr(cls, name)
    }


def check_required_attributes(instance: object) -> None:
    """Require the public attributes that the class assigns, and all of its buffers or none."""
    cls: type = type(instance)
    required = {name for name in _get_assigned_names(cls) if not name.startswith("_")}
    buffers = {
        name
        for base in _get_package_bases(cls)
        for name, annotation in get_annotations(base, format=Format.FORWARDREF).items()
        if annotation is Tensor
    }
    if any(hasattr(instance, name) for name in buffers):
        required |= buffers
    required -= set(getattr(cls, "transient_fields", ()))
    if missing := sorted(name for name in required if not hasattr(instance, name)):
        raise ValueError(f"{cls.__name__} lacks {', '.join(missing)}.")


def _get_package_bases(cls: type) -> list[type]:
    package = cls.__module__.partition(".")[0]
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]


@cache
def _get_assigned_names(cls: type) -> frozenset[str]:
    """The names that the methods of `cls` and of its bases assign as ``self.name``."""
    return frozenset(
        name
        for base in _get_package_bases(cls)
        for name in vars(base).get("__static_attributes__", ())
    )


@cache
def _get_parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    constructor = cls.__init__  # type: ignore[misc]
    return inspect.signature(constructor, annotation_format=Format.FORWARDREF).parameters


@cache
def _get_annotations(cls: type) -> dict[str, Any]:
    """An attribute's annotation or, if it has none, that of the parameter with its name."""
    annotations: dict[str, Any] = {}
    bases = _get_package_bases(cls)[::-1]
    for base in () if has_fields(cls) else bases:
        for name, parameter in _get_parameters(base).items():
            annotation = getattr(parameter.annotation, "__value__", parameter.annotation)
            if annotation not in (Any, parameter.empty):
                annotations[name] = annotation
    for base in bases:
        annotations |= get_annotations(base, format=Format.FORWARDREF)
    return annotations


def _is_instance_of(value: Any, annotation: Any) -> bool:
    """Annotations that say nothing checkable, such as `Any` or a type variable, match all."""
    if isinstance(annotation, TypeAliasType):
        return _is_instance_of(value, annotation.__value__)
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin is UnionType:
        return any(_is_instance_of(value, option) for option in arguments)
    if origin is Literal:
        return isinstance(value, str | int | None) and value in arguments
    if origin is float:
        return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if origin is Callable:
        return callable(value)
    if origin in (tuple, list, Sequence):
        if not isinstance(value, tuple | list | nn.ModuleList):
            return False
        if origin is tuple and arguments and arguments[-1] is not Ellipsis:
            return len(value) == len(arguments) and all(
                map(_is_instance_of, value, arguments, strict=True)
            )
        return not arguments or all(_is_instance_of(item, arguments[0]) for item in value)
    return origin is Any or not isinstance(origin, type) or isinstance(value, origin)
