"""Missing readings: they are dropped from the likelihood, and restored as NaN in the result."""

import math
from dataclasses import replace

from torch import Tensor

from ..posterior.result import Posterior
from .initialization import InferenceContext


def drop_missing_readings(
    context: InferenceContext, measurement: Tensor
) -> tuple[InferenceContext, Tensor]:
    """The context restricted to the readings that are not NaN, and those readings."""
    (present_indices,) = (~measurement.isnan()).flatten().nonzero(as_tuple=True)
    if len(present_indices) == measurement.numel():
        return context, measurement
    restricted = replace(context, problem=context.problem.of_readings(present_indices))
    return restricted, measurement.flatten()[present_indices]


def restore_missing_readings(posterior: Posterior, measurement: Tensor) -> Posterior:
    """The posterior of the present readings, with its predictive check in `measurement`'s shape."""
    fit = posterior.diagnostics.fit
    is_present = ~measurement.isnan()
    if fit is None or is_present.all():
        return posterior

    def scatter_readings(values: Tensor, fill_value: float) -> Tensor:
        return values.new_full(measurement.shape, fill_value).masked_scatter(is_present, values)

    predicted = scatter_readings(fit.predicted, math.nan)
    residual = scatter_readings(fit.residual, math.nan)
    fit = replace(fit, predicted=predicted, residual=residual)
    if (local := fit.local_residual) is not None and not local.is_backprojected:
        local = replace(local, statistics=scatter_readings(local.statistics, 0.0))
        fit = replace(fit, local_residual=local)
    diagnostics = replace(posterior.diagnostics, fit=fit)
    return replace(posterior, measurement=measurement.clone(), diagnostics=diagnostics)
