"""Randomized maximum likelihood: move each draw until it fits its own perturbed measurement."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks.residuals import (
    compute_misfits,
    compute_sampling_limit,
    compute_scores,
    is_correlated,
)
from ..mcmc.lbfgs import maximize_lbfgs
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import AdditiveNoise, PoissonNoise
from . import thresholds


def can_refine(problem: InverseProblem) -> bool:
    """Whether the noise is built in and of known level, and no finite differences are used."""
    has_known_noise = isinstance(problem.noise, AdditiveNoise | PoissonNoise)
    return has_known_noise and not problem.model_info.uses_finite_differences


def has_gradient(problem: InverseProblem, fields: Tensor) -> bool:
    """A function does not declare that it has no gradient, so it is tried on `fields`."""
    try:
        with torch.enable_grad():
            inputs = fields.clone().requires_grad_()
            torch.autograd.grad(problem.predict_reshaped(inputs).sum(), inputs)
    except RuntimeError:
        return False
    return True


def catch_model_error[Result](compute: Callable[[], Result]) -> Result | Exception:
    """The result or its exception. A user's model may reject fields that no example resembles."""
    try:
        return compute()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return error


def needs_update(misfit: float, measurement: Tensor) -> bool:
    return misfit > max(thresholds.FITTING_MISFIT, compute_sampling_limit(measurement))


class MeasurementLikelihood:
    """The likelihood of one measurement, which may lack readings, under the nominal noise."""

    def __init__(self, problem: InverseProblem, measurement: Tensor) -> None:
        self.full_problem = problem
        self.full_measurement = measurement
        is_missing = measurement.isnan()
        if is_missing.any() and is_correlated(problem.nominal_noise):
            indices = (~is_missing).flatten().nonzero()[:, 0]
            problem = problem.of_readings(indices.cpu())
            measurement = measurement.flatten()[indices]
        self.problem = problem
        self.noise = problem.nominal_noise
        # A missing reading is compared with a constant prediction, which adds a constant.
        self.is_missing = measurement.isnan()
        self.measurement = measurement.double().nan_to_num(0.0)
        self.cpu_measurement = measurement.double().cpu()

    def perturb_measurement(self, row_count: int, rng: torch.Generator) -> Tensor:
        """``(row_count, *output_shape)`` copies of the measurement, each with new noise."""
        copies = self.measurement.expand(row_count, *self.measurement.shape)
        return self.noise.perturb_measurements(copies, rng)

    def fit_coefficients(
        self,
        decode: Callable[[Tensor], Tensor],
        initial: Tensor,
        measurements: Tensor,
        *,
        first_step: Tensor | float = 0.0,
        iteration_count: int = thresholds.UPDATE_ITERATION_COUNT,
    ) -> Tensor:
        """For each row, the w that maximizes log p(measurement | decode(w)) - |w - initial|^2 / 2.

        L-BFGS starts at ``initial + first_step``, where a row stays if the model fails for it.

        Args:
            decode: Maps coefficients like `initial` to fields in physical units, row by row.
            measurements: One for each row of `initial`.
            iteration_count: That of the first round. Each further round has the default.
        """

        def compute_log_density(steps: Tensor) -> Tensor:
            fields = decode(initial + steps.to(initial.dtype).view_as(initial))
            predictions = self.problem.predict_reshaped(fields).double()
            predictions = predictions.masked_fill(self.is_missing, 0.0)
            return self.noise.log_likelihood(measurements, predictions) - steps.square().sum(1) / 2

        steps = (torch.zeros_like(initial) + first_step).flatten(1)
        for _ in range(thresholds.MAX_ROUND_COUNT):
            steps = maximize_lbfgs(
                compute_log_density,
                steps,
                iteration_count,
                thresholds.UPDATE_TOLERANCE,
                deadline=math.inf,
            ).position
            coefficients = initial + steps.to(initial.dtype).view_as(initial)
            if self._is_fitted(decode(coefficients)):
                break
            iteration_count = thresholds.UPDATE_ITERATION_COUNT
        return coefficients

    def compute_scores(self, fields: Tensor) -> Tensor:
        """``(n, reading_count)`` residuals of `fields` as normal scores, on the CPU."""
        predictions = self.problem.predict_reshaped(fields).cpu()
        return compute_scores(self.noise, self.cpu_measurement, predictions).flatten(1)

    def _is_fitted(self, fields: Tensor) -> bool:
        measurement = self.cpu_measurement.flatten()
        misfits = compute_misfits(self.compute_scores(fields), measurement)
        return not needs_update(float(misfits.median()), measurement)
