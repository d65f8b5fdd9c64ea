"""Verification of a model's gradient against finite differences."""

import math
from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .validation import as_tensor, validate_integer, validate_positive

_DEFAULT_TOLERANCES = {torch.float32: 5e-3, torch.float64: 1e-5}
# The optimal step depends on the model's curvature and rounding error, which are both unknown.
_RELATIVE_STEPS = {
    torch.float32: (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4),
    torch.float64: (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8),
}


def check_gradient(
    model: Callable[[Tensor], Tensor],
    field: Tensor | ArrayLike,
    *,
    tolerance: float | None = None,
    directions: int = 4,
    seed: int = 0,
) -> float:
    """Raise ValueError if the gradient of a batched ``model`` is wrong at one ``field``.

    For random weights w and directions v, the model's w . J v is compared with central differences
    at several steps. Steps and errors are relative, so the units of fields and readings do not
    matter. The check runs in the field's dtype; float64 detects much smaller errors.

    Args:
        tolerance: The largest relative error; by default 1e-5 in float64 and 5e-3 in float32.
        directions: The number of pairs (w, v). Each costs one gradient and up to 17 evaluations.

    Returns:
        The relative error at the best step.
    """
    field = as_tensor(field, "field").detach()
    shape = getattr(model, "input_shape", field.shape)
    if field.dtype not in _RELATIVE_STEPS or tuple(field.shape) != tuple(shape):
        raise ValueError(
            f"Expected one float32 or float64 field of shape {tuple(shape)}, without a batch axis, "
            f"but got {field.dtype} of shape {tuple(field.shape)}."
        )
    steps = _RELATIVE_STEPS[field.dtype]
    if tolerance is None:
        tolerance = _DEFAULT_TOLERANCES[field.dtype]
    tolerance = validate_positive(tolerance, "tolerance")
    direction_count = validate_integer(directions, "directions", limit=10_000)
    generator = torch.Generator().manual_seed(
        validate_integer(seed, "seed", minimum=0, limit=2**63)
    )

    def sample_uniform_like(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape).uniform_(-1, 1, generator=generator).to(tensor)

    fields = field.expand(direction_count, *field.shape).clone().requires_grad_()
    with torch.enable_grad():
        readings = _validate_readings(model(fields.clone()), direction_count)
    weights = sample_uniform_like(readings)
    (gradients,) = torch.autograd.grad(readings, fields, weights, materialize_grads=True)
    if not gradients.isfinite().all():
        raise ValueError("The gradient has NaN or Inf at this field, though the readings do not.")

    # A positive field may span decades and must stay positive, so each entry is its own scale.
    scale = field if (field > 0).all() else field.abs().clamp(min=field.abs().mean().item() or 1.0)
    direction = scale * sample_uniform_like(fields)
    comparisons = []
    for step in steps:
        plus_fields = field + step * direction
        minus_fields = field - step * direction
        # Rounding changes a small step, so use the difference of the rounded fields.
        field_change = plus_fields.double() - minus_fields.double()
        analytic_slopes = _compute_row_products(gradients, field_change) / step
        with torch.no_grad():
            perturbed_readings = model(torch.cat([plus_fields, minus_fields]))
        plus_readings, minus_readings = perturbed_readings.double().chunk(2)
        numerical_slopes = _compute_row_products(weights, plus_readings - minus_readings) / step
        # A step too small to change the readings would falsely confirm a zero gradient.
        is_resolved = step == steps[0] or (plus_readings != readings).any()
        if is_resolved and numerical_slopes.isfinite().all():
            comparisons.append((analytic_slopes, numerical_slopes))
    error = _compute_min_error(comparisons)
    if not error <= tolerance:
        raise ValueError(
            f"The gradient differs from finite differences by {error:.2g} of its size, and the "
            f"tolerance is {tolerance:.2g}. Look for a missing term, a transpose or a detach. If "
            "the model has a kink or a bound at this field, try another; if it is noisy, as with "
            "float32 or an iterative solver, use float64 or raise tolerance."
        )
    return error


def _validate_readings(readings: object, direction_count: int) -> Tensor:
    if not isinstance(readings, Tensor) or not readings.requires_grad:
        raise ValueError(
            "The model's output carries no gradient. Compute it with torch operations, or wrap "
            "the simulator in NumpyModel."
        )
    if readings.shape[:1] != (direction_count,):
        raise ValueError(
            f"The model must return one row for each of {direction_count} fields but returned "
            f"shape {tuple(readings.shape)}."
        )
    if not readings.isfinite().all():
        raise ValueError("The model returns NaN or Inf at this field. Choose one it can solve.")
    return readings


def _compute_row_products(left: Tensor, right: Tensor) -> Tensor:
    """The ``(n,)`` float64 inner products of corresponding rows."""
    return (left.double() * right).reshape(len(left), -1).sum(1)


def _compute_min_error(comparisons: list[tuple[Tensor, Tensor]]) -> float:
    """The smallest relative error of the (analytic, numerical) slopes, largest step first."""
    errors = []
    for analytic_slopes, numerical_slopes in comparisons:
        # Where the gradient vanishes, normalize by the numerical slope at the largest step.
        reference_norm = analytic_slopes.norm() or comparisons[0][1].norm()
        error_norm = (analytic_slopes - numerical_slopes).norm()
        errors.append(float(error_norm / reference_norm) if reference_norm else 0.0)
    return min(errors, default=math.inf)
