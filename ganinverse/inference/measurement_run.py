"""Latent-space MCMC for one measurement: run the sampler, then build the posterior."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..mcmc.base import LogDensity
from ..mcmc.chains import Chains
from ..mcmc.laplace import Gaussian
from ..mcmc.lbfgs import run_lbfgs
from ..posterior.diagnostics import Diagnostics
from ..posterior.result import Posterior
from ..runtime.budget import MIN_SECONDS, Budget
from ..runtime.chunking import get_chunk_size
from ..runtime.rng import make_rng, sample_seed
from ..storage.checkpoint import Checkpoint
from ..storage.schema import register_checkpoint_type
from . import thresholds
from .controller import SamplerController, SamplerOutput, StopReason, diagnose_with_log_density
from .departure import add_departure
from .distributed import await_on_rank_zero, distribute_chains
from .initialization import InferenceContext
from .log_density import LatentPosterior
from .marginal_likelihood import MarginalLikelihood
from .missing_data import drop_missing_readings, restore_missing_readings
from .options import SamplerConfig
from .postprocessing import assemble_posterior
from .prior_checks import check_bayes_factor, estimate_baseline_evidence

FUNNEL_MESSAGE = (
    "The chains could not reach small noise levels, as happens when the field can fit the readings "
    "exactly. Give the level, narrow it with within, or raise target_acceptance."
)

DIFFUSION_ADVISORY = (
    "If the fields are sharp and the noise is low, a prior from train_prior(objective='diffusion') "
    "usually fits more closely, and it needs no MCMC."
)


@register_checkpoint_type
class SamplingResult(NamedTuple):
    """What `build_posterior` needs of a run, which another rank or process may have made.

    Attributes:
        baseline_log_evidence: The fitted Gaussian's log evidence, if `output` has an evidence.
        map_position: The position with the highest known density.
    """

    output: SamplerOutput
    marginal: MarginalLikelihood | None
    baseline_log_evidence: float | None
    map_position: Tensor
    evaluation_count: int
    seconds: float


@dataclass(frozen=True)
class MeasurementRun:
    """The sampling of one measurement.

    Attributes:
        measurement: With NaN for missing readings.
        checkpoint: The whole call's checkpoint, in which this run has the entry and scope `name`.
        progress: Whether Pyro shows its progress bar; None for only on a terminal.
    """

    context: InferenceContext
    config: SamplerConfig
    measurement: Tensor
    seed: int
    checkpoint: Checkpoint
    name: str
    progress: bool | None

    async def run_sampler(
        self, deadline: float, batch_size: int, report_progress: Callable[[float], object]
    ) -> SamplingResult:
        """Find initial positions, sample, and estimate the MAP and the baseline's evidence.

        Args:
            deadline: The value of `time.perf_counter` at which the posterior should be built.
            batch_size: The number of measurements that share the time until then.
            report_progress: Receives the completed fraction.
        """
        context, readings = drop_missing_readings(self.context, self.measurement)
        start_time = time.perf_counter()
        seconds = max(deadline - start_time, MIN_SECONDS)
        start_rng = make_rng(self.seed, "starts")
        mcmc_rng = make_rng(self.seed, "mcmc", context.device)
        checkpoint = self.checkpoint.create_scope(self.name, start_rng, mcmc_rng)

        async def find_starts() -> tuple[MarginalLikelihood | None, Tensor, Tensor]:
            search_deadline = start_time + thresholds.START_SEARCH_TIME_FRACTION * seconds
            posterior, starts, optima = await context.find_starts(
                readings, self.config.start_count, search_deadline, start_rng
            )
            return posterior.marginal, starts, optima

        marginal, starts, optima = await await_on_rank_zero(
            partial(checkpoint.load_or_await, "starts", find_starts)
        )
        posterior = context.build_density(readings, marginal)
        config = self.config
        if marginal and marginal.is_approximate:  # Each stored draw then costs tens of gradients.
            draw_count = int(thresholds.STORED_DRAWS_PER_ESS * config.ess)
            config = replace(config, max_stored_draws=draw_count)
        reserved_fraction = _estimate_reserved_fraction(posterior, starts, seconds, batch_size)
        sampling_deadline = start_time + seconds * (1 - reserved_fraction)

        async def sample(density: LogDensity) -> SamplingResult:
            budget = Budget(
                seconds=sampling_deadline - time.perf_counter(),
                evaluations=self.config.max_evaluations,
                get_evaluation_count=lambda: density.evaluation_count,
            )
            # Transitions that were rejected during a simulator outage must not be resumed from.
            chain_checkpoint = checkpoint.create_scope("chains", budget, density)
            chain_checkpoint = chain_checkpoint.add_condition(density.is_operational)
            monitor_fn = partial(posterior.compute_principal_components, rng=start_rng)
            controller = SamplerController(
                density,
                config,
                budget,
                monitor_fn,
                mcmc_rng,
                chain_checkpoint,
                report_progress,
            )
            initial = posterior.to_position(starts)
            if self.config.uses_pyro:
                output = self._run_pyro(posterior, initial, sample_seed(start_rng))
            else:
                output = await controller.sample(initial, posterior.to_position(optima))
            map_deadline = sampling_deadline + thresholds.MAP_TIME_FRACTION * seconds
            map_position = await _find_map_position(
                posterior, output.chains, starts[0], controller.main_mode, map_deadline
            )
            baseline_log_evidence = None
            if output.evidence is not None:
                baseline_deadline = sampling_deadline + thresholds.BASELINE_TIME_FRACTION * seconds
                baseline_log_evidence = await estimate_baseline_evidence(
                    context, readings, baseline_deadline, mcmc_rng
                )
            report_progress(1.0)
            return SamplingResult(
                output,
                marginal,
                baseline_log_evidence,
                map_position,
                evaluation_count=max(output.chains.gradients, density.evaluation_count),
                seconds=time.perf_counter() - start_time + checkpoint.resumed_seconds,
            )

        return await distribute_chains(posterior.create_log_density(), sample, context.device)

    @torch.no_grad()
    def build_posterior(
        self, result: SamplingResult, max_stored_values: int, deadline: float
    ) -> Posterior:
        """The posterior of the fields, which stores at most `max_stored_values` of their values.

        Args:
            deadline: The value of `time.perf_counter` by which a departure must be complete.
        """
        context, readings = drop_missing_readings(self.context, self.measurement)
        start_time = time.perf_counter()
        density = context.build_density(readings, result.marginal)
        output = result.output
        chains = output.chains
        evidence = output.evidence and output.evidence._replace(
            log=density.compute_log_evidence(output.evidence.log)
        )
        failed_checks = check_bayes_factor(evidence, result.baseline_log_evidence)
        unstable_count = chains.divergences - chains.failures
        if density.unknown_noise and unstable_count > thresholds.MAX_FUNNEL_DIVERGENCES:
            failed_checks = (FUNNEL_MESSAGE, *failed_checks)
        advisories = []
        if output.stop_reason.is_budget_exhausted and not output.diagnostics.converged:
            advisories.append(
                f"Sampling ended because {output.stop_reason.value}. Increase budget or minutes."
            )
        posterior = assemble_posterior(
            context,
            density,
            readings,
            chains.values.flatten(0, 1),
            result.map_position,
            Diagnostics(output.diagnostics, None, failed_checks, tuple(advisories)),
            max_stored_values,
            make_rng(self.seed, "fields"),
            has_bounds_test=not output.is_tempered,
        )
        has_alternative = context.trained_prior is not None and context.differentiable
        if (
            has_alternative
            and context.prior.field_spec.is_grid
            and not posterior.diagnostics.trusted
        ):
            diagnostics = posterior.diagnostics.add_results(advisories=[DIFFUSION_ADVISORY])
            posterior = replace(posterior, diagnostics=diagnostics)
        settings: dict[str, str | int | float] = {
            "sampler": output.method,
            "ended": output.stop_reason.value,
            "chains": chains.values.shape[0],
            "draws per chain": chains.values.shape[1],
            "gradients": result.evaluation_count,
            "seed": self.checkpoint.seed,
            "seconds": round(result.seconds + time.perf_counter() - start_time, 1),
        }
        if result.baseline_log_evidence is not None:
            settings["log evidence of the fitted Gaussian, at least"] = round(
                result.baseline_log_evidence, 1
            )
        latent_dim = (context.trained_prior or context.prior).latent_dim
        posterior = replace(
            posterior,
            settings={**posterior.settings, **settings},
            latent=output.diagnostics.quantities[..., :latent_dim],
            log_density=chains.log_density,
            noise_level=density.compute_noise_level(chains.values),
            evidence=evidence,
        )
        seconds_per_evaluation = result.seconds / max(result.evaluation_count, 1)
        posterior = add_departure(
            posterior,
            context,
            self.seed,
            keeps_all_draws=self.config.draws is not None,
            max_evaluation_count=(deadline - time.perf_counter()) / seconds_per_evaluation,
        )
        return restore_missing_readings(posterior, self.measurement)

    def _run_pyro(self, posterior: LatentPosterior, initial: Tensor, seed: int) -> SamplerOutput:
        # Pyro is slow to import, and only this back end needs it.
        from .pyro_backend import sample_with_pyro

        config = self.config
        assert config.draws is not None
        chains = sample_with_pyro(
            posterior,
            initial,
            draws=config.draws,
            warmup=thresholds.PYRO_WARMUP_COUNT if config.warmup is None else config.warmup,
            seed=seed,
            target_acceptance=config.target_acceptance,
            max_steps=config.max_steps,
            progress=sys.stderr.isatty() if self.progress is None else self.progress,
        )
        diagnostics = diagnose_with_log_density(chains)
        return SamplerOutput(
            chains, diagnostics, None, "Pyro's NUTS", StopReason.DRAW_COUNT_REACHED
        )


def _estimate_reserved_fraction(
    posterior: LatentPosterior, latents: Tensor, seconds: float, batch_size: int
) -> float:
    """The fraction of `seconds` for the MAP estimate, the baseline, the fields and diagnostics."""
    if seconds == math.inf:
        return 0.0
    reserved_seconds = batch_size * (
        thresholds.POSTPROCESSING_SECONDS
        + thresholds.EXPECTED_FIELD_COUNT * _measure_seconds_per_field(posterior, latents)
        + thresholds.DIAGNOSTIC_SECONDS * posterior.prior.latent_dim
    )
    fraction = thresholds.MIN_RESERVED_TIME_FRACTION + reserved_seconds / seconds
    return min(fraction, thresholds.MAX_RESERVED_TIME_FRACTION)


def _measure_seconds_per_field(posterior: LatentPosterior, latents: Tensor) -> float:
    """The time to sample a marginalized generator error: several gradients on a large grid."""
    if posterior.marginal is None:
        return 0.0
    # A batch of a few small fields would measure only the fixed overhead.
    chunk_size = get_chunk_size(math.prod(posterior.prior.shape), latents.device)
    max_count = len(latents) if posterior.marginal.is_approximate else thresholds.MAX_TIMED_FIELDS
    indices = torch.arange(min(chunk_size, max_count)) % len(latents)
    iterate_fields = posterior.create_field_source(posterior.to_position(latents[indices]), None)
    start_time = time.perf_counter()
    field_count = len(next(iterate_fields()).cpu())
    return (time.perf_counter() - start_time) / field_count


async def _find_map_position(
    posterior: LatentPosterior,
    chains: Chains,
    start: Tensor,
    main_mode: Gaussian | None,
    deadline: float,
) -> Tensor:
    """The better of two L-BFGS optima: from the best draw, and from `main_mode` or else `start`.

    An unknown noise level is fixed at its posterior median.
    """
    positions = chains.values.flatten(0, 1)
    best_draw = positions[chains.log_density.argmax()].to(start.device)
    if not posterior.differentiable:
        return best_draw
    level = float(positions[:, -1].median())
    metric = None
    if main_mode is not None and not posterior.unknown_noise:
        start, metric = main_mode
    optima = await run_lbfgs(
        posterior.create_log_density(level),
        torch.stack([start, posterior.get_latent(best_draw)]),
        thresholds.MAP_ITERATIONS,
        thresholds.MAP_TOLERANCE,
        deadline,
        metric,
    )
    return posterior.to_position(optima.position[optima.log_density.argmax()], level)
