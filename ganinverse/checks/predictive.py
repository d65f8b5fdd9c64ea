"""The posterior predictive checks of both routes, in units of the stated noise."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..networks.scaling import FieldScaling
from ..posterior.diagnostics import Check, Diagnostics, LocalResidual, PredictiveCheck
from ..problem.inverse_problem import InverseProblem
from ..problem.noise import UnknownLevel
from ..runtime.validation import find_finite_rows
from .bounds import check_bounds
from .local_residual import compute_local_residual
from .residuals import (
    MAX_MISFIT,
    compute_misfits,
    compute_sampling_limit,
    compute_scores,
    estimate_noise_factors,
    is_misfit_too_small,
    select_present_noise,
)
from .score_test import ScoreTest, compute_weighted_residuals

MISMATCH_CAUSE = (
    "Either the noise is understated, or the model or the prior cannot produce this measurement. "
    "Check their units and orientation, and that the examples resemble the field."
)


def check_predictions(
    problem: InverseProblem,
    measurement: Tensor,
    fields: Tensor,
    predictions: Tensor,
    *,
    scaling: FieldScaling | None,
    noise_factors: Tensor | None = None,
    likelihood_checks: Sequence[Check] = (),
    known_misfit: tuple[float, str] = (0.0, ""),
    has_local_test: bool = True,
) -> Diagnostics:
    """Test the misfit, the local residual and the bounds of some posterior draws.

    Args:
        fields: ``(n, *shape)``, on the device that solves the model.
        predictions: Their ``(n, *output_shape)`` outputs, on the CPU like all other arguments.
        scaling: Holds the bounds to which the draws are confined, if they are.
        noise_factors: ``(n,)``, each draw's multiple of an `UnknownLevel`. By default they are
            estimated from the residuals.
        likelihood_checks: Further tests of the residual, for a method that is exact.
        known_misfit: The largest misfit that the method's own approximation explains, and a
            message that names that cause.
    """
    noise = select_present_noise(problem.nominal_noise, measurement)
    dtype = measurement.dtype
    is_solved = find_finite_rows(predictions)
    if noise_factors is None and isinstance(problem.noise, UnknownLevel):
        noise_factors = estimate_noise_factors(problem.noise, noise, measurement, predictions)
    scores = compute_scores(noise, measurement, predictions, noise_factors)
    misfit = float(compute_misfits(scores, measurement).median())
    cause = known_misfit[1] if misfit <= known_misfit[0] else MISMATCH_CAUSE
    checks = [check_misfit(misfit, measurement, cause), *likelihood_checks]
    # These tests overlap, so one message is enough.
    failures = [check.message for check in checks if not check.passed][:1]

    local_residual = is_at_bound = is_past_bound = None
    failed_checks: tuple[str, ...] = ()
    advisories: tuple[str, ...] = ()
    if has_local_test and is_solved.sum() >= 2:
        scores = scores[is_solved]
        fields = fields[is_solved.to(fields.device)]
        # The mean itself, of several modes, may be a field that the model cannot solve.
        central_index = (fields - fields.mean(0)).flatten(1).norm(dim=1).argmin()
        test = ScoreTest(
            predict=problem.predict_reshaped,
            is_differentiable=problem.model_info.is_differentiable,
            noise=noise,
            noise_factor=1.0 if noise_factors is None else float(noise_factors.median()),
            measurement=measurement,
            field=fields[central_index],
            weighted_residuals=compute_weighted_residuals(scores, ~measurement.isnan()),
        )
        local_residual = compute_local_residual(test)
        checks.append(local_check := _check_local_residual(local_residual))
        failures += [] if local_check.passed else [local_check.message]
        if scaling is not None:
            bounds_check, is_at_bound, is_past_bound, advisories = check_bounds(
                test, fields.cpu(), scaling, local_residual
            )
            checks.append(bounds_check)
            failed_checks = () if bounds_check.passed else (bounds_check.message,)

    fit_advisories = []
    if not failures and noise.exact_scores and is_misfit_too_small(misfit, measurement):
        fit_advisories.append(
            f"The residual is only {misfit:.2g} times the noise, so the error bars may be wider "
            "than they need be. Lower the noise level, or infer it with UnknownLevel."
        )
    fit = PredictiveCheck(
        predicted=noise.expected(predictions.double()).nanmean(0).to(dtype),
        residual=scores.mean(0).masked_fill(measurement.isnan(), math.nan).to(dtype),
        misfit=misfit,
        acceptable=not failures,
        warnings=(*failures, *fit_advisories),
        local_residual=local_residual,
        is_at_bound=is_at_bound,
        is_past_bound=is_past_bound,
    )
    return Diagnostics(
        fit=fit, failed_checks=failed_checks, advisories=advisories, checks=tuple(checks)
    )


def check_misfit(misfit: float, measurement: Tensor, cause: str) -> Check:
    """Draws fit if `misfit` is within sampling error of 1, or at most `MAX_MISFIT`."""
    limit = max(MAX_MISFIT, compute_sampling_limit(measurement))
    message = f"The residual is {misfit:.3g} times the noise, above the limit of {limit:.3g}."
    return Check("Misfit: RMS residual over the noise", misfit, limit, f"{message} {cause}")


def _check_local_residual(local_residual: LocalResidual) -> Check:
    index = local_residual.peak_index
    limit = local_residual.limit
    value = float(local_residual.statistics[index])
    location = "entry" if local_residual.is_backprojected else "reading"
    return Check(
        "Largest local residual, in standard errors",
        abs(value),
        limit,
        f"The measurement calls for {'higher' if value > 0 else 'lower'} values than the draws "
        f"have near {location} {list(index)}, by {abs(value):.1f} standard errors against a limit "
        f"of {limit:.1f}. The field may have a feature there that the prior or the examples lack. "
        "See the map of the local residual.",
    )
