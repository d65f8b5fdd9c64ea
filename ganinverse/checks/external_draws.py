"""A checked `Posterior` from draws that another method made."""

from collections.abc import Mapping, Sequence

import torch

from ..posterior.draws import FieldDraws
from ..posterior.result import Posterior, warn_if_untrusted
from ..problem.inverse_problem import InverseProblem, as_measurements
from ..runtime.chunking import map_rows, split_chunks, subsample_evenly
from ..runtime.devices import Device, disable_reduced_precision, resolve_device
from ..runtime.validation import Array, as_finite
from .failed_solves import check_failed_solves
from .predictive import check_predictions
from .score_test import NULL_COUNT


@disable_reduced_precision()
@torch.no_grad()
def build_posterior(
    problem: InverseProblem,
    draws: Array,
    y: Array,
    *,
    local_test: bool = True,
    failed_checks: Sequence[str] = (),
    warnings: Sequence[str] = (),
    settings: Mapping[str, str | int | float] | None = None,
    device: Device = None,
) -> Posterior:
    """A `Posterior` from your own draws, for the report, the exports and `save`.

    The misfit and the local residual of up to 32 of the draws are tested, as for either route. The
    verdict says nothing of the convergence of the method that made them.

    Args:
        draws: ``(n, *shape)`` fields in physical units, with n of at least 2. They are copied.
        y: The one measurement that they are conditioned on. NaN marks a missing reading.
        local_test: False tests the misfit alone. The local test needs the noise's correlation, so
            switch it off if the stated noise stands for a model error whose correlation is unknown.
        failed_checks: Messages of your own checks that failed. Each fails the verdict.
        warnings: Lesser messages, which leave the posterior trusted.
        settings: Further rows for the report's table of settings.
        device: Where the model is solved; by default the GPU if there is one.
    """
    if not isinstance(problem, InverseProblem):
        raise ValueError(f"problem must be an InverseProblem, not a {type(problem).__name__}.")
    for name, messages in (("failed_checks", failed_checks), ("warnings", warnings)):
        if isinstance(messages, str) or not all(isinstance(text, str) for text in messages):
            raise ValueError(f"{name} must be a list of strings, not {messages!r:.80}.")
    fields = as_finite(draws, "draws").clone()
    if fields.ndim < 2 or len(fields) < 2 or problem.input_shape not in (None, fields.shape[1:]):
        raise ValueError(
            f"draws must have shape (n, *{problem.input_shape or 'shape'}) with n of at least 2, "
            f"but has shape {tuple(fields.shape)}."
        )
    field_size = fields[0].numel()
    solver_device = resolve_device(device)
    checked_fields = subsample_evenly(fields, NULL_COUNT)
    predictions = map_rows(problem.predict, checked_fields, field_size, solver_device)
    output_shape = tuple(predictions.shape[1:])
    measurements, is_single = as_measurements(y, output_shape)
    if not is_single:
        raise ValueError(f"y must be one measurement of shape {output_shape}, not several.")
    problem.nominal_noise.check(output_shape)
    problem.nominal_noise.check_measurement(measurements)

    diagnostics = check_predictions(
        problem,
        measurements[0],
        checked_fields.to(solver_device),
        predictions,
        scaling=None,
        has_local_test=local_test,
    )
    if not predictions.isfinite().all():
        check = check_failed_solves(problem.predict, checked_fields, field_size, solver_device)
        diagnostics = diagnostics.add_results(check)
    posterior = Posterior(
        FieldDraws(lambda: split_chunks(fields, field_size)),
        measurements[0].clone(),
        diagnostics.add_results(failed_checks=failed_checks, advisories=warnings),
        problem.model_info.layout,
        {**problem.describe(), "sampler": "External draws", **(settings or {})},
    )
    warn_if_untrusted([posterior])
    return posterior
