"""Sample the additive generator error that `MarginalLikelihood` integrated out.

Given z and y, the error r is Gaussian, and pathwise conditioning turns a draw from its prior into
one from its posterior. Where the bounds clamp the field, the update is iterated until the clamped
field fits the measurement. That is randomized maximum likelihood, an approximation.
"""

import torch
from scipy import special
from torch import Tensor

from ..checks.residuals import SIGNIFICANCE_LEVEL
from ..priors.generator_error import constants
from ..refinement.likelihood import MeasurementLikelihood
from ..runtime.rng import sample_normal_like
from .marginal_likelihood import MarginalLikelihood


class ConditionalErrorSampler:
    """Samples fields given latents z and their `MarginalLikelihood.compute_innovations`.

    Attributes:
        cross_covariance: ``(k, d)``, of each innovation with each entry's error.
        saturation_shifts: ``(2, d)``, the error's outward shift at the lower and the upper bound.
    """

    @torch.no_grad()
    def __init__(self, marginal: MarginalLikelihood) -> None:
        self.prior = marginal.prior
        self.scaling = self.prior.trained.scaling
        self.error = self.prior.trained.error
        self.scale = marginal.scale
        self.jacobian = marginal.jacobian
        self.variances = marginal.variances.to(self.scale)
        self.residual_covariance = marginal.residual_covariance.to(self.scale)
        self.residual_cholesky = torch.linalg.cholesky(marginal.residual_covariance).to(self.scale)
        self.low, self.high = self.scaling.get_standardized_bounds(self.scale.dtype)
        self.mean = self.error(self.scale.new_zeros(1, self.error.size), self.scale).flatten(1)
        gradients = self.jacobian.unflatten(1, self.prior.shape)
        coefficient_jacobian = self.error.apply_adjoint(gradients, self.scale)
        self.cross_covariance = self.error(coefficient_jacobian, self.scale).flatten(1) - self.mean
        # Half of a Gaussian that is centered on a bound is clamped. After a shift by this quantile,
        # the clamped fraction is that of the examples.
        quantiles = torch.special.ndtri(self.error.saturation.clamp(0.5, 0.9999))
        self.std = self.error.compute_std(self.scale)
        self.saturation_shifts = quantiles[:, None] * self.std

    @torch.no_grad()
    def sample_fields(
        self,
        latents: Tensor,
        innovations: Tensor,
        rng: torch.Generator | None,
        likelihood: MeasurementLikelihood | None = None,
    ) -> Tensor:
        """Fields in physical units, with r drawn given z and y; without `rng`, at its mode.

        Args:
            likelihood: If given, the linearized solution only starts a fit under the true model.
        """
        prior_fields, targets, weights = self._sample_pathwise_terms(latents, innovations, rng)
        clamped_fields = self._update_fields(prior_fields, weights).clamp_(self.low, self.high)
        lookahead = weights
        iteration_count = constants.CLAMPED_FIT_ITERATIONS
        for iteration in range(iteration_count):
            if iteration in (0, iteration_count // 4, iteration_count // 2):
                base_fields = prior_fields + self._compute_saturation_shift(clamped_fields)
            clamped_fields = self._update_fields(base_fields, lookahead).clamp_(self.low, self.high)
            residuals = targets - clamped_fields @ self.jacobian.T
            residuals = residuals - lookahead @ self.residual_covariance
            new_weights = lookahead + residuals / self.variances
            # Nesterov momentum, since an iteration moves only the entries that are not clamped.
            lookahead = new_weights + iteration / (iteration + 3) * (new_weights - weights)
            weights = new_weights
        if likelihood is not None:
            return self._fit_true_model(base_fields, weights, likelihood, rng)
        fields = self._update_fields(base_fields, weights)
        return self.scaling.restore_units(fields.unflatten(1, self.prior.shape))

    def _fit_true_model(
        self,
        prior_fields: Tensor,
        weights: Tensor,
        likelihood: MeasurementLikelihood,
        rng: torch.Generator | None,
    ) -> Tensor:
        """Randomized maximum likelihood about `prior_fields`, whose r has not yet seen y."""
        shape = self.prior.shape
        centers = (prior_fields - self.mean).unflatten(1, shape)

        def decode_fields(coefficients: Tensor) -> Tensor:
            return self.scaling.restore_units(centers + self.error(coefficients, self.scale))

        first_step = self.error.apply_adjoint(
            (weights @ self.jacobian).unflatten(1, shape), self.scale
        )
        measurements = likelihood.measurement[None]
        if rng is not None:
            measurements = likelihood.perturb_measurement(len(centers), rng)
        coefficients = likelihood.fit_coefficients(
            decode_fields,
            torch.zeros_like(first_step),
            measurements,
            first_step=first_step,
            iteration_count=constants.ERROR_UPDATE_ITERATIONS,
        )
        return decode_fields(coefficients)

    @torch.no_grad()
    def check_errors(
        self, latents: Tensor, innovations: Tensor, rng: torch.Generator
    ) -> tuple[str, ...]:
        """Failure messages if the error must exceed its prior's size or leave the bounds."""
        prior_fields, _, weights = self._sample_pathwise_terms(latents, innovations, rng)
        draws = self._update_fields(prior_fields, weights)
        excess = torch.maximum(self.low - draws.mean(0), draws.mean(0) - self.high)
        is_out_of_range = excess > constants.OUT_OF_RANGE_STD_COUNT * draws.std(0)
        is_out_of_range &= excess > constants.OUT_OF_RANGE_FRACTION * (self.high - self.low)
        is_out_of_range &= ~self.scaling.constant.flatten()
        out_of_range_count = int(is_out_of_range.sum())
        failed_checks = []
        if out_of_range_count > constants.MAX_OUT_OF_RANGE_ENTRY_FRACTION * len(is_out_of_range):
            failed_checks.append(
                "The measurement calls for values outside the examples' range at "
                f"{out_of_range_count} entries, where the fields were clamped to that range. Check "
                "the units, or add examples with a wider range."
            )
        chi_square = float((innovations.square() / self.variances).sum(1).median())
        if chi_square and special.chdtrc(len(self.variances), chi_square) < SIGNIFICANCE_LEVEL:
            error_ratio = (chi_square / len(self.variances)) ** 0.5
            failed_checks.append(
                "The prior cannot explain this measurement: the field would have to differ from "
                f"the generator's {error_ratio:.2g} times as much as held-out examples do. Check "
                "the units, or train on examples that resemble it."
            )
        return tuple(failed_checks)

    def _update_fields(self, fields: Tensor, weights: Tensor) -> Tensor:
        return torch.addmm(fields, weights, self.cross_covariance)

    def _compute_saturation_shift(self, fields: Tensor) -> Tensor:
        """The shift towards the nearer bound. It is zero for entries far from both bounds."""
        signed_position = ((fields - self.low) / (self.high - self.low)).nan_to_num_(0.5) * 2 - 1
        distance = torch.minimum(fields - self.low, self.high - fields)
        radius = constants.SATURATION_RADIUS * self.std
        proximity = (2 - distance / radius).nan_to_num_(0.0).clamp_(0, 1)
        lower_shift, upper_shift = self.saturation_shifts
        shift = torch.where(signed_position < 0, lower_shift, upper_shift)
        return proximity * signed_position * shift

    def _sample_pathwise_terms(
        self, latents: Tensor, innovations: Tensor, rng: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fields with r from its prior, their target readings, and weights for `_update_fields`."""
        fields = self.prior.generate_standardized(latents).flatten(1) + self.mean
        targets = innovations.to(fields) + fields @ self.jacobian.T
        if rng is not None:
            coefficients = sample_normal_like(fields.new_empty(len(fields), self.error.size), rng)
            fields = fields + self.error(coefficients, self.scale).flatten(1) - self.mean
            targets = targets - sample_normal_like(targets, rng) @ self.residual_cholesky.T
        return fields, targets, (targets - fields @ self.jacobian.T) / self.variances
