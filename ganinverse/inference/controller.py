"""Sampler selection and the stopping rule, for a standard normal prior times a likelihood.

A single, nearly Gaussian mode is sampled by split HMC, which needs almost no warm-up. Otherwise HMC
starts from all competing optima. If its chains do not mix, or there is no gradient, tempered SMC
estimates the weights of the modes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from ..mcmc import pcn, smc
from ..mcmc.adaptation import extend_trajectories, run_warm_up
from ..mcmc.base import ChainState, Kernel, KernelParameters, LogDensity
from ..mcmc.chains import ChainBuffer, Chains, Evidence
from ..mcmc.diagnostics import MIN_ESS, ChainDiagnostics, estimate_min_ess, has_outlier_chain
from ..mcmc.evidence import estimate_bridge_evidence
from ..mcmc.laplace import Gaussian
from ..mcmc.mixture import LaplaceMixture, fit_laplace_mixture
from ..mcmc.runner import run_block
from ..mcmc.sampling import KERNELS, load_buffer, record_transitions
from ..runtime.budget import Budget
from ..storage.checkpoint import Checkpoint
from ..storage.schema import register_checkpoint_type
from . import thresholds
from .options import SamplerConfig

MISSING_MODE_MESSAGE = (
    "Optimization found a narrow mode whose mass tempering underestimated, so the draws omit "
    "part of the posterior. Increase budget, or compare with tempering=False."
)
INCOMPLETE_TEMPERING_MESSAGE = (
    "Tempering was cut short before its last temperature. Increase budget or minutes."
)


@register_checkpoint_type
class StopReason(Enum):
    """Why sampling ended. The value is the text of ``Posterior.settings["ended"]``."""

    DRAW_COUNT_REACHED = "the draws asked for were made"
    CONVERGED = "the R-hat and ESS goals were met"
    NO_IMPROVEMENT_EXPECTED = "more draws would not help"
    TIME_EXHAUSTED = "the time ran out"
    EVALUATIONS_EXHAUSTED = "the budget of gradients ran out"

    @property
    def is_budget_exhausted(self) -> bool:
        return self in (StopReason.TIME_EXHAUSTED, StopReason.EVALUATIONS_EXHAUSTED)

    def to_parts(self) -> dict[str, str]:
        return {"member_name": self.name}

    @classmethod
    def from_parts(cls, parts: dict[str, str]) -> StopReason:
        return cls[parts["member_name"]]


@register_checkpoint_type
@dataclass(frozen=True)
class SamplerOutput:
    """The draws of one posterior.

    Attributes:
        diagnostics: The convergence diagnostics of each coordinate, then of any monitored
            quantities, then of the log density.
        evidence: The log integral of the density, if a reliable estimate exists.
        method: The text of ``Posterior.settings["sampler"]``.
        is_tempered: Whether tempering ended before the likelihood had its full weight.
    """

    chains: Chains
    diagnostics: ChainDiagnostics
    evidence: Evidence | None
    method: str
    stop_reason: StopReason
    is_tempered: bool = False


@dataclass
class SamplerController:
    """Runs the samplers for one posterior, within a budget and with a checkpoint.

    Attributes:
        budget: Counts the evaluations of `density`.
        monitor_fn: Maps ``(n, d)`` positions to ``(n, k)`` further quantities that must converge. A
            mode can be distinct in the field although it differs little in each coordinate.
        checkpoint: Its entries must include the states of the generators, `budget` and `density`.
        report_progress: Receives the used fraction of the budget.
        main_mode: The Laplace approximation at the mode with the largest mass, once it is fitted.
    """

    density: LogDensity
    config: SamplerConfig
    budget: Budget
    monitor_fn: Callable[[Tensor], Tensor]
    rng: torch.Generator
    checkpoint: Checkpoint
    report_progress: Callable[[float], object]
    main_mode: Gaussian | None = None

    async def sample(self, starts: Tensor, optima: Tensor) -> SamplerOutput:
        """Select a sampler, and run it until the stopping rule applies.

        Args:
            starts: ``(chain_count, d)`` initial positions.
            optima: ``(n, d)`` local maxima, in descending order of density.
        """
        config = self.config
        if not self.density.is_differentiable:
            return await self._run_tempering(starts[0])
        mixture = await self.checkpoint.load_or_await(
            "modes",
            lambda: fit_laplace_mixture(self.density, optima, self.rng, self.budget.deadline),
        )
        self.main_mode = mixture.gaussians[0]
        starts = mixture.distribute_starts(starts)
        if config.tempering:
            return await self._ensure_mode_coverage(
                await self._run_tempering(starts[0]), mixture, starts
            )
        if (
            mixture.is_unimodal
            and config.kernel is None
            and (output := await self._run_split_hmc(self.main_mode))
        ):
            return output

        kernel_name = config.kernel or "hmc"
        kernel = KERNELS[kernel_name]
        buffer = await self._run_warm_up(
            "warm-up", kernel, starts, self.main_mode if mixture.is_unimodal else None
        )
        can_temper = not mixture.is_unimodal and config.tempering is None and config.draws is None
        buffer, diagnostics, should_temper = await self._run_until_converged(
            "chains", kernel, buffer, can_temper
        )
        chains = buffer.to_chains(self.density)
        if should_temper:
            tempered = await self._run_tempering(starts[0])
            if tempered.evidence is not None:  # Only complete tempering estimates the evidence.
                return await self._ensure_mode_coverage(tempered, mixture, starts)
        proposal = Gaussian(buffer.state.position.mean(0), buffer.parameters.metric)
        return await self._build_output(chains, diagnostics, proposal, kernel_name.upper())

    async def _run_split_hmc(self, gaussian: Gaussian) -> SamplerOutput | None:
        """Run split HMC about `gaussian`. Return None if it approximates the density too poorly."""
        config = self.config
        chain_count = thresholds.MIN_SPLIT_HMC_CHAINS
        if not config.draws:
            storable_count = config.max_stored_draws // thresholds.SPLIT_HMC_CHAIN_LENGTH
            chain_count = min(max(storable_count, chain_count), thresholds.MAX_SPLIT_HMC_CHAINS)
        chain_count = config.chains or chain_count

        async def adapt_kernel() -> tuple[int, tuple[ChainState, KernelParameters] | None]:
            draw_count = config.draws or self._compute_split_hmc_draw_count(chain_count)
            return draw_count, await pcn.adapt_split_hmc(
                self.density, gaussian, chain_count, self.rng, self._is_budget_exhausted
            )

        draw_count, adapted = await self.checkpoint.load_or_await("split HMC warm-up", adapt_kernel)
        if adapted is None:
            return None
        buffer = load_buffer(self.checkpoint, "split HMC") or ChainBuffer(*adapted, draw_count)
        await run_block(
            pcn.step,
            self.density,
            buffer,
            self.rng,
            draw_count,
            should_stop=self._is_budget_exhausted,
            on_transition=lambda: self.checkpoint.save_entry("split HMC", buffer.to_snapshot()),
        )
        chains = buffer.to_chains(self.density)
        diagnostics = diagnose_with_log_density(chains)
        if not (self._has_converged(diagnostics) or config.draws or self._is_budget_exhausted()):
            return None
        return await self._build_output(
            chains, diagnostics, gaussian, "HMC, split about a Gaussian"
        )

    def _compute_split_hmc_draw_count(self, chain_count: int) -> int:
        evaluation_limit = self.config.default_evaluation_limit
        budget_draw_limit = evaluation_limit // thresholds.SPLIT_HMC_EVALUATIONS_PER_DRAW
        total_count = min(self.config.max_stored_draws, budget_draw_limit)
        return max(total_count // chain_count, thresholds.MIN_SPLIT_HMC_DRAWS)

    async def _run_warm_up(
        self, entry_name: str, kernel: Kernel, starts: Tensor, gaussian: Gaussian | None
    ) -> ChainBuffer:
        """Adapt `kernel`, and return an empty buffer. `gaussian` gives the initial metric."""
        config = self.config

        async def adapt_kernel() -> tuple[ChainState, KernelParameters]:
            initial_count = self.density.evaluation_count

            def should_stop() -> bool:
                available_count = self.budget.estimate_total_evaluations() - initial_count
                evaluation_limit = (
                    initial_count + thresholds.MAX_WARMUP_BUDGET_FRACTION * available_count
                )
                return self.density.evaluation_count > evaluation_limit

            return await run_warm_up(
                record_transitions(
                    kernel, self.checkpoint.create_scope(entry_name), starts.numel()
                ),
                self.density,
                await self.density.evaluate(starts),
                iteration_count=thresholds.WARMUP_ITERATIONS
                if config.warmup is None
                else config.warmup,
                target_acceptance=config.target_acceptance,
                max_steps=config.max_steps,
                rng=self.rng,
                metric=gaussian and gaussian.metric,
                should_stop=should_stop,
                on_transition=self._report_used_fraction,
            )

        state, parameters = await self.checkpoint.load_or_await(entry_name, adapt_kernel)
        return ChainBuffer(state, parameters, config.get_buffer_capacity(len(starts)))

    async def _run_until_converged(
        self, entry_name: str, kernel: Kernel, buffer: ChainBuffer, can_temper: bool
    ) -> tuple[ChainBuffer, ChainDiagnostics, bool]:
        """Run growing blocks, with a convergence check after each.

        Returns the filled buffer, its diagnostics, and whether tempering should replace the chains
        because they would not mix within the budget.
        """
        initial_count = self.density.evaluation_count
        transition_count = self.config.draws or thresholds.FIRST_BLOCK_LENGTH
        if (entry := self.checkpoint.load_entry(entry_name)) is not None:
            with self.checkpoint.report_invalid_entries():
                snapshot, initial_count, transition_count = entry
                buffer = ChainBuffer.from_snapshot(snapshot)

        def save_progress() -> None:
            self.checkpoint.save_entry(
                entry_name, (buffer.to_snapshot(), initial_count, transition_count)
            )

        while True:
            await run_block(
                kernel,
                self.density,
                buffer,
                self.rng,
                transition_count,
                should_stop=self._is_budget_exhausted,
                on_transition=save_progress,
            )
            chains = buffer.to_chains(self.density)
            quantities = self._compute_monitored_quantities(chains)
            if self.config.draws or self._is_budget_exhausted() or chains.faults:
                return buffer, chains.diagnose(quantities), False
            ess = estimate_min_ess(quantities)
            ess_target = self._compute_ess_target(ess, thresholds.SMALL_BATCH_COST_FACTOR)
            if ess >= ess_target and self._has_converged(
                diagnostics := chains.diagnose(quantities)
            ):
                return buffer, diagnostics, False

            used_count = self.density.evaluation_count
            # The default limit, and not the caller's, so that `budget` does not change this test.
            remaining_count = self.config.default_evaluation_limit - used_count
            used_fraction = used_count / self.config.default_evaluation_limit
            can_restart = used_fraction < thresholds.MAX_RESTART_BUDGET_FRACTION
            projected_ess = ess * (1 + remaining_count / (used_count - initial_count))
            is_too_slow = (
                can_restart
                and used_fraction > thresholds.PILOT_BUDGET_FRACTION
                and projected_ess < MIN_ESS
            )
            if can_temper and (is_too_slow or has_outlier_chain(quantities)):
                return buffer, chains.diagnose(quantities), True
            can_refill = used_count < self.budget.estimate_remaining_evaluations()
            if can_refill and _has_excess_divergences(chains):
                buffer.reduce_step_size(thresholds.RESTART_STEP_SIZE_FACTOR)
                initial_count = used_count
                transition_count = thresholds.FIRST_BLOCK_LENGTH
            else:
                if not chains.failures:  # Warm-up has shortened trajectories that would fail.
                    positions = chains.values.to(buffer.state.position)
                    buffer.parameters = extend_trajectories(buffer.parameters, positions)
                growth = max(ess_target / max(ess, 1), thresholds.MIN_BLOCK_GROWTH)
                transition_count = math.ceil(
                    transition_count * min(growth, thresholds.MAX_BLOCK_GROWTH)
                )

    async def _run_tempering(self, reference_position: Tensor) -> SamplerOutput:
        """Add independent SMC populations until the ESS target or the budget is reached."""
        remaining_count = self.budget.estimate_remaining_evaluations()
        budget_size_limit = remaining_count / (
            smc.ISLAND_COUNT * thresholds.EVALUATIONS_PER_PARTICLE
        )
        island_size = int(
            min(
                max(budget_size_limit, thresholds.MIN_ISLAND_SIZE), thresholds.MAX_FIRST_ISLAND_SIZE
            )
        )
        populations: list[smc.Population] = []
        while island_size >= thresholds.MIN_ISLAND_SIZE:
            initial_count = self.density.evaluation_count
            entry_name = f"population {len(populations)}"
            population = await self.checkpoint.load_or_await(
                entry_name,
                partial(self._sample_population, entry_name, reference_position, island_size),
            )
            if population.is_complete or not populations:
                populations.append(population)
            chains = smc.concatenate_populations(populations)
            if not populations[0].is_complete:
                chains = replace(chains, faults=(*chains.faults, INCOMPLETE_TEMPERING_MESSAGE))
            diagnostics = chains.diagnose(self._compute_monitored_quantities(chains))
            ess_target = self._compute_ess_target(diagnostics.least_ess)
            if diagnostics.converged and diagnostics.least_ess >= ess_target:
                break
            usable_count = (
                thresholds.USABLE_BUDGET_FRACTION * self.budget.estimate_remaining_evaluations()
            )
            budget_size_limit = (
                usable_count * island_size / (self.density.evaluation_count - initial_count)
            )
            required_size = self._estimate_island_size(chains, diagnostics.least_ess, ess_target)
            island_size = int(min(required_size, budget_size_limit))
        evidence = smc.estimate_pooled_evidence(populations) if populations[0].is_complete else None
        method = f"Tempered SMC with {'HMC' if self.density.is_differentiable else 'pCN'}"
        stop_reason = self._get_stop_reason(diagnostics)
        is_tempered = not populations[0].is_complete
        return SamplerOutput(chains, diagnostics, evidence, method, stop_reason, is_tempered)

    def _estimate_island_size(self, chains: Chains, ess: float, ess_target: float) -> float:
        """The size of a further population that raises the `ess` of `chains` to `ess_target`."""
        total_size = chains.values.shape[1] // smc.DRAWS_PER_PARTICLE
        growth = thresholds.ESS_OVERSHOOT_FACTOR * ess_target / max(ess, 1) - 1
        required_size = total_size * max(growth, thresholds.MIN_POPULATION_GROWTH)
        storable_size = self.config.max_stored_draws // (smc.ISLAND_COUNT * smc.DRAWS_PER_PARTICLE)
        return min(
            max(required_size, thresholds.MIN_LATER_ISLAND_SIZE),
            thresholds.MAX_POPULATION_GROWTH * total_size,
            max(storable_size, thresholds.MIN_STORABLE_ISLAND_SIZE),
        )

    async def _sample_population(
        self, entry_name: str, reference_position: Tensor, island_size: int
    ) -> smc.Population:
        """Temper one population from the prior to the posterior, then collect its draws."""
        density = self.density
        checkpoint = self.checkpoint.create_scope(entry_name)
        initial_count, state = checkpoint.load_entry("particles") or (
            density.evaluation_count,
            await smc.initialize_particles(density, reference_position, island_size, self.rng),
        )
        while state.inverse_temperature < 1:
            if self._is_budget_exhausted():
                state = smc.skip_to_posterior(state, self.rng)
            else:
                state = await smc.advance_temperature(density, state, self.rng)
            checkpoint.save_entry("particles", (initial_count, state))

        kernel, parameters = state.mutation.create_kernel(state.particles)
        sampling_cost = (density.evaluation_count - initial_count) / thresholds.TEMPERING_COST_RATIO
        final_count = density.evaluation_count + min(
            sampling_cost, self.budget.estimate_remaining_evaluations()
        )
        buffer = load_buffer(checkpoint, "draws") or ChainBuffer(
            state.particles, parameters, 2 * smc.DRAWS_PER_PARTICLE
        )

        def should_stop() -> bool:
            has_draws = buffer.draw_count >= smc.DRAWS_PER_PARTICLE
            return self._is_budget_exhausted() or (
                has_draws and density.evaluation_count >= final_count
            )

        await run_block(
            kernel,
            density,
            buffer,
            self.rng,
            math.inf,
            should_stop=should_stop,
            on_transition=lambda: checkpoint.save_entry("draws", buffer.to_snapshot()),
        )
        return smc.create_population(state, buffer.to_chains(density))

    async def _ensure_mode_coverage(
        self, tempered: SamplerOutput, mixture: LaplaceMixture, starts: Tensor
    ) -> SamplerOutput:
        """Return `tempered` unless its draws omit a mode of `mixture`.

        Otherwise sample again with jumps between the modes. If `mixture` is incomplete or the
        budget is too small for that, return the draws of `tempered` with a failed check.
        """
        chains = tempered.chains
        if tempered.evidence is None or not await mixture.has_missing_mode(
            self.density, chains.values.flatten(0, 1), tempered.evidence.log, self.rng
        ):
            return tempered
        required_count = thresholds.MIN_MODE_JUMP_BUDGET_RATIO * self.density.evaluation_count
        if mixture.is_complete and self.budget.estimate_remaining_evaluations() > required_count:
            buffer = await self._run_warm_up("warm-up with jumps", mixture.step, starts, None)
            buffer, diagnostics, _ = await self._run_until_converged(
                "chains with jumps", mixture.step, buffer, can_temper=False
            )
            return await self._build_output(
                buffer.to_chains(self.density), diagnostics, mixture, "HMC with jumps between modes"
            )
        chains = replace(chains, faults=(*chains.faults, MISSING_MODE_MESSAGE))
        diagnostics = chains.diagnose(tempered.diagnostics.quantities)
        return SamplerOutput(
            chains, diagnostics, None, tempered.method, self._get_stop_reason(diagnostics)
        )

    async def _build_output(
        self,
        chains: Chains,
        diagnostics: ChainDiagnostics,
        proposal: Gaussian | LaplaceMixture,
        method: str,
    ) -> SamplerOutput:
        """Build the output. If `chains` converged, bridge sampling estimates the evidence."""
        evidence = None
        if diagnostics.converged:
            evidence = await estimate_bridge_evidence(
                self.density, chains, proposal, diagnostics.least_ess, self.rng
            )
        return SamplerOutput(
            chains, diagnostics, evidence, method, self._get_stop_reason(diagnostics)
        )

    def _compute_monitored_quantities(self, chains: Chains) -> Tensor:
        """``(chain, draw, d + k + 1)``: positions, the values of `monitor_fn`, the log density."""
        monitored = self.monitor_fn(chains.values.flatten(0, 1)).unflatten(
            0, chains.values.shape[:2]
        )
        return torch.cat([chains.values, monitored, chains.log_density[..., None]], dim=2)

    def _compute_ess_target(self, ess: float, cost_factor: float = 1) -> float:
        """`config.ess`, or a higher ESS if `ess` extrapolates to it within the evaluation limit.

        `cost_factor` divides `config.extra_evaluation_limit`.
        """
        evaluation_limit = min(
            self.config.extra_evaluation_limit / cost_factor,
            thresholds.MAX_EXTRA_BUDGET_FRACTION * self.budget.estimate_total_evaluations(),
        )
        growth = evaluation_limit / max(self.density.evaluation_count, 1)
        reachable_ess = thresholds.ESS_EXTRAPOLATION_FACTOR * growth * ess
        return max(self.config.ess, min(thresholds.MAX_ESS_TARGET, reachable_ess))

    def _has_converged(self, diagnostics: ChainDiagnostics) -> bool:
        return diagnostics.converged and diagnostics.least_ess >= self.config.ess

    def _is_budget_exhausted(self) -> bool:
        """Every loop polls this, so it also updates the progress bar."""
        self._report_used_fraction()
        return self.budget.is_exhausted()

    def _report_used_fraction(self) -> None:
        self.report_progress(
            self.density.evaluation_count / max(self.budget.estimate_total_evaluations(), 1)
        )

    def _get_stop_reason(self, diagnostics: ChainDiagnostics) -> StopReason:
        if self.config.draws and not self.budget.is_exhausted():
            return StopReason.DRAW_COUNT_REACHED
        if self._has_converged(diagnostics):
            return StopReason.CONVERGED
        if self.budget.estimate_remaining_evaluations() > self.density.evaluation_count:
            return StopReason.NO_IMPROVEMENT_EXPECTED
        if self.budget.is_time_limited():
            return StopReason.TIME_EXHAUSTED
        return StopReason.EVALUATIONS_EXHAUSTED


def diagnose_with_log_density(chains: Chains) -> ChainDiagnostics:
    """The convergence of each coordinate and then of the log density."""
    return chains.diagnose(torch.cat([chains.values, chains.log_density[..., None]], dim=2))


def _has_excess_divergences(chains: Chains) -> bool:
    """Failed solves do not count, since a smaller step size would not avoid them."""
    unstable_count = chains.divergences - chains.failures
    return unstable_count > thresholds.MAX_DIVERGENCE_RATE * (chains.transitions or 0)
