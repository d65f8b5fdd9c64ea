"""Backprojections, which turn readings into feature maps on the field's grid."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..geometry import FieldSpec
from ..problem.inverse_problem import InverseProblem
from ..problem.model_info import ModelInfo, inspect_model
from ..runtime.devices import DeviceAdapter
from .thresholds import MAX_FEATURE_MAP_COUNT

#: Maps ``(n, m)`` readings to ``(n, channels, *spatial_shape)``.
type Backprojection = Callable[[Tensor], Tensor]


def can_backproject(model_info: ModelInfo) -> bool:
    """Whether `select_backprojection` may return a function that calls this model."""
    return model_info.is_linear or model_info.masking is not None


def select_backprojection(
    problem: InverseProblem | None, field_spec: FieldSpec, output_shape: tuple[int, ...]
) -> Backprojection | None:
    """The first of these that applies, or None. `problem` is None for stored pairs.

    1. The model's filtered backprojection.
    2. The readings themselves, if they lie on the field's grid.
    3. For a masked model, the full model's backprojection, with zero for the masked readings.
    4. The adjoint of a linear, differentiable model.
    """
    model_info = problem.model_info if problem else inspect_model(None)
    return _build_backprojection(model_info, field_spec, output_shape)


def _build_backprojection(
    model_info: ModelInfo, field_spec: FieldSpec, output_shape: tuple[int, ...]
) -> Backprojection | None:
    if (backproject := model_info.backproject) is not None:
        return lambda readings: field_spec.to_channels_first(
            backproject(readings.unflatten(1, output_shape))
        )
    is_on_grid = output_shape[-field_spec.spatial_dims :] == field_spec.spatial_shape
    if is_on_grid and math.prod(output_shape[: -field_spec.spatial_dims]) <= MAX_FEATURE_MAP_COUNT:
        return lambda readings: readings.unflatten(1, (-1, *field_spec.spatial_shape))
    if (masking := model_info.masking) is not None:
        backproject_full = _build_backprojection(
            masking.full_model_info, field_spec, masking.full_shape
        )
        if backproject_full is not None:
            return lambda readings: backproject_full(masking.restore(readings, fill=0.0).flatten(1))
    if not (model_info.is_linear and model_info.is_differentiable):
        return None
    model = DeviceAdapter(model_info.model)

    def apply_adjoint(readings: Tensor) -> Tensor:
        with torch.enable_grad():
            fields = readings.new_zeros(len(readings), *field_spec.shape, requires_grad=True)
            product = (model(fields).flatten(1) * readings).sum()
            (gradient,) = torch.autograd.grad(product, fields, create_graph=readings.requires_grad)
        return field_spec.to_channels_first(gradient)

    return apply_adjoint
