"""The classical estimate for fields with sharp edges: the MAP under a total-variation prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..mcmc.lbfgs import maximize_lbfgs
from ..priors.gaussian import Transform
from ..problem.inverse_problem import InverseProblem, as_measurements
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.validation import Array, as_finite, validate_choice, validate_integer

#: The smoothing of |grad x| in each stage of the continuation, as a fraction of the range. The
#: early stages are well conditioned, and initialize the last one near its optimum. Heuristic.
SMOOTHING_FRACTIONS = (0.03, 0.006, 0.001)
#: The number of field values in one L-BFGS batch, whose history holds some tens of copies.
MAX_BATCH_VALUES = 2**20


@disable_reduced_precision()
def total_variation(
    problem: InverseProblem,
    y: Array,
    *,
    weight: Array,
    bounds: Sequence[float],
    transform: Transform = None,
    iterations: int = 600,
    device: Device = None,
) -> Tensor:
    """The field x within `bounds` that maximises log p(y | x) - weight * sum |grad x|.

    The gradient is the forward difference of adjacent entries, and its norm is smoothed
    below a thousandth of the range. L-BFGS starts from the middle of the bounds, so for a nonlinear
    model the maximum is a local one. An `UnknownLevel` is held at its guess.

    Args:
        y: One measurement, or several along a first axis, which gives a stack of fields. NaN marks
            a missing reading.
        weight: One number, or one for each measurement. Choose it on simulated measurements.
        bounds: The lowest and the highest value of the field.
        transform: With "log", the variation is that of log x.
        iterations: The maximum number of gradient evaluations for each measurement.
        device: By default the GPU if there is one.
    """
    if not isinstance(problem, InverseProblem) or problem.input_shape is None:
        raise ValueError(
            "problem must be an InverseProblem that knows the shape of a field. For a model "
            "without one, pass InverseProblem(model, noise, input_shape=...)."
        )
    target_device = resolve_device(device)
    iterations = validate_integer(iterations, "iterations", len(SMOOTHING_FRACTIONS))
    box = _BoxTransform.from_bounds(bounds, transform, problem)
    start = torch.zeros(1, math.prod(box.shape), dtype=torch.float64, device=target_device)
    with torch.enable_grad():
        prediction = problem.predict(box.to_fields(box.to_values(start.clone().requires_grad_())))
    if not (prediction.requires_grad and prediction.isfinite().all()):
        raise ValueError(
            "total_variation needs a model that has a gradient, and that can be solved for a "
            "constant field in the middle of the bounds."
        )
    measurements, is_single = as_measurements(y, tuple(prediction.shape[1:]))
    problem.nominal_noise.check_measurement(measurements)
    weights = as_finite(weight, "weight").double()
    if weights.shape not in ((), (len(measurements),)) or (weights < 0).any():
        raise ValueError(
            f"weight must be a number from zero up, or {len(measurements)} of them, one for each "
            f"measurement, but is {weight!r:.80}."
        )
    weights = weights.expand(len(measurements))
    estimates = measurements.new_empty(len(measurements), *box.shape)
    batch_size = max(MAX_BATCH_VALUES // start.numel(), 1)
    # Measurements with the same missing readings share a likelihood, and so a batch.
    masks, mask_indices = (~measurements.isnan().flatten(1)).unique(dim=0, return_inverse=True)
    for mask_index, mask in enumerate(masks):
        subproblem = problem if mask.all() else problem.of_readings(mask.nonzero()[:, 0])
        readings = measurements if mask.all() else measurements.flatten(1)[:, mask]
        for indices in (mask_indices == mask_index).nonzero()[:, 0].split(batch_size):
            fields = _find_map_fields(
                subproblem, box, readings[indices].to(start), weights[indices].to(start), iterations
            )
            estimates[indices] = fields.to(estimates)
    return estimates[0] if is_single else estimates


@dataclass(frozen=True)
class _BoxTransform:
    """Box constraints as value = center + half_width sin(angle): smooth, and attains the bounds."""

    shape: tuple[int, ...]
    center: float
    half_width: float
    is_logarithmic: bool

    @classmethod
    def from_bounds(
        cls, bounds: Sequence[float], transform: Transform, problem: InverseProblem
    ) -> _BoxTransform:
        validate_choice(transform, "transform", (None, "log"))
        limits = as_finite(bounds, "bounds").double()
        if limits.shape != (2,) or limits[0] >= limits[1] or (transform and limits[0] <= 0):
            raise ValueError(
                "bounds must be (low, high) with low < high, and with transform='log' above zero, "
                f"but is {bounds!r:.80}."
            )
        problem.check_positivity(float(limits[0]), "The bounds")
        low, high = (limits.log() if transform else limits).tolist()
        assert problem.input_shape is not None
        return cls(problem.input_shape, (low + high) / 2, (high - low) / 2, bool(transform))

    def to_values(self, angles: Tensor) -> Tensor:
        return (self.center + self.half_width * angles.sin()).unflatten(1, self.shape)

    def to_fields(self, values: Tensor) -> Tensor:
        return values.exp() if self.is_logarithmic else values


def _find_map_fields(
    problem: InverseProblem,
    box: _BoxTransform,
    measurements: Tensor,
    weights: Tensor,
    iterations: int,
) -> Tensor:
    angles = weights.new_zeros(len(weights), math.prod(box.shape))
    for smoothing_fraction in SMOOTHING_FRACTIONS:

        def compute_log_density(
            angles: Tensor, smoothing: float = 2 * box.half_width * smoothing_fraction
        ) -> Tensor:
            values = box.to_values(angles)
            prediction = problem.predict(box.to_fields(values)).double()
            log_likelihood = problem.nominal_noise.log_likelihood(measurements, prediction)
            return log_likelihood - weights * _compute_total_variation(values, smoothing)

        angles = maximize_lbfgs(
            compute_log_density, angles, iterations // len(SMOOTHING_FRACTIONS), 1e-7, math.inf
        ).position
    return box.to_fields(box.to_values(angles))


def _compute_total_variation(values: Tensor, smoothing: float) -> Tensor:
    squared_norms = values.new_full((), smoothing**2)
    for axis in range(1, values.ndim):
        squared_norms = (
            squared_norms + values.diff(dim=axis, append=values.narrow(axis, -1, 1)).square()
        )
    return squared_norms.sqrt().flatten(1).sum(1)
