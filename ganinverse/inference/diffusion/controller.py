"""Run longer schedules for one measurement until two agree or the budget ends."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...checks.residuals import compute_misfits, compute_scores
from ...posterior.diagnostics import Check, ConvergenceCheck
from ...runtime.budget import Budget
from ...runtime.chunking import get_chunk_size, map_rows
from ...runtime.distributed import get_process_group
from ...runtime.rng import make_rng, sample_seed
from ...runtime.validation import find_finite_rows
from ...storage.checkpoint import Checkpoint
from ...storage.collectives import map_across_ranks
from . import thresholds
from .annealing import AnnealedDraws, Schedule, anneal_draws
from .convergence import check_misfit_outliers, check_schedule_count, compare_schedules
from .guidance import Guidance
from .options import AnnealingConfig
from .prior_checks import check_spread, compute_min_variance


class AnnealingResult(NamedTuple):
    """The draws of the longest complete schedule, or else of the incomplete first one.

    Attributes:
        checks: Their convergence evidence.
    """

    draws: AnnealedDraws
    schedule: Schedule
    checks: tuple[ConvergenceCheck, ...]


@dataclass
class AnnealingController:
    """The sampling of one measurement. Ranks divide the draws, and all take the same decisions.

    Attributes:
        measurement: Without missing readings.
        deadline: The value of `time.perf_counter` at which sampling ends.
        report_progress: Receives an estimate of the completed fraction.
        evaluation_count: The gradients so far.
    """

    guidance: Guidance
    measurement: Tensor
    config: AnnealingConfig
    seed: int
    deadline: float
    checkpoint: Checkpoint
    report_progress: Callable[[float], object]
    evaluation_count: int = field(default=0, init=False)

    def sample(self) -> AnnealingResult:
        config = self.config
        pilot_count = config.pilot_count
        schedule = Schedule(thresholds.FIRST_STEP_COUNT, thresholds.FIRST_ITERATION_COUNT)
        draws = self._sample_draws(schedule, range(thresholds.MIN_DRAW_COUNT))
        checks: tuple[ConvergenceCheck, ...] = (check_schedule_count(int(draws.is_complete)),)
        schedule_count = 1
        while draws.is_complete and schedule_count < config.max_schedule_count:
            self.report_progress(1 - 0.9**schedule_count)
            # A longer schedule takes up to four times the gradients, and at least twice.
            min_count = 2 * pilot_count * draws.evaluation_count / len(draws.fields)
            if self.evaluation_count + min_count > config.max_evaluations:
                break
            longer_schedule = Schedule(2 * schedule.step_count, 2 * schedule.iteration_count)
            longer_draws = self._sample_draws(longer_schedule, range(pilot_count))
            if not longer_draws.is_complete:
                break
            checks = self._check_convergence(draws, longer_draws)
            schedule = longer_schedule
            draws = longer_draws
            schedule_count += 1
            if all(check.passed for check in checks):
                break
        chunks = [draws]
        for start in range(len(draws.fields), config.draw_count, pilot_count):
            indices = range(start, min(start + pilot_count, config.draw_count))
            if not (chunk := self._sample_draws(schedule, indices)).is_complete:
                break
            chunks.append(chunk)
            self.report_progress(indices.stop / config.draw_count)
        draws = AnnealedDraws.from_chunks(chunks)
        return AnnealingResult(draws, schedule, checks)

    def calibrate_schedule(self, schedule: Schedule) -> Check:
        """Test two draws for each of some simulated measurements against their true fields."""
        prior = self.guidance.prior
        rng = make_rng(self.seed, "self-calibration")
        case_count = min(
            max(thresholds.SIMULATED_VALUES // prior.latent_dim, thresholds.MIN_SIMULATED_CASES),
            thresholds.MAX_SIMULATED_CASES,
        )
        truths = prior.sample(case_count, seed=sample_seed(rng))
        predictions = self.predict_readings(truths).double()
        is_solved = find_finite_rows(predictions)
        if is_solved.sum() < 2:
            return check_spread(prior, None)
        measurements = self.guidance.problem.noise.sample(predictions[is_solved], rng)
        measurements = measurements.repeat_interleave(2, dim=0)
        draws = self._sample_draws(schedule, range(len(measurements)), measurements)
        if not draws.is_complete:
            return check_spread(prior, None)
        cases = torch.cat([truths[is_solved, None], draws.fields.unflatten(0, (-1, 2))], dim=1)
        return check_spread(prior, self._standardize_fields(cases))

    def predict_readings(self, fields: Tensor) -> Tensor:
        """The noise-free readings of `fields` in physical units, on the CPU."""
        guidance = self.guidance
        return map_rows(
            guidance.problem.predict_reshaped, fields, fields[0].numel(), guidance.prior.device
        )

    def compute_noise_factors(self, noise_latents: Tensor) -> Tensor | None:
        unknown_noise = self.guidance.unknown_noise
        return unknown_noise.factor(noise_latents) if unknown_noise else None

    def _sample_draws(
        self, schedule: Schedule, indices: range, simulated: Tensor | None = None
    ) -> AnnealedDraws:
        """The draws with these `indices` among those of `schedule`.

        Args:
            simulated: A measurement for each index, in place of the actual one.
        """
        guidance = self.guidance
        device = guidance.prior.device
        rank_count = get_process_group().size
        row_size = thresholds.CHUNK_MEMORY_FACTOR * guidance.prior.latent_dim
        chunk_size = min(get_chunk_size(row_size, device), math.ceil(len(indices) / rank_count))
        starts = indices[::chunk_size]
        initial_count = guidance.evaluation_count
        budget = Budget(
            seconds=self.deadline - time.perf_counter(),
            evaluations=(self.config.max_evaluations - self.evaluation_count) / rank_count,
            get_evaluation_count=lambda: guidance.evaluation_count - initial_count,
        )
        name = (
            f"{schedule.step_count} steps, draws {indices.start}, simulated {simulated is not None}"
        )

        def iterate_chunks(chunk_indices: range) -> Iterator[AnnealedDraws]:
            for start in (starts[index] for index in chunk_indices):
                rng = make_rng(self.seed, f"{name}, chunk {start}", device)
                draw_count = min(chunk_size, indices.stop - start)
                measurements = (
                    self.measurement[None]
                    if simulated is None
                    else simulated[start : start + draw_count]
                )
                yield anneal_draws(guidance, measurements, schedule, draw_count, budget, rng)

        chunks = partial(map_across_ranks, iterate_chunks, len(starts))
        draws = self.checkpoint.load_or_compute(
            name, lambda: AnnealedDraws.from_chunks(list(chunks()))
        )
        self.evaluation_count += draws.evaluation_count
        return draws

    def _standardize_fields(self, fields: Tensor) -> Tensor:
        prior = self.guidance.prior
        return prior.scaling.standardize_fields(fields.to(prior.device)).cpu()

    def _check_convergence(
        self, short_draws: AnnealedDraws, long_draws: AnnealedDraws
    ) -> tuple[ConvergenceCheck, ...]:
        prior = self.guidance.prior

        comparisons = compare_schedules(
            self._standardize_fields(short_draws.fields),
            self._standardize_fields(long_draws.fields),
            compute_min_variance(prior),
        )
        predictions = self.predict_readings(long_draws.fields)
        if not (is_solved := find_finite_rows(predictions)).any():
            return comparisons
        scores = compute_scores(
            self.guidance.problem.nominal_noise,
            self.measurement,
            predictions,
            self.compute_noise_factors(long_draws.noise_latents),
        )
        misfits = compute_misfits(scores[is_solved], self.measurement)
        return *comparisons, check_misfit_outliers(misfits, self.measurement)
