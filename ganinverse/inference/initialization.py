"""The context of latent-space inference, and its initialization by multi-start L-BFGS."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..mcmc.lbfgs import choose_starts, run_lbfgs, sort_optima
from ..networks.texture import TextureGenerator
from ..priors import AugmentedPrior, Prior, TrainedPrior
from ..priors.generator_error.constants import (
    MAX_LINEAR_RESIDUAL_VARIANCE,
    MAX_SAMPLED_COEFFICIENTS,
)
from ..problem.inverse_problem import InverseProblem, as_measurements
from ..problem.noise import GaussianNoise
from ..runtime.rng import make_rng, sample_seed
from ..runtime.validation import Array, validate_choice
from .encoding import encode_pixelwise_fits
from .log_density import LatentPosterior, probe_prediction
from .marginal_likelihood import MarginalLikelihood

#: The number of prior draws from which L-BFGS starts. Heuristic.
START_COUNT = 64
#: Without a gradient the draws are only ranked, so their number has this factor. Heuristic.
GRADIENT_FREE_START_FACTOR = 16
#: The iteration limit and the tolerance of each L-BFGS run. Heuristic.
MAX_ITERATIONS = 120
TOLERANCE = 1e-3
#: How often a texture's optima are encoded from a pixelwise fit, and optimized again. Heuristic.
ENCODING_STAGE_COUNT = 3

type GeneratorErrorMode = bool | Literal["sampled"]


@dataclass(frozen=True)
class InferenceContext:
    """What all measurements of one call share.

    Attributes:
        prior: Over the sampled latent, which includes the part of the generator error that is not
            integrated out.
        trained: The prior that the user gave, if `train_prior` made it.
        marginalised: Whether the additive generator error is integrated out.
    """

    problem: InverseProblem
    prior: Prior
    trained_prior: TrainedPrior | None
    is_marginalized: bool
    differentiable: bool
    device: torch.device

    @classmethod
    def from_arguments(
        cls,
        problem: InverseProblem,
        prior: Prior,
        y: Array,
        generator_error: GeneratorErrorMode,
        device: torch.device,
    ) -> tuple[InferenceContext, Tensor, bool]:
        """The context, the validated ``(n, *shape)`` measurements, and whether `y` was just one."""
        validate_choice(generator_error, "generator_error", (True, False, "sampled"))
        # A posterior decodes its draws lazily, so later changes to the user's prior must not apply.
        prior = copy.deepcopy(prior).to(device) if isinstance(prior, Prior) else prior
        shape, differentiable = probe_prediction(problem, prior, device)
        measurements, is_single = as_measurements(y, shape)
        problem.nominal_noise.check_measurement(measurements)
        trained = prior if isinstance(prior, TrainedPrior) else None
        marginalised = bool(
            trained and generator_error is True and isinstance(problem.noise, GaussianNoise)
        )
        is_small = trained is not None and trained.error.size <= MAX_SAMPLED_COEFFICIENTS
        if trained and is_small and marginalised and differentiable:
            marginalised = _is_linear_in_error(
                problem, AugmentedPrior(trained, samples_additive_error=False), device
            )
        if trained and generator_error:
            prior = AugmentedPrior(trained, samples_additive_error=not marginalised)
        context = cls(problem, prior, trained, marginalised, differentiable, device)
        return context, measurements, is_single

    @property
    def has_one_mode(self) -> bool:
        """Whether the posterior is known to be Gaussian. No search can exclude a second mode."""
        return (
            self.prior.is_gaussian
            and isinstance(self.problem.noise, GaussianNoise)
            and self.problem.model_info.is_linear
            and self.differentiable
        )

    def build_density(
        self, measurement: Tensor, marginal: MarginalLikelihood | None = None
    ) -> LatentPosterior:
        if marginal is not None:  # A checkpoint does not store its problem and prior.
            assert isinstance(self.prior, AugmentedPrior)
            marginal.problem = self.problem
            marginal.prior = self.prior
        return LatentPosterior(
            self.problem,
            self.prior,
            measurement.to(self.device),
            marginal,
            differentiable=self.differentiable,
        )

    async def find_starts(
        self,
        measurement: Tensor,
        chains: int,
        deadline: float,
        rng: torch.Generator,
        candidates: int | None = None,
    ) -> tuple[LatentPosterior, Tensor, Tensor]:
        """The density, the ``(chains, latent_dim)`` initial latents, and all finite optima.

        A marginalized generator error is linearized near the optima. Without a gradient, prior
        draws take the place of optima. `candidates` overrides the number of L-BFGS starts.
        """

        has_encoder = self.has_encoder
        start_factor = 1 if self.differentiable else GRADIENT_FREE_START_FACTOR
        start_count = chains if has_encoder else max(START_COUNT, 2 * chains) * start_factor
        latents = torch.randn(
            1 if self.has_one_mode else candidates or start_count,
            self.prior.latent_dim,
            generator=rng,
            dtype=torch.float64,
        ).to(self.device)
        probe_rng = self.is_marginalized and make_rng(sample_seed(rng), "probes", self.device)
        # Linearize first at the prior's fields, then at those that fit the measurement.
        stage_count = 1 + (ENCODING_STAGE_COUNT if has_encoder else self.is_marginalized)
        for stage in range(stage_count):
            now = time.perf_counter()
            stage_deadline = now + (deadline - now) / (stage_count - stage)
            marginal = pixel_fits = None
            if stage and has_encoder:
                assert isinstance(self.prior, AugmentedPrior)
                readings = measurement.to(self.device, torch.float64)
                latents, pixel_fits = encode_pixelwise_fits(
                    self.problem, self.prior, readings, latents, (now + stage_deadline) / 2
                )
            if probe_rng:
                assert isinstance(self.prior, AugmentedPrior)
                marginal = MarginalLikelihood(
                    self.problem,
                    self.prior,
                    latents[:START_COUNT],
                    probe_rng,
                    stage_deadline,
                    differentiable=self.differentiable,
                    fits_measurement=stage > 0 and self.differentiable,
                    pixel_fits=None if pixel_fits is None else pixel_fits[:START_COUNT],
                )
            posterior = self.build_density(measurement, marginal)
            # The noise level stays at its guess: with few readings, the joint optimum has no noise.
            density = posterior.create_log_density(level=0.0)
            iterations = MAX_ITERATIONS if self.differentiable else 0
            optima = sort_optima(
                await run_lbfgs(density, latents, iterations, TOLERANCE, stage_deadline)
            )
            latents = choose_starts(optima, chains).position
            if time.perf_counter() > deadline:
                break
        return posterior, latents, optima.position[optima.log_density.isfinite()]

    @property
    def has_encoder(self) -> bool:
        """Whether `encode_pixelwise_fits` applies."""
        return (
            self.differentiable
            and isinstance(self.prior, AugmentedPrior)
            and isinstance(self.prior.trained.generator, TextureGenerator)
        )


def _is_linear_in_error(
    problem: InverseProblem, prior: AugmentedPrior, device: torch.device
) -> bool:
    """Whether the linearization error in the additive error is small relative to the noise."""
    rng = make_rng(0, "linearity", device)
    latents = torch.randn(START_COUNT, prior.latent_dim, generator=rng, device=device)
    marginal = MarginalLikelihood(
        problem, prior, latents, rng, math.inf, differentiable=True, fits_measurement=True
    )
    return bool((marginal.residual_covariance.diagonal() < MAX_LINEAR_RESIDUAL_VARIANCE).all())
