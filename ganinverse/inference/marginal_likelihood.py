"""Integrate the additive generator error out of the likelihood.

With x = g(z) + r and Gaussian noise, y = F(g(z)) + J r + linearization error + noise. The last
three terms form one correlated Gaussian noise, so the chains sample z alone.
"""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..priors import AugmentedPrior
from ..priors.generator_error import constants
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import GaussianNoise, Noise
from ..refinement.likelihood import can_refine
from ..runtime.chunking import split_chunks
from ..runtime.rng import sample_normal_like
from ..storage.schema import register_checkpoint_type


@register_checkpoint_type
class MarginalLikelihood(Noise):
    """The noise plus the generator error, linearized near some generated fields.

    In whitened readings, where the noise is N(0, I), the covariance is dense along the error's
    leading directions and isotropic outside their span. That is already an eigendecomposition, so
    the density needs one matrix product where `LowRankSquareRoot.whiten` would need two.

    Args:
        latents: ``(n, latent_dim)``. The model is linearized at the mean of their fields.
        deadline: A `time.perf_counter` value. The rank stops growing half way to it.
        differentiable: If False, the Jacobian costs one solve for each entry of the field.
        fits_measurement: Whether `latents` fit the measurement. If so, the Jacobian's variation
            among their fields counts as linearization error.
        pixel_fits: The standardized fields that `latents` encode. Where the generator misses one
            by far, as for a pore of one pixel, the error's std is raised to that difference.
            Otherwise such a feature splits the posterior into modes with and without it.

    Attributes:
        basis: ``(reading_count, k)``, orthonormal. The next four are in its coordinates.
        mean, variances: ``(k,)``, of the combined noise, in ascending order of variance.
        jacobian: ``(k, d)``, of the whitened readings with respect to the standardized field.
        residual_covariance: ``(k, k)``, of the noise plus the linearization error.
        isotropic_variance: The variance of the combined noise outside the span of `basis`.
        trailing_basis: The columns of `basis` with a small variance, in the generator's dtype.
    """

    # The error's std is inflated, so the residual is smaller than its model.
    exact_scores = False
    basis: Tensor
    isotropic_variance: float
    transient_fields = ("problem", "prior")

    @torch.no_grad()
    def __init__(
        self,
        problem: InverseProblem,
        prior: AugmentedPrior,
        latents: Tensor,
        rng: torch.Generator,
        deadline: float,
        *,
        differentiable: bool,
        fits_measurement: bool,
        pixel_fits: Tensor | None = None,
    ) -> None:
        assert isinstance(problem.noise, GaussianNoise)
        self.problem = problem
        self.prior = prior
        self.noise = problem.noise
        self.differentiable = differentiable
        error = prior.trained.error
        fields = prior.generate_standardized(latents)
        self.center = fields.mean(0, keepdim=True)
        scales = error.compute_scale(fields)
        if pixel_fits is not None:
            low, high = prior.trained.scaling.get_standardized_bounds(fields.dtype)
            differences = (pixel_fits - fields).abs()
            differences *= differences > constants.OUTLIER_RANGE_FRACTION * (high - low)
            unit_std = error.local_covariance.compute_variances().mean().sqrt()
            scales = scales.maximum(differences / unit_std.clamp(min=1))
        self.scale = scales.square().mean(0).sqrt()
        # A model may fail for values outside the examples' range, such as negative ones.
        self.clamps_fields = False
        trial_errors = error(sample_normal_like(fields.new_empty(8, error.size), rng), self.scale)
        has_failed = self._predict_readings(self.center + trial_errors).flatten(1).isnan().any(1)
        self.clamps_fields = bool(has_failed.sum() > 2)
        center_prediction = self._predict_readings(self.center)
        self.output_shape = tuple(center_prediction.shape[1:])
        base_fields = fields if fits_measurement else self.center
        coefficients, responses = self._fit_basis(base_fields, rng, deadline)

        jacobian = (
            self._map_chunks(self._compute_gradients, self.basis.T)
            if differentiable
            else self._estimate_jacobian(center_prediction)
        )
        coefficient_jacobian = error.apply_adjoint(jacobian, self.scale).double()
        residuals = responses @ self.basis - coefficients.double() @ coefficient_jacobian.T
        mean = residuals.mean(0)
        residual_covariance = (residuals - mean).T @ (residuals - mean) / len(residuals)
        residual_covariance.diagonal().add_(self.isotropic_variance)
        variances, rotation = torch.linalg.eigh(
            coefficient_jacobian @ coefficient_jacobian.T + residual_covariance
        )
        is_retained = variances > constants.MIN_VARIANCE_RATIO * self.isotropic_variance
        rotation = rotation[:, is_retained]
        self.variances = variances[is_retained]
        self.basis = self.basis @ rotation
        trailing_count = int((self.variances < constants.MAX_FLOAT32_VARIANCE).sum())
        self.trailing_basis = self.basis[:, :trailing_count].to(fields.dtype).contiguous()
        self.mean = mean @ rotation
        self.jacobian = rotation.T.to(jacobian) @ jacobian.flatten(1)
        self.residual_covariance = rotation.T @ residual_covariance @ rotation
        isotropic_dimension = center_prediction.numel() - len(self.variances)
        log_determinant = isotropic_dimension * math.log(self.isotropic_variance)
        log_determinant += float(self.variances.log().sum())
        self.log_normalizer = float(self.noise.log_likelihood(center_prediction, center_prediction))
        self.log_normalizer -= log_determinant / 2

    @property
    def is_approximate(self) -> bool:
        """Whether the linearized draws need, and can have, a fit under the true model."""
        reading_count, rank = self.basis.shape
        variance = float(self.residual_covariance.trace())
        variance += self.isotropic_variance * (reading_count - rank)
        expected_misfit = math.sqrt(variance / reading_count)
        low, high = constants.UPDATED_MISFIT_RANGE
        return self.differentiable and can_refine(self.problem) and low < expected_misfit < high

    def log_likelihood(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        residual = self.noise.normal_scores(measurement, prediction).flatten(1)
        # Without its largest components, the residual's norm is small enough for float32.
        leading_basis = self.basis[:, self.trailing_basis.shape[1] :]
        leading_coordinates = residual @ leading_basis
        remainder = torch.addmm(residual, leading_coordinates, leading_basis.T, alpha=-1)
        trailing_coordinates = (remainder.to(self.trailing_basis) @ self.trailing_basis).double()
        complement_norm = remainder.square().sum(1) - trailing_coordinates.square().sum(1)
        coordinates = torch.cat([trailing_coordinates, leading_coordinates], dim=1)
        isotropic_term = complement_norm / self.isotropic_variance
        low_rank_term = ((coordinates - self.mean).square() / self.variances).sum(1)
        return self.log_normalizer - 0.5 * (isotropic_term + low_rank_term)

    def normal_scores(self, measurement: Tensor, prediction: Tensor) -> Tensor:
        isotropic_std = math.sqrt(self.isotropic_variance)
        residual = self.noise.normal_scores(measurement, prediction).flatten(1) / isotropic_std
        basis = self.basis.to(residual)
        coordinates = residual @ basis
        centered_coordinates = coordinates * isotropic_std - self.mean.to(residual)
        scores = centered_coordinates / self.variances.to(residual).sqrt()
        return (residual + (scores - coordinates) @ basis.T).unflatten(1, self.output_shape)

    def compute_innovations(self, measurement: Tensor, predictions: Tensor) -> Tensor:
        """``(n, k)``: the whitened residuals in the coordinates of `basis`, minus `mean`."""
        residual = self.noise.normal_scores(measurement, predictions).flatten(1)
        return residual @ self.basis - self.mean

    def _fit_basis(
        self, base_fields: Tensor, rng: torch.Generator, deadline: float
    ) -> tuple[Tensor, Tensor]:
        """Set `basis` and `isotropic_variance` by a randomized range finder.

        Returns the coefficients of the random errors, and the whitened changes of the readings.
        """
        growth_deadline = (time.perf_counter() + deadline) / 2
        error = self.prior.trained.error
        validation_count = constants.VALIDATION_PROBE_COUNT
        base_predictions = self._map_chunks(self._predict_readings, base_fields)
        reading_count = base_predictions[0].numel()
        coefficients = base_fields.new_zeros(0, error.size)
        responses = base_predictions.new_zeros(0, reading_count)
        for rank in constants.MARGINAL_RANKS:
            new_count = rank + validation_count - len(coefficients)
            new_coefficients = sample_normal_like(base_fields.new_empty(new_count, error.size), rng)
            indices = torch.arange(new_count, device=base_fields.device) % len(base_fields)
            fields = base_fields[indices] + error(new_coefficients, self.scale)
            predictions = self._map_chunks(self._predict_readings, fields)
            changes = self.noise.normal_scores(predictions, base_predictions[indices]).flatten(1)
            is_solved = changes.isfinite().all(1)
            coefficients = torch.cat([coefficients, new_coefficients[is_solved]])
            responses = torch.cat([responses, changes[is_solved]])
            if len(responses) < rank // 2:
                raise ValueError(
                    "The model returned NaN for most fields near the prior's. Check that it can be "
                    "solved for the examples, or pass generator_error=False."
                )
            self.basis = torch.linalg.qr(responses[validation_count:].T).Q
            validation_rows = responses[:validation_count]
            residuals = validation_rows - validation_rows @ self.basis @ self.basis.T
            isotropic_dimension = max(reading_count - self.basis.shape[1], 1)
            excluded_variance = float(residuals.square().sum()) / validation_count
            self.isotropic_variance = 1 + excluded_variance / isotropic_dimension
            is_accurate = self.isotropic_variance < 1 + constants.MAX_EXCLUDED_VARIANCE
            if is_accurate or time.perf_counter() > growth_deadline:
                break
        return coefficients, responses

    def _predict_readings(self, standardized_fields: Tensor) -> Tensor:
        scaling = self.prior.trained.scaling
        fields = scaling.restore_units(standardized_fields, bounded=self.clamps_fields)
        return self.problem.predict_reshaped(fields).double()

    def _compute_gradients(self, directions: Tensor) -> Tensor:
        """The gradient at `center` of the whitened readings along each row of `directions`."""
        with torch.enable_grad():
            fields = self.center.expand(len(directions), *self.prior.shape).clone().requires_grad_()
            prediction = self._predict_readings(fields)
            scores = self.noise.normal_scores(prediction, torch.zeros_like(prediction)).flatten(1)
            return torch.autograd.grad(scores, fields, directions)[0]

    def _estimate_jacobian(self, center_prediction: Tensor) -> Tensor:
        """`_compute_gradients` along `basis`, by forward differences."""
        step = constants.FINITE_DIFFERENCE_STEP

        def compute_differences(entry_indices: Tensor) -> Tensor:
            offsets = one_hot(entry_indices, self.center.numel()).unflatten(1, self.prior.shape)
            predictions = self._predict_readings(self.center + step * offsets.to(self.center))
            changes = self.noise.normal_scores(predictions, center_prediction).flatten(1)
            return changes @ self.basis / step

        entry_indices = torch.arange(self.center.numel(), device=center_prediction.device)
        rows = self._map_chunks(compute_differences, entry_indices).nan_to_num(0.0).T
        return rows.unflatten(1, self.prior.shape).to(self.center)

    def _map_chunks(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        return torch.cat([function(chunk) for chunk in split_chunks(rows, self.center.numel())])
