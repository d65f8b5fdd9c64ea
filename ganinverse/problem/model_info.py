"""The optional attributes of a forward model. No other module reads them with `getattr`.

A model is any batched callable. It may declare properties through attributes that have the names of
those of `forward_models.ForwardModel`. A user's module may have a layer named ``linear``, so a flag
counts only if it is `True` itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..geometry import FieldSpec, Layout
from ..runtime.validation import as_tensor, validate_integer


class ModelError(NamedTuple):
    """The tensors of a `LowRankCovariance`: ``(k, *output_shape)`` and ``output_shape``."""

    factor: Tensor
    std: Tensor


@dataclass(frozen=True)
class MaskInfo:
    """How a masked model relates to the model that it wraps.

    Attributes:
        full_model_info: The wrapped model's `ModelInfo`.
        full_shape: The wrapped model's output shape.
        restore: ``restore(readings, fill=value)`` maps ``(..., m)`` to ``(..., *full_shape)``.
    """

    full_model_info: ModelInfo
    full_shape: tuple[int, ...]
    restore: Callable[..., Tensor]


@dataclass(frozen=True)
class ModelInfo:
    """What a forward model declares. For a plain function, every attribute has its default.

    Attributes:
        model: The inspected callable.
        name: The function's name, or else that of the model's class.
        input_shape, output_shape: The shapes of one field and one measurement, if declared.
        is_differentiable: False only if declared so. An output may still have no gradient.
        uses_finite_differences: Whether a gradient costs two solves for each entry of the field.
        has_saved_arguments: Whether a saved file can rebuild the model from its arguments.
        has_mesh: Whether the model has a triangle mesh, on whose nodes a vector field lies.
        backproject: A linear model's filtered back-projection, from ``(n, *output_shape)`` to
            ``(n, *input_shape)``.
        masking: Set if the model returns a subset of another model's readings.
        model_error: A corrected model's error.
    """

    model: Any
    name: str
    input_shape: tuple[int, ...] | None
    output_shape: tuple[int, ...] | None
    is_linear: bool
    is_differentiable: bool
    uses_finite_differences: bool
    requires_positive_input: bool
    has_saved_arguments: bool
    has_mesh: bool
    layout: Layout
    backproject: Callable[[Tensor], Tensor] | None
    masking: MaskInfo | None
    model_error: ModelError | None

    @property
    def field_spec(self) -> FieldSpec | None:
        return None if self.input_shape is None else FieldSpec.from_shape(self.input_shape)


def inspect_model(model: Any) -> ModelInfo:
    """Read the attributes of `model` without calling it. None and a `Placeholder` declare none."""
    is_linear = _has_flag(model, "linear")
    return ModelInfo(
        model=model,
        name=getattr(model, "__name__", type(model).__name__),
        input_shape=as_shape(getattr(model, "input_shape", None)),
        output_shape=as_shape(getattr(model, "output_shape", None)),
        is_linear=is_linear,
        is_differentiable=bool(getattr(model, "differentiable", True)),
        uses_finite_differences=_uses_finite_differences(model),
        requires_positive_input=_has_flag(model, "positive"),
        has_saved_arguments=getattr(model, "arguments", None) is not None,
        has_mesh=hasattr(model, "triangles"),
        layout=_inspect_layout(model),
        backproject=getattr(model, "fbp", None) if is_linear else None,
        masking=_inspect_masking(model),
        model_error=_inspect_model_error(model),
    )


def as_shape(shape: Sequence[int] | int | None) -> tuple[int, ...] | None:
    """`shape` as a tuple of positive integers. None is returned unchanged."""
    if shape is None:
        return None
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return tuple(validate_integer(size, "Each entry of a shape") for size in sizes)


def _has_flag(model: Any, name: str) -> bool:
    return getattr(model, name, False) is True


def _uses_finite_differences(model: Any) -> bool:
    """The flag of `model`, or of the model that its masks and sensors wrap."""
    if hasattr(model, "select") and hasattr(model, "model"):
        return _uses_finite_differences(model.model)
    return _has_flag(model, "finite_differences")


def _inspect_layout(model: Any) -> Layout:
    """An attribute that has one of the layout's names but another type is ignored."""
    sensors = getattr(model, "sensors", None)
    mask = getattr(model, "mask", None)
    extent = getattr(model, "extent", None)
    has_sensor_positions = (
        isinstance(sensors, Tensor) and sensors.is_floating_point() and sensors.shape[1:] == (2,)
    )
    is_masked = hasattr(model, "full_shape") and mask is not None
    full_model = getattr(model, "model", model) if is_masked else model
    return Layout(
        "upper" if str(getattr(model, "origin", None)) == "upper" else "lower",
        extent if isinstance(extent, tuple) and len(extent) == 4 else None,
        as_tensor(sensors, "sensors") if has_sensor_positions else None,
        as_tensor(mask, "mask").bool() if is_masked else None,
        _has_flag(full_model, "gridded_output"),
        _has_flag(model, "cell_centred"),
    )


def _inspect_masking(model: Any) -> MaskInfo | None:
    if not all(hasattr(model, name) for name in ("model", "full_shape", "restore")):
        return None
    return MaskInfo(inspect_model(model.model), tuple(model.full_shape), model.restore)


def _inspect_model_error(model: Any) -> ModelError | None:
    """A corrected model's error, passed through any masks and sensors that wrap the model."""
    if hasattr(model, "error_factor"):
        return ModelError(model.error_factor, model.error_std)
    if hasattr(model, "select") and (error := _inspect_model_error(getattr(model, "model", None))):
        return ModelError(model.select(error.factor), model.select(error.std))
    return None
