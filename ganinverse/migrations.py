"""Bring an object from a file of an earlier format up to date.

A file is first decoded, and a key that it lacks takes its attribute's default. The migrations from
its version on then run in order.
"""

from dataclasses import replace
from typing import Any

from .amortized.sampler import AmortizedSampler
from .checks.predictive import check_misfit
from .checks.residuals import MAX_MISFIT, check_validation_misfit
from .posterior.result import Posterior
from .storage.archive import FORMAT_VERSION
from .training.record import TrainingRecord

#: Format 1 records a non-finite loss only as a warning that starts with this text.
DIVERGENCE_PREFIX = "Training stopped at step"
#: Format 1 stores the 99.9th percentile of the validation misfits, and not their median. That of
#: a network with a median of 1 can be twice `MAX_MISFIT`, so the limit leaves a margin above it.
MAX_TAIL_MISFIT = 3 * MAX_MISFIT


def migrate_object(loaded_object: Any, format_version: int) -> Any:
    for version in range(format_version, FORMAT_VERSION):
        loaded_object = MIGRATIONS[version](loaded_object)
    return loaded_object


def _migrate_from_format_1(loaded_object: Any) -> Any:
    """Derive the attributes of format 2 that a verdict depends on."""
    if isinstance(record := getattr(loaded_object, "record", None), TrainingRecord):
        record.diverged = any(text.startswith(DIVERGENCE_PREFIX) for text in record.warnings)
    if isinstance(sampler := loaded_object, AmortizedSampler) and sampler.held_out.misfit_limit:
        misfit = sampler.held_out.misfit_limit
        check = check_validation_misfit("99.9th percentile", misfit, MAX_TAIL_MISFIT)
        sampler.held_out = replace(sampler.held_out, checks=(check,))
    if isinstance(loaded_object, Posterior):
        return _add_misfit_check(loaded_object)
    return loaded_object


def _add_misfit_check(posterior: Posterior) -> Posterior:
    """Format 1 stores the misfit without a limit, and accepts any that the network usually has."""
    if (fit := posterior.diagnostics.fit) is None:
        return posterior
    check = check_misfit(fit.misfit, posterior.measurement, "Sample again for the other checks.")
    if fit.acceptable and not check.passed:
        fit = replace(fit, acceptable=False, warnings=(check.message, *fit.warnings))
    return replace(posterior, diagnostics=replace(posterior.diagnostics, fit=fit, checks=(check,)))


#: For each earlier format version, the function that gives an object of the next version.
MIGRATIONS = {1: _migrate_from_format_1}
