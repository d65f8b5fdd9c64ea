"""The last correction of a network's draws by the forward model; see docs/methods.md."""

from functools import partial

import torch
from torch import Tensor

from ..refinement.filters import GaussianFilter
from ..refinement.likelihood import MeasurementLikelihood
from . import thresholds
from .conditioner import Conditioner


class LikelihoodUpdate:
    """Fits draws to one measurement, with a prior set by the network's posterior std.

    It acts on the outputs before the soft clamp, so it moves the boundary between two phases and
    does not create values between them. The network has already used the measurement once, so the
    draws' deviations from their mean are first multiplied by `inflation`.

    Args:
        pilot_outputs: ``(n, *shape)`` unbounded outputs for this measurement, with n of at least 2.
    """

    def __init__(
        self,
        conditioner: Conditioner,
        likelihood: MeasurementLikelihood,
        pilot_outputs: Tensor,
        inflation: float,
    ) -> None:
        self.conditioner = conditioner
        self.likelihood = likelihood
        self.mean = pilot_outputs.mean(0)
        self.prior_std = pilot_outputs.std(0)
        self.inflation = inflation
        self.filter = GaussianFilter(
            conditioner.field_spec, thresholds.UPDATE_CORRELATION_LENGTH, pilot_outputs.device
        )
        # All draws share the correction of their mean, so it is computed once as their start.
        self.mean_coefficients = likelihood.fit_coefficients(
            partial(self._decode_fields, self.mean),
            torch.zeros_like(self.mean[None]),
            likelihood.measurement[None],
            iteration_count=thresholds.MEAN_ITERATION_COUNT,
        )

    def __call__(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        """The updated fields in physical units, for ``(n, *shape)`` unbounded `outputs`."""
        inflated = self.mean + self.inflation * (outputs - self.mean)
        coefficients = self.likelihood.fit_coefficients(
            partial(self._decode_fields, inflated),
            torch.zeros_like(outputs),
            self.likelihood.perturb_measurement(len(outputs), rng),
            first_step=self.mean_coefficients,
            iteration_count=thresholds.DRAW_ITERATION_COUNT,
        )
        return self._decode_fields(inflated, coefficients)

    def _decode_fields(self, outputs: Tensor, coefficients: Tensor) -> Tensor:
        conditioner = self.conditioner
        updated = outputs + self.prior_std * self.filter(coefficients)
        return conditioner.scaling.restore_units(conditioner.apply_bounds(updated))
