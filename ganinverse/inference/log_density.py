"""The posterior density of a prior's latent."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..checks.residuals import rescale_residuals
from ..linalg.pca import compute_leading_directions
from ..mcmc.base import LogDensity
from ..priors import Prior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import UnknownLevel
from ..refinement.likelihood import MeasurementLikelihood
from ..runtime.chunking import get_chunk_size, map_rows, subsample_evenly
from ..runtime.devices import disable_reduced_precision
from ..runtime.rng import make_rng
from ..runtime.torch_modes import InferenceTensorAdapter, suspend_caller_modes
from . import thresholds
from .batching import BatchableFunction
from .error_sampling import ConditionalErrorSampler
from .marginal_likelihood import MarginalLikelihood


class LatentPosterior:
    """log p(y | model(prior(z))) - |z|^2 / 2, summed in float64.

    A position is the latent z. If the noise level is unknown, it has one more standard normal
    coordinate, which determines that level.

    Args:
        marginal: Replaces the problem's noise, to integrate out a generator's error.
    """

    def __init__(
        self,
        problem: InverseProblem,
        prior: Prior,
        measurement: Tensor,
        marginal: MarginalLikelihood | None = None,
        *,
        differentiable: bool = True,
    ) -> None:
        self.problem = problem
        self.prior = prior
        self.measurement = measurement.double()
        self.marginal = marginal
        self.differentiable = differentiable
        self.noise = marginal or problem.nominal_noise
        self.unknown_noise = problem.noise if isinstance(problem.noise, UnknownLevel) else None
        self._log_likelihood = InferenceTensorAdapter(self.noise.log_likelihood)

    def __call__(self, position: Tensor) -> Tensor:
        return self.compute_log_density(position, self.predict(position))

    def predict(self, position: Tensor) -> Tensor:
        """The ``(n, *output_shape)`` noise-free readings of ``(n, d)`` positions."""
        return predict_from_latent(self.problem, self.prior, self.get_latent(position))

    def predict_fields(self, fields: Tensor) -> Tensor:
        return self.problem.predict_reshaped(fields.to(self.measurement.device))

    def compute_log_density(self, position: Tensor, prediction: Tensor) -> Tensor:
        """The ``(n,)`` log densities of positions whose `prediction` is known."""
        log_density = -0.5 * position.square().sum(1)
        if (noise_factors := self.compute_noise_factors(position)) is not None:
            prediction = rescale_residuals(self.measurement, prediction, noise_factors)
            log_density = log_density - self.measurement.numel() * noise_factors.log()
        return log_density + self._log_likelihood(self.measurement, prediction)

    def create_log_density(self, level: float | None = None) -> LogDensity:
        """This density for the samplers, with a new evaluation count.

        Args:
            level: Fixes the noise level's coordinate, so that a position is the latent alone.
        """
        function = BatchableFunction(self, level if self.unknown_noise else None)
        return LogDensity(function, is_differentiable=self.differentiable)

    def compute_log_evidence(self, log_integral: float) -> float:
        """log p(y), from the logarithm of this density's integral."""
        dimension = self.prior.latent_dim + bool(self.unknown_noise)
        return log_integral - dimension / 2 * math.log(2 * math.pi)

    def create_field_source(
        self, positions: Tensor, seed: int | None
    ) -> Callable[[], Iterator[Tensor]]:
        """A function that iterates over the positions' fields in chunks, the same on each call.

        A marginalized generator error is sampled with `seed`, or else set to its mode.
        """
        latents = self.get_latent(positions)
        field_size = math.prod(self.prior.shape)
        device = self.measurement.device
        chunk_size = get_chunk_size(field_size, device)
        # The function may run after the entry point has returned, outside its precision settings.
        if (marginal := self.marginal) is None:
            decode = disable_reduced_precision()(torch.no_grad()(self.prior.forward))
            return lambda: (decode(chunk.to(device)) for chunk in latents.split(chunk_size))
        innovations = map_rows(
            lambda chunk: marginal.compute_innovations(self.measurement, self.predict(chunk)),
            positions,
            field_size,
            device,
        )
        likelihood = None
        if marginal.is_approximate:
            likelihood = MeasurementLikelihood(self.problem, self.measurement)
        sample_fields = suspend_caller_modes()(self.error_sampler.sample_fields)
        sample_fields = disable_reduced_precision()(sample_fields)

        def iterate_chunks() -> Iterator[Tensor]:
            rng = None if seed is None else make_rng(seed, "generator error", device)
            for chunks in zip(
                latents.split(chunk_size), innovations.split(chunk_size), strict=True
            ):
                yield sample_fields(*chunks, rng, likelihood)

        return iterate_chunks

    def compute_principal_components(self, positions: Tensor, rng: torch.Generator) -> Tensor:
        """``(n, k)`` coordinates of the generated fields along their principal directions."""
        latents = self.get_latent(positions)
        field_size = math.prod(self.prior.shape)
        device = self.measurement.device
        extra_count = min(thresholds.MAX_EXTRA_PCA_DRAWS, thresholds.MAX_PCA_VALUES // field_size)
        subset = subsample_evenly(latents, thresholds.MIN_PCA_DRAWS + extra_count)
        fields = map_rows(self.prior, subset, field_size, device).to(device)
        directions = compute_leading_directions(fields, rng, thresholds.MONITORED_COMPONENT_COUNT)
        return map_rows(
            lambda chunk: (self.prior(chunk) - fields[0]).flatten(1) @ directions,
            latents,
            field_size,
            device,
        ).double()

    def compute_noise_level(self, positions: Tensor) -> Tensor | None:
        """Each position's noise level, or None if the level is known."""
        return self.unknown_noise.level(positions[..., -1]) if self.unknown_noise else None

    def compute_noise_factors(self, position: Tensor) -> Tensor | None:
        """Each position's multiple of the nominal noise level, or None if the level is known."""
        return self.unknown_noise.factor(position[:, -1]) if self.unknown_noise else None

    def get_latent(self, position: Tensor) -> Tensor:
        return position[..., : self.prior.latent_dim]

    def to_position(self, latent: Tensor, level: float = 0.0) -> Tensor:
        """`get_latent`, with `level` appended as the noise level's coordinate if there is one."""
        return (
            torch.nn.functional.pad(latent, (0, 1), value=level) if self.unknown_noise else latent
        )

    @cached_property
    def error_sampler(self) -> ConditionalErrorSampler:
        assert self.marginal is not None
        return ConditionalErrorSampler(self.marginal)


def predict_from_latent(problem: InverseProblem, prior: Prior, latent: Tensor) -> Tensor:
    """model(prior(latent)), in float64."""
    return problem.predict_reshaped(prior(latent)).double()


def probe_prediction(
    problem: InverseProblem, prior: Prior, device: torch.device
) -> tuple[tuple[int, ...], bool]:
    """A prediction's shape and whether it has a gradient, which only a call of the model shows.

    It raises ValueError if the prior, the model and the noise are incompatible.
    """
    if not isinstance(problem, InverseProblem) or not isinstance(prior, Prior):
        raise ValueError(
            f"Expected an InverseProblem and then a prior, but got {type(problem).__name__} and "
            f"{type(prior).__name__}. Wrap a generator of your own in LatentPrior."
        )
    expected_shape = problem.input_shape or prior.shape
    if [n for n in expected_shape if n > 1] != [n for n in prior.shape if n > 1]:
        raise ValueError(
            f"The model takes fields of shape {expected_shape}, but the prior makes {prior.shape}. "
            "Give both the same grid."
        )
    problem.check_positivity(prior.lowest_example, "The prior's examples")
    latent = torch.zeros(2, prior.latent_dim, dtype=torch.float64, device=device)
    try:
        with torch.enable_grad():
            prediction = predict_from_latent(problem, prior, latent.clone().requires_grad_())
    except RuntimeError as error:
        # torch has no exception type for a NumPy conversion of a tensor that requires a gradient.
        if "numpy()" not in str(error):
            raise
        with torch.no_grad():
            prediction = predict_from_latent(problem, prior, latent)
    shape = tuple(prediction.shape[1:])
    if math.prod(shape) == 0:
        raise ValueError(f"The model returned no readings: its output has shape {shape}.")
    problem.nominal_noise.check(shape)
    return shape, prediction.requires_grad and problem.model_info.is_differentiable
