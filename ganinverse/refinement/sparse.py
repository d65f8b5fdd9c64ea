"""A departure from the examples of any shape, with a small support; see docs/methods.md."""

import torch
from torch import Tensor

from ..networks.scaling import FieldScaling
from ..posterior.diagnostics import LocalResidual
from ..runtime.rng import sample_normal_like
from . import thresholds
from .filters import GaussianFilter
from .likelihood import MeasurementLikelihood


class SparseDeparture:
    """Adds a feature that the examples lack, where the local residual test has failed.

    The feature is a Gaussian field whose std varies in space. That std starts at the examples' own
    wherever the test failed, and iterative reweighting contracts it to the feature's support.

    Args:
        fields: ``(n, *shape)`` draws in physical units, whose `local_residual` is given.
    """

    def __init__(
        self,
        scaling: FieldScaling,
        likelihood: MeasurementLikelihood,
        fields: Tensor,
        local_residual: LocalResidual,
    ) -> None:
        self.scaling = scaling
        self.likelihood = likelihood
        field_spec = scaling.field_spec
        device = fields.device
        length = thresholds.DEPARTURE_CORRELATION_LENGTH
        self.filter = GaussianFilter(field_spec, length, device)
        average_locally = GaussianFilter(field_spec, length, device, norm=1)
        is_significant = local_residual.statistics.abs() > local_residual.limit
        self._set_prior_std(is_significant.to(device, torch.float32))
        mean_field = fields.mean(0, keepdim=True)
        for _ in range(thresholds.REWEIGHTING_COUNT):
            coefficients = likelihood.fit_coefficients(
                lambda coefficients: self._add_departure(mean_field, coefficients),
                self.prior_std.new_zeros(1, 2, len(self.support_indices)),
                likelihood.measurement[None],
            )
            squared_offsets = self._compute_offsets(coefficients).square()
            self._set_prior_std(average_locally(squared_offsets)[0].sqrt())
        self._set_prior_std(thresholds.DEPARTURE_STD_FACTOR * self.prior_std)

    def __call__(self, fields: Tensor, rng: torch.Generator) -> Tensor:
        """The ``(n, *shape)`` `fields`, each plus a posterior draw of the feature."""
        initial = self.prior_std.new_empty(len(fields), 2, len(self.support_indices))
        coefficients = self.likelihood.fit_coefficients(
            lambda coefficients: self._add_departure(fields, coefficients),
            sample_normal_like(initial, rng),
            self.likelihood.perturb_measurement(len(fields), rng),
        )
        return self._add_departure(fields, coefficients)

    def _set_prior_std(self, prior_std: Tensor) -> None:
        """Only the support has coefficients, so the optimizer's cost follows the feature's size."""
        is_in_support = prior_std >= thresholds.SUPPORT_FRACTION * prior_std.max()
        self.prior_std = prior_std * is_in_support
        self.support_indices = is_in_support.flatten().nonzero()[:, 0]

    def _compute_offsets(self, coefficients: Tensor) -> Tensor:
        """Standardized offsets, from ``(n, 2, support_size)`` smooth and white coefficients."""
        maps = coefficients.new_zeros(len(coefficients), 2, self.prior_std.numel())
        maps = maps.index_copy(2, self.support_indices, coefficients)
        smooth, white = maps.unflatten(2, self.prior_std.shape).unbind(1)
        return self.prior_std * (self.filter(smooth) + thresholds.DEPARTURE_WHITE_STD * white)

    def _add_departure(self, fields: Tensor, coefficients: Tensor) -> Tensor:
        return self.scaling.add_offsets(fields, self._compute_offsets(coefficients))
