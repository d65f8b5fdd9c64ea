"""Validation and defaults of the options of `sample_posterior`."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..mcmc.diagnostics import MIN_ESS
from ..mcmc.sampling import KERNELS, check_storage
from ..posterior.draws import MAX_STORED_VALUES
from ..priors import DiffusionPrior, Prior
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import Noise
from ..runtime.budget import convert_minutes
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.distributed import get_process_group
from ..runtime.validation import Array, validate_choice, validate_integer, validate_probability
from . import thresholds
from .diffusion.options import AnnealingConfig, create_annealing_config
from .initialization import InferenceContext


@dataclass(frozen=True)
class SamplerConfig:
    """The validated options of `sample_posterior`. None leaves a choice to the controller.

    Attributes:
        extra_evaluation_limit: Up to this many evaluations, a run continues past `ess`.
        max_stored_draws: The most draws that a run of open length stores, unless it is tempered.
        max_evaluations: The evaluation limit for one measurement; infinite if there is none.
        default_evaluation_limit: That limit by default. It alone affects the choice of sampler.
        start_count: The number of initial positions: `chains`, or the device's default.
    """

    kernel: str | None
    tempering: bool | None
    chains: int | None
    draws: int | None
    warmup: int | None
    ess: float
    target_acceptance: float
    max_steps: int
    extra_evaluation_limit: int
    max_stored_draws: int
    max_evaluations: float
    default_evaluation_limit: int
    start_count: int
    uses_pyro: bool

    def get_buffer_capacity(self, chain_count: int) -> int:
        """The number of draws that each of `chain_count` chains stores."""
        return self.draws or max(
            self.max_stored_draws // chain_count, thresholds.MIN_BUFFER_CAPACITY
        )


@dataclass(frozen=True)
class SamplingRequest:
    """The validated arguments of one call of `sample_posterior`.

    Attributes:
        measurements: ``(n, *output_shape)``.
        is_single: Whether `y` was one measurement, without a leading axis.
        config: Its type selects guided diffusion or MCMC.
    """

    context: InferenceContext
    measurements: Tensor
    is_single: bool
    config: SamplerConfig | AnnealingConfig


@disable_reduced_precision()
def validate_sampling_options(
    problem: InverseProblem, prior: Prior, y: Array, *, as_diffusion: bool = False, **keywords: Any
) -> None:
    """Raise the error that `sample_posterior` would raise for these arguments, if any.

    It probes the model on a few fields. It does not sample, and it opens no checkpoint.

    Args:
        as_diffusion: `prior` is a placeholder for a diffusion prior that is not yet trained.
    """
    keywords = _get_defaults() | keywords
    del keywords["progress"]
    create_request(problem, prior, y, as_diffusion=as_diffusion, **keywords)


def create_request(
    problem: InverseProblem,
    prior: Prior,
    y: Array,
    *,
    seed: int | None,
    device: Device,
    as_diffusion: bool = False,
    **options: Any,
) -> SamplingRequest:
    """Validate the arguments of `sample_posterior`, and fill in the defaults.

    Without a gradient, a diffusion prior is sampled like any generator, by tempered pCN.
    """
    convert_minutes(options["minutes"])
    validate_choice(options["backend"], "backend", ("native", "pyro"))
    validate_choice(options["kernel"], "kernel", (None, *KERNELS))
    validate_choice(options["tempering"], "tempering", (None, True, False))
    if seed is not None:
        validate_integer(seed, "seed", minimum=0)
    context, measurements, is_single = InferenceContext.from_arguments(
        problem, prior, y, options["generator_error"], resolve_device(device)
    )
    config: SamplerConfig | AnnealingConfig
    if context.differentiable and (as_diffusion or isinstance(prior, DiffusionPrior)):
        if type(problem.nominal_noise).sample is Noise.sample:
            raise ValueError(
                f"A diffusion prior simulates noise, but {type(problem.nominal_noise).__name__} "
                "has no sample method. Give it one."
            )
        shape = (len(measurements), *prior.shape)
        config = create_annealing_config(options, _get_defaults(), shape, context.device)
    else:
        del options["generator_error"]
        config = _create_mcmc_config(context, len(measurements), **options)
    return SamplingRequest(context, measurements, is_single, config)


def _get_defaults() -> dict[str, Any]:
    # The entry point imports this module, and its signature is the one source of the defaults.
    from .latent_mcmc import sample_posterior

    parameters = inspect.signature(sample_posterior).parameters.values()
    return {item.name: item.default for item in parameters if item.kind is item.KEYWORD_ONLY}


def _create_mcmc_config(
    context: InferenceContext,
    measurement_count: int,
    *,
    ess: int,
    budget: int | None,
    minutes: float | None,
    tempering: bool | None,
    backend: str,
    kernel: str | None,
    chains: int | None,
    draws: int | None,
    warmup: int | None,
    target_acceptance: float,
    max_steps: int,
    checkpoint: object,
) -> SamplerConfig:
    field_size = math.prod(context.prior.shape)
    ess = validate_integer(ess, "ess", minimum=MIN_ESS)
    default_chain_count = get_default_chain_count(field_size, context.device)
    default_evaluation_limit = _get_default_evaluation_limit(field_size, default_chain_count)
    chains = None if chains is None else validate_integer(chains, "chains")
    if tempering is None and context.has_encoder:
        # Particles from the prior miss small features of a texture, which the encoder finds.
        tempering = False
    config = SamplerConfig(
        kernel=kernel,
        tempering=tempering,
        chains=chains,
        draws=None if draws is None else validate_integer(draws, "draws"),
        warmup=None if warmup is None else validate_integer(warmup, "warmup", minimum=0),
        ess=ess,
        target_acceptance=validate_probability(target_acceptance, "target_acceptance"),
        max_steps=validate_integer(max_steps, "max_steps"),
        extra_evaluation_limit=_get_extra_evaluation_limit(field_size, default_chain_count),
        max_stored_draws=_get_max_stored_draws(
            context, measurement_count, default_chain_count, ess
        ),
        max_evaluations=math.inf if minutes or draws else default_evaluation_limit,
        default_evaluation_limit=default_evaluation_limit,
        start_count=chains or default_chain_count,
        uses_pyro=backend == "pyro",
    )
    if config.uses_pyro:
        has_limits = (minutes, budget, checkpoint) != (None, None, None)
        if kernel == "hmc" or tempering or has_limits or ess != MIN_ESS:
            raise ValueError(
                "backend='pyro' runs NUTS for a fixed number of draws. Leave out kernel, "
                "tempering, ess, budget, minutes and checkpoint."
            )
        chains = chains or thresholds.PYRO_CHAIN_COUNT
        draws = config.draws or thresholds.PYRO_DRAW_COUNT
        config = replace(config, chains=chains, start_count=chains, draws=draws)
    _validate_combination(config, context, measurement_count)
    if budget is not None:
        config = replace(config, max_evaluations=validate_integer(budget, "budget"))
    return config


def get_default_chain_count(field_size: int, device: torch.device) -> int:
    """The chain count for fields of `field_size` values. Evaluation limits grow with it."""
    chain_count = thresholds.CPU_CHAIN_COUNT
    if device.type != "cpu":
        saturating_count = 2 ** (thresholds.GPU_SATURATION_VALUES // field_size).bit_length() // 2
        chain_count = min(
            max(saturating_count, thresholds.MIN_GPU_CHAIN_COUNT), thresholds.MAX_GPU_CHAIN_COUNT
        )
    return max(chain_count, chain_count // thresholds.MAX_SHARING_RANKS * get_process_group().size)


def _get_default_evaluation_limit(field_size: int, chain_count: int) -> int:
    limit = min(
        max(thresholds.DEFAULT_WORK_VALUES // field_size, thresholds.MIN_DEFAULT_EVALUATIONS),
        thresholds.MAX_DEFAULT_EVALUATIONS,
    )
    return limit * chain_count // thresholds.CPU_CHAIN_COUNT


def _get_extra_evaluation_limit(field_size: int, chain_count: int) -> int:
    limit = min(thresholds.EXTRA_WORK_VALUES // field_size, thresholds.MAX_EXTRA_EVALUATIONS)
    return limit * chain_count // thresholds.CPU_CHAIN_COUNT


def _get_max_stored_draws(
    context: InferenceContext, measurement_count: int, chain_count: int, ess: int
) -> int:
    divisor = max(measurement_count, thresholds.MIN_STORAGE_DIVISOR)
    storable_count = thresholds.MAX_STORED_LATENT_VALUES // divisor // context.prior.latent_dim
    if context.is_marginalized:  # Such fields are too costly to recompute for each summary.
        storable_count = min(storable_count, MAX_STORED_VALUES // math.prod(context.prior.shape))
    preferred_count = max(thresholds.STORED_DRAWS, thresholds.STORED_DRAWS_PER_CHAIN * chain_count)
    return max(min(storable_count, preferred_count), thresholds.STORED_DRAWS_PER_ESS * ess)


def _validate_combination(
    config: SamplerConfig, context: InferenceContext, measurement_count: int
) -> None:
    has_chain_options = config.kernel or config.chains or config.draws or config.warmup is not None
    requires_gradient = config.uses_pyro or has_chain_options or config.tempering is False
    if requires_gradient and not context.differentiable:
        raise ValueError(
            "The model's output has no gradient, so it is sampled by tempered pCN. Leave out "
            "backend, tempering, kernel, chains, draws and warmup, or write the model in torch."
        )
    if config.tempering and has_chain_options:
        raise ValueError(
            "tempering=True sets its own particles and moves. Leave out kernel, chains, draws and "
            "warmup, and use ess or budget."
        )
    if config.chains == 1 and not config.draws:
        raise ValueError("One chain cannot show convergence. Use two or more, or give draws.")
    draw_count = config.get_buffer_capacity(config.start_count)
    check_storage(measurement_count * config.start_count, draw_count, context.prior.latent_dim)
