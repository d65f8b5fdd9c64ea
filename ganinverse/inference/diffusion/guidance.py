"""The estimate of a clean field from both its noisy version and the measurement."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...checks.residuals import rescale_residuals
from ...mcmc.base import LogDensity, compute_value_and_gradient
from ...mcmc.lbfgs import maximize_lbfgs
from ...priors.diffusion.error import AngleTransform
from ...priors.diffusion.prior import DiffusionPrior
from ...problem.inverse_problem import InverseProblem
from ...problem.noise import UnknownLevel
from ...runtime.cuda_graphs import CudaGraphFunction
from ...runtime.rng import sample_normal_like
from ...runtime.torch_modes import InferenceTensorAdapter
from . import thresholds


class LocalModel(NamedTuple):
    """Each draw's local prior, a Gaussian over the angles, and its likelihood.

    Attributes:
        center: ``(n, *shape)``.
        spectrum, channel_scales: Those of `DenoisingError` at one level.
        measurements: ``(n, *output_shape)`` or ``(1, *output_shape)``.
        noise_latents: ``(n,)``, each draw's latent of an `UnknownLevel`. Other noise ignores it.
    """

    center: Tensor
    spectrum: Tensor
    channel_scales: Tensor
    measurements: Tensor
    noise_latents: Tensor


class GuidedEstimate(NamedTuple):
    """The maximum of each draw's local posterior.

    Attributes:
        fields: ``(n, *shape)``, standardized.
        coefficients: ``(n, d)``, its whitened offset from the local prior's center. It is zero
            where the model failed.
    """

    fields: Tensor
    coefficients: Tensor


class Guidance:
    """Maximizes the local posteriors of a batch of draws, by L-BFGS with the model's gradient.

    Attributes:
        evaluation_count: The gradients so far, one for each draw and iteration.
        has_failed_solves: A scalar, whether the model has failed in any of them.
    """

    def __init__(self, problem: InverseProblem, prior: DiffusionPrior) -> None:
        self.problem = problem
        self.prior = prior
        self.transform = AngleTransform(prior.denoiser)
        self.unknown_noise = problem.noise if isinstance(problem.noise, UnknownLevel) else None
        self.evaluation_count = 0
        self.has_failed_solves = torch.zeros((), dtype=torch.bool, device=prior.device)
        self._has_logarithm = bool(prior.scaling.logarithmic.any())
        self._log_likelihood = InferenceTensorAdapter(problem.nominal_noise.log_likelihood)
        self._value_and_gradient = CudaGraphFunction(self._compute_value_and_gradient)

    def maximize_posterior(
        self, model: LocalModel, initial_fields: Tensor, iteration_count: int, deadline: float
    ) -> GuidedEstimate:
        """Start from standardized `initial_fields`."""
        offsets = (self.transform.to_angles(initial_fields) - model.center) / model.channel_scales
        initial = (self.prior.denoiser.basis.to_coefficients(offsets) / model.spectrum).flatten(1)

        def evaluate_model(coefficients: Tensor) -> tuple[Tensor, Tensor]:
            values, gradients = self._value_and_gradient(coefficients, *model)
            self.has_failed_solves |= values.isnan().any()
            return values, gradients

        density = LogDensity(evaluate_model)
        state = maximize_lbfgs(density, initial, iteration_count, thresholds.TOLERANCE, deadline)
        self.evaluation_count += density.evaluation_count
        coefficients = state.position * state.log_density.isfinite()[:, None]
        return GuidedEstimate(self._decode_fields(model, coefficients), coefficients)

    def perturb_model(self, model: LocalModel, rng: torch.Generator) -> LocalModel:
        """A model whose maximum is a draw from `model`'s posterior, if that is Gaussian."""
        originals = model.measurements.expand(len(model.center), *model.measurements.shape[1:])
        measurements = self.problem.nominal_noise.perturb_measurements(originals, rng)
        if self.unknown_noise:
            factors = self.unknown_noise.factor(model.noise_latents)
            measurements = rescale_residuals(originals, measurements, 1 / factors)
        center = self._decode_angles(model, sample_normal_like(model.center, rng))
        return model._replace(center=center, measurements=measurements)

    def update_noise_latents(
        self, model: LocalModel, estimate: GuidedEstimate, rng: torch.Generator
    ) -> Tensor:
        """One Langevin step of an unknown level's latent, scaled by its Fisher information.

        The estimate's residual lacks one unit of variance for each direction that it has fitted.
        The squared norm of its coefficients has that count as its mean, and restores it.
        """
        if not self.unknown_noise:
            return model.noise_latents
        predictions = self._predict_readings(model, estimate.fields)
        _, gradients = compute_value_and_gradient(
            lambda latents: self._compute_log_likelihood(
                model._replace(noise_latents=latents), predictions
            ),
            model.noise_latents,
        )
        slope = float(self.unknown_noise.factor(torch.ones(())).log())
        gradients += slope * estimate.coefficients.square().sum(1) - model.noise_latents
        precision = 1 + 2 * model.measurements[0].numel() * slope**2
        rate = thresholds.NOISE_LATENT_RATE
        drift = (rate * gradients / precision).clamp(-1 / slope, 1 / slope).nan_to_num(0.0)
        diffusion = math.sqrt(rate * (2 - rate) / precision) * sample_normal_like(drift, rng)
        return model.noise_latents + drift + diffusion

    def _compute_value_and_gradient(
        self, coefficients: Tensor, *model_tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        log_density = partial(self._compute_log_density, LocalModel(*model_tensors))
        return compute_value_and_gradient(log_density, coefficients)

    def _compute_log_density(self, model: LocalModel, coefficients: Tensor) -> Tensor:
        predictions = self._predict_readings(model, self._decode_fields(model, coefficients))
        return self._compute_log_likelihood(model, predictions) - coefficients.square().sum(1) / 2

    def _decode_fields(self, model: LocalModel, coefficients: Tensor) -> Tensor:
        return self.transform.to_fields(self._decode_angles(model, coefficients))

    def _decode_angles(self, model: LocalModel, coefficients: Tensor) -> Tensor:
        scaled = model.spectrum * coefficients.to(model.center.dtype).view_as(model.center)
        offsets = self.prior.denoiser.basis.to_fields(scaled)
        return torch.addcmul(model.center, offsets, model.channel_scales)

    def _predict_readings(self, model: LocalModel, standardized_means: Tensor) -> Tensor:
        if self._has_logarithm:
            variances = model.channel_scales.square() * model.spectrum.square().mean()
            standardized_means = self.transform.correct_log_means(standardized_means, variances)
        fields = self.prior.scaling.restore_units(standardized_means)
        return self.problem.predict_reshaped(fields).double()

    def _compute_log_likelihood(self, model: LocalModel, predictions: Tensor) -> Tensor:
        if not self.unknown_noise:
            return self._log_likelihood(model.measurements, predictions)
        factors = self.unknown_noise.factor(model.noise_latents)
        predictions = rescale_residuals(model.measurements, predictions, factors)
        log_determinants = predictions[0].numel() * factors.log()
        return self._log_likelihood(model.measurements, predictions) - log_determinants
