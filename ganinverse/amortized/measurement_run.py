"""The posterior of one measurement: the network's draws, their refinement and their checks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..checks.failed_solves import check_failed_solves
from ..checks.predictive import check_predictions
from ..checks.score_test import NULL_COUNT
from ..posterior.diagnostics import Check, Diagnostics
from ..posterior.draws import FieldDraws
from ..posterior.result import Posterior
from ..problem.inverse_problem import InverseProblem
from ..refinement.departure import FieldTransform, apply_departure, has_local_failure
from ..refinement.likelihood import MeasurementLikelihood, can_refine, needs_update
from ..refinement.result import CheckedDraws, collect_rows
from ..runtime.chunking import get_chunk_size, map_rows
from ..runtime.devices import disable_reduced_precision, has_fast_bfloat16
from ..runtime.rng import make_rng
from ..runtime.torch_modes import suspend_caller_modes
from ..training.progress_check import check_training
from .conditioner import Condition
from .likelihood_update import LikelihoodUpdate
from .thresholds import MIN_REFINABLE_SPREAD_RATIO, PILOT_DRAW_COUNT

if TYPE_CHECKING:
    from .sampler import AmortizedSampler

UNUSED_DATA_MESSAGE = (
    "The network leaves part of the data unused: its residuals on validation cases are this large "
    "too. Train it for longer or on more examples, or use sample_posterior."
)
UNCHECKED_FIT_MESSAGE = (
    "The fit to the measurement was not checked, as the sampler was loaded without its forward "
    "model. Pass it to load as model=."
)
NON_FINITE_MESSAGE = "Some draws are not finite. Check the measurement for extreme values."
UPDATE_MESSAGE = (
    "The network's single pass failed a check at a misfit of {misfit:.3g}, so a likelihood update "
    "fitted the draws to the measurement. That fit is no evidence for the model, the noise level "
    "or the examples. Check them, and run calibrate for the error bars."
)


@dataclass(frozen=True)
class MeasurementRun:
    """One measurement of a call of `AmortizedSampler.sample`.

    Attributes:
        seed, purpose: The arguments of `make_rng` for the network's latents.
        max_stored_values: See `FieldDraws`.
        update, departure: The corrections of the network's draws, in this order.
    """

    sampler: AmortizedSampler
    measurement: Tensor
    condition: Condition
    draw_count: int
    seed: int
    purpose: str
    max_stored_values: int
    update: LikelihoodUpdate | None = None
    departure: FieldTransform | None = None

    def build_posterior(self, outlier_check: Check, *, refine: bool) -> Posterior:
        """Refinement can fit a mismatched model too, so it never makes a verdict pass."""
        start_time = time.perf_counter()
        sampler = self.sampler
        held_out = sampler.held_out
        result = self._sample_and_check()
        diagnostics = self._add_network_checks(result, outlier_check)
        if refine and not diagnostics.trusted and (problem := self._get_refinable_problem(result)):
            result = self._refine_draws(result, problem)
            diagnostics = self._add_network_checks(result, outlier_check)
        corrections = result.corrections
        method = f"with the {' and the '.join(corrections)}" if corrections else "in one pass"
        settings: dict[str, str | int | float] = {
            **sampler.problem_settings,
            "sampler": f"Amortized, {method}",
            "network": sampler.describe(),
            "held-out RMS error": f"{held_out.rms_error:.3g}",
            "held-out spread ratio": f"{held_out.spread_ratio:.2f} (1 is right)",
            "seed": self.seed,
            "device": str(sampler.device),
            "seconds": round(time.perf_counter() - start_time, 2),
        }
        measurement = self.measurement.clone()
        return Posterior(result.draws, measurement, diagnostics, sampler.layout, settings)

    def _add_network_checks(self, result: CheckedDraws, outlier_check: Check) -> Diagnostics:
        held_out = self.sampler.held_out
        failed_checks = self._get_training_failures()
        if not result.draws.std.isfinite().all():
            failed_checks.append(NON_FINITE_MESSAGE)
        return result.diagnostics.add_results(
            outlier_check,
            *held_out.checks,
            failed_checks=failed_checks,
            advisories=(*self.sampler.record.warnings, *held_out.advisories),
        )

    def _get_refinable_problem(self, single_pass: CheckedDraws) -> InverseProblem | None:
        """None without a gradient, which the local test has probed, or after failed training."""
        problem = self.sampler.problem
        fit = single_pass.diagnostics.fit
        has_gradient = fit and fit.local_residual and fit.local_residual.is_backprojected
        has_spread = self.sampler.held_out.spread_ratio > MIN_REFINABLE_SPREAD_RATIO
        is_finite = single_pass.draws.std.isfinite().all()
        if not (has_gradient and has_spread and is_finite) or check_training(self.sampler.record):
            return None
        return problem if problem and can_refine(problem) else None

    @disable_reduced_precision()
    def _refine_draws(self, result: CheckedDraws, problem: InverseProblem) -> CheckedDraws:
        sampler = self.sampler
        likelihood = MeasurementLikelihood(problem, self.measurement.to(sampler.device))
        run = self
        if needs_update(result.fit.misfit, self.measurement):
            pilot_outputs = self._sample_pilot_outputs()
            update = LikelihoodUpdate(
                sampler.conditioner, likelihood, pilot_outputs, sampler.held_out.update_inflation
            )
            run = replace(self, update=update)
            message = UPDATE_MESSAGE.format(misfit=result.fit.misfit)
            # The local tests of a network that fails validation also fail on ordinary fields.
            passes_validation = all(check.passed for check in sampler.held_out.checks)
            result = run._sample_and_check().include_earlier_failures(
                result, "likelihood update", message, retains_maps=passes_validation
            )
        if has_local_failure(result):
            result = apply_departure(result, run, sampler.conditioner.scaling, likelihood)
        return result

    def condition_on(self, measurement: Tensor) -> tuple[MeasurementRun, Tensor] | None:
        """See `DrawSource`. An update is specific to the original measurement."""
        if self.update:
            return None
        run = replace(self, condition=self.sampler.conditioner(measurement[None]))
        return run, run._restore_fields(run._sample_pilot_outputs()).mean(0)

    def transform_and_check(self, transform: FieldTransform) -> CheckedDraws:
        """See `DrawSource`."""
        return replace(self, departure=transform)._sample_and_check()

    def _sample_pilot_outputs(self) -> Tensor:
        return torch.cat(list(self._generate_outputs(PILOT_DRAW_COUNT, " pilot")))

    def _sample_and_check(self) -> CheckedDraws:
        draws = FieldDraws(lambda: self._generate_fields(self.draw_count), self.max_stored_values)
        if self.draw_count >= NULL_COUNT:
            chunks = draws.iterate_chunks()
        else:
            chunks = self._generate_fields(NULL_COUNT)
        fields = collect_rows(chunks, NULL_COUNT)
        return CheckedDraws(draws, fields, self._check_draws(fields))

    def _restore_fields(self, outputs: Tensor) -> Tensor:
        conditioner = self.sampler.conditioner
        return conditioner.scaling.restore_units(conditioner.apply_bounds(outputs))

    def _generate_fields(self, draw_count: int) -> Iterator[Tensor]:
        """Chunks of fields in physical units. The same arguments give the same fields."""
        rng = make_rng(self.seed, f"{self.purpose} refinement", self.sampler.device)
        for outputs in self._generate_outputs(draw_count):
            with torch.no_grad(), suspend_caller_modes(), disable_reduced_precision():
                fields = self.update(outputs, rng) if self.update else self._restore_fields(outputs)
                if self.departure:
                    fields = self.departure(fields, rng)
            yield fields

    def _generate_outputs(self, draw_count: int, purpose_suffix: str = "") -> Iterator[Tensor]:
        sampler = self.sampler
        device = sampler.device
        condition = self.condition
        rng = make_rng(self.seed, self.purpose + purpose_suffix, device)
        use_bfloat16 = sampler.record.bfloat16 and has_fast_bfloat16(device)
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16)
        chunk_size = get_chunk_size(2 * max(sampler.field_spec.value_count, 64), device)
        with torch.no_grad(), autocast:
            encoding = sampler.generator.encode(condition.feature_maps, condition.embedding)
        for start in range(0, draw_count, chunk_size):
            # The contexts close before each yield, so that they do not leak to the consumer.
            with torch.no_grad(), autocast:
                (outputs,) = sampler.conditioner.generate_outputs(
                    sampler.generator, condition, min(chunk_size, draw_count - start), rng, encoding
                )
            yield outputs

    def _get_training_failures(self) -> list[str]:
        return [*self.sampler.held_out.failed_checks, *check_training(self.sampler.record)]

    def _check_draws(self, fields: Tensor) -> Diagnostics:
        """The predictive checks of `fields`, if there is a forward model."""
        sampler = self.sampler
        problem = sampler.problem
        if problem is None or sampler.lacks_model:
            return Diagnostics(advisories=(UNCHECKED_FIT_MESSAGE,) if sampler.lacks_model else ())
        scaling = sampler.conditioner.scaling
        field_size = sampler.field_spec.value_count
        predictions = map_rows(problem.predict, fields, field_size, sampler.device)
        # If training failed, the residual carries no information about the bounds.
        has_bounds_test = not self.departure and not self._get_training_failures()
        diagnostics = check_predictions(
            problem,
            self.measurement,
            fields.to(sampler.device),
            predictions,
            scaling=scaling if has_bounds_test else None,
            known_misfit=(sampler.held_out.misfit_limit or 0.0, UNUSED_DATA_MESSAGE),
        )
        if (bounds := sampler.held_out.attempted_bounds) is None:
            if predictions.isfinite().all():
                return diagnostics
            bounds = scaling.get_bounds()

        def predict_within_bounds(probe_fields: Tensor) -> Tensor:
            return problem.predict(probe_fields.clamp(*bounds.to(probe_fields)))

        return diagnostics.add_results(
            check_failed_solves(predict_within_bounds, fields, field_size, sampler.device)
        )
