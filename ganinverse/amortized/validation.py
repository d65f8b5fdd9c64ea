"""Evaluation of a conditional generator on the validation pairs, and its saved result."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..checks.residuals import (
    FAILED_MISFIT,
    MAX_MISFIT,
    check_validation_misfit,
    compute_misfits,
    compute_scores,
    estimate_noise_factors,
    is_correlated,
    select_present_noise,
)
from ..posterior.diagnostics import SPREAD_RANGE, Check
from ..problem.noise import UnknownLevel
from ..refinement.likelihood import has_gradient, needs_update
from ..runtime.chunking import get_capacity_factor, split_chunks, subsample_evenly
from ..runtime.rng import make_rng, sample_seed
from ..storage.schema import register_type
from .conditioner import Generator
from .data import TrainingData
from .outlier_detection import OutOfDistributionDetector, estimate_upper_limit
from .thresholds import (
    CONVOLUTIONAL_DRAW_COUNT,
    DEFAULT_UPDATE_INFLATION,
    DENSE_DRAW_COUNT,
    MAX_FACTORIZATION_COUNT,
    MAX_STORED_COMPONENT_VALUES,
    MAX_VALIDATION_SOLVE_COUNT,
    MAX_VALIDATION_VALUES,
)


@register_type(
    "HeldOutCheck",
    "rms_error spread_ratio misfit_limit checks attempted_bounds update_inflation",
    objections="failed_checks",
    caveats="advisories",
)
@dataclass(frozen=True)
class HeldOutCheck:
    """A conditional network's results on the validation pairs.

    Attributes:
        rms_error: The RMS error of the posterior mean, in the fields' units.
        spread_ratio: The RMS posterior std over `rms_error`; 1 if the network is calibrated.
        misfit_limit: The expected upper limit of a draw's RMS residual, in units of the noise.
        failed_checks: Messages of failed checks, which make every posterior untrusted.
        advisories: Messages that do not affect whether a posterior is trusted.
        checks: The statistics that have a fixed limit.
        attempted_bounds: If the model failed for an example, the ``(2, *shape)`` range of all
            examples, the failed ones included.
        update_inflation: The factor on the draws' spread before a likelihood update.
    """

    rms_error: float
    spread_ratio: float
    misfit_limit: float | None
    failed_checks: tuple[str, ...]
    advisories: tuple[str, ...]
    checks: tuple[Check, ...] = ()
    attempted_bounds: Tensor | None = None
    update_inflation: float = DEFAULT_UPDATE_INFLATION


class ValidationSet:
    """Validation pairs with fixed noise, missing readings and latents, so scores are comparable."""

    @torch.no_grad()
    def __init__(self, data: TrainingData, rng: torch.Generator) -> None:
        self.data = data
        self.conditioner = data.conditioner
        self.seed = sample_seed(rng)
        self.field_size = self.conditioner.field_spec.value_count
        self.max_value_count = get_capacity_factor(rng.device) * MAX_VALIDATION_VALUES
        self.indices = subsample_evenly(
            data.validation_indices, max(16, self.max_value_count // self.field_size)
        )
        self.true_fields = data.pairs.fields[self.indices]
        self.measurements = data.pairs.sample_measurements(self.indices, rng)
        self.condition = self.conditioner(self.measurements)
        self.draw_count = (
            CONVOLUTIONAL_DRAW_COUNT if self.conditioner.is_convolutional else DENSE_DRAW_COUNT
        )

    def compute_score(
        self, generator: Generator, metric: Callable[[Tensor, Tensor], Tensor]
    ) -> float:
        """The mean of ``metric(draws, true_fields)`` over the pairs, in standardized units."""
        total = sum(
            len(indices) * metric(draws, self.true_fields[indices])
            for indices, draws in self._iterate_draws(generator)
        )
        return float(total) / len(self.true_fields)

    @torch.no_grad()
    def fit_outlier_detector(self, rng: torch.Generator) -> OutOfDistributionDetector:
        """A detector that stores training examples, and takes its limits from these pairs."""
        estimator = self.conditioner.estimator
        max_count = min(
            MAX_STORED_COMPONENT_VALUES // estimator.rank,
            8 * self.max_value_count // self.field_size + 64,
        )
        indices = subsample_evenly(self.data.training_indices, max_count)
        embeddings = [
            self.conditioner(self.data.pairs.sample_measurements(chunk, rng)).embedding
            for chunk in split_chunks(indices, self.field_size)
        ]
        return OutOfDistributionDetector(estimator, torch.cat(embeddings), self.condition)

    @torch.no_grad()
    def check_generator(self, generator: Generator) -> HeldOutCheck:
        """Check the spread and the misfit of `generator`'s draws, in physical units."""
        restore_units = self.conditioner.scaling.restore_units
        draws = restore_units(torch.cat([chunk for _, chunk in self._iterate_draws(generator)]))
        variances = draws.double().var(1).flatten(1)
        errors = draws.double().mean(1) - restore_units(self.true_fields)
        # Subtract the Monte Carlo variance of a mean of only `draw_count` draws.
        squared_errors = errors.square().flatten(1) - variances / self.draw_count
        rms_error = float(squared_errors.mean().clamp(min=0).sqrt())
        # A grid's entries share a unit and are pooled. A vector's are checked separately.
        if self.conditioner.is_convolutional:
            variances = variances.mean(1, keepdim=True)
            squared_errors = squared_errors.mean(1, keepdim=True)
        is_varying = variances.mean(0) + squared_errors.mean(0).abs() > 0
        variances = variances[:, is_varying]
        squared_errors = squared_errors[:, is_varying]
        spread_ratios = (variances.mean(0) / squared_errors.mean(0).clamp(min=1e-300)).sqrt()
        min_ratio, max_ratio = SPREAD_RANGE
        failed_checks = [*self.data.failed_pairs.failed_checks]
        advisories = []
        if not draws.isfinite().all():
            failed_checks.append(
                "The network's draws are not finite. Check the examples for extreme values."
            )
        elif _has_significantly_positive_mean(min_ratio**2 * squared_errors - variances):
            failed_checks.append(
                f"The spread has collapsed: on held-out pairs the claimed std is only "
                f"{spread_ratios.min():.2f} of the error. Train on more examples or for longer, "
                "with the default objective."
            )
        elif _has_significantly_positive_mean(variances - max_ratio**2 * squared_errors):
            advisories.append(
                f"On held-out pairs the claimed std is up to {spread_ratios.max():.2f} times the "
                "error, so the error bars are wider than they need be. Train for longer."
            )
        misfits = self._compute_misfits(draws[:, 0])
        checks: tuple[Check, ...] = ()
        misfit_limit = None
        if misfits is not None:
            checks = (check_validation_misfit("median", float(misfits.median()), MAX_MISFIT),)
            misfit_limit = float(estimate_upper_limit(misfits[:, None]))
        return HeldOutCheck(
            rms_error,
            float(spread_ratios.median()),
            misfit_limit,
            tuple(failed_checks),
            tuple(advisories),
            checks=checks,
            attempted_bounds=self.data.failed_pairs.attempted_bounds,
        )

    def needs_update(self, result: HeldOutCheck) -> bool:
        """Whether the model has a gradient, and the typical draw does not fit to the noise."""
        problem = self.data.pairs.problem
        if not (problem and result.checks and problem.model_info.is_differentiable):
            return False
        if not needs_update(result.checks[0].value, self.measurements[0]):
            return False
        field = self.conditioner.scaling.restore_units(self.true_fields[:1])
        return has_gradient(problem, field)

    def _iterate_draws(self, generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of indices into `true_fields`, each with its ``(n, draw_count, *shape)`` draws."""
        device = self.true_fields.device
        rng = make_rng(self.seed, "validation", device)
        all_indices = torch.arange(len(self.true_fields), device=device)
        for indices in split_chunks(all_indices, 2 * self.draw_count * self.field_size):
            condition = self.condition.select_rows(indices)
            yield (
                indices,
                self.conditioner.generate_fields(generator, condition, self.draw_count, rng),
            )

    def _compute_misfits(self, fields: Tensor) -> Tensor | None:
        """The misfit of one draw for each validation pair, or None without enough solves."""
        problem = self.data.pairs.problem
        if problem is None:
            return None
        indices = subsample_evenly(
            torch.arange(len(fields), device=fields.device), MAX_VALIDATION_SOLVE_COUNT
        )
        # Each pattern of missing readings needs its own factorization of a correlated noise.
        if self.data.pairs.gaps > 0 and is_correlated(problem.nominal_noise):
            batches = subsample_evenly(indices, MAX_FACTORIZATION_COUNT).split(1)
        else:
            batches = (indices,)
        misfit_batches = []
        for batch in batches:
            measurements = self.measurements[batch].cpu()
            noise = select_present_noise(problem.nominal_noise, measurements[0])
            noise_factors = None
            if isinstance(problem.noise, UnknownLevel):
                outputs = self.data.pairs.outputs[self.indices[batch]].cpu()
                noise_factors = estimate_noise_factors(problem.noise, noise, measurements, outputs)
            predictions = problem.predict(fields[batch]).cpu()
            scores = compute_scores(noise, measurements, predictions, noise_factors)
            misfit_batches.append(compute_misfits(scores, measurements))
        misfits = torch.cat(misfit_batches)
        solved_misfits = misfits[misfits < FAILED_MISFIT]
        return solved_misfits if len(solved_misfits) >= 3 else None


def _has_significantly_positive_mean(values: Tensor) -> bool:
    """A one-sided z-test of each column, whose critical value grows with the number of columns."""
    critical_value = 2 + math.log(max(values.shape[1], 1)) / 3
    return bool((values.mean(0) > critical_value * values.std(0) / len(values) ** 0.5).any())
