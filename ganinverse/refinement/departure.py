"""Add a feature that the examples lack to draws whose local residual test has failed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..networks.scaling import FieldScaling
from . import thresholds
from .inclusion import EllipticalInclusion
from .likelihood import MeasurementLikelihood, catch_model_error
from .result import CheckedDraws
from .sparse import SparseDeparture

DEPARTURE_MESSAGE = (
    "The measurement is inconsistent with the examples near entry {index}, where it calls for "
    "{direction} values; see the map of the local residual. The draws there include {feature}. An "
    "error in the model or the noise can also cause this."
)
FEATURE_DESCRIPTIONS = {
    "elliptical inclusion": "a uniform ellipse, whose intervals hold only if that shape is right",
    "sparse departure": "a feature from a generic sparse prior, whose intervals may be too narrow",
}
REJECTED_DEPARTURE_MESSAGE = (
    "No feature outside the examples' range was fitted, since the model raised {error!r:.200}."
)

#: Maps ``(n, *shape)`` fields in physical units to corrected ones.
type FieldTransform = Callable[[Tensor, torch.Generator], Tensor]


class DrawSource(Protocol):
    """The origin of the draws to which a departure is added."""

    def condition_on(self, measurement: Tensor) -> tuple[DrawSource, Tensor] | None:
        """The source for another `measurement` and its mean field, unless that is too costly."""

    def transform_and_check(self, transform: FieldTransform) -> CheckedDraws:
        """All draws after `transform`, checked against the original measurement without bounds."""


def has_local_failure(result: CheckedDraws) -> bool:
    """Whether the local residual test, on the field's grid, has failed."""
    local_residual = result.diagnostics.fit and result.fit.local_residual
    return bool(
        local_residual and local_residual.is_backprojected and local_residual.is_significant
    )


def apply_departure(
    earlier: CheckedDraws,
    source: DrawSource,
    scaling: FieldScaling,
    likelihood: MeasurementLikelihood,
) -> CheckedDraws:
    """An ellipse if it leaves no local failure, and otherwise a sparse departure.

    Either can also absorb an error of the model, so the verdict still fails.
    """
    local_residual = earlier.fit.local_residual
    assert local_residual is not None
    index = local_residual.peak_index
    fields = earlier.checked_fields.to(likelihood.measurement.device)
    name = "elliptical inclusion"
    result = catch_model_error(
        lambda: _apply_inclusion(source, scaling, likelihood, fields.mean(0), index)
    )
    if not isinstance(result, CheckedDraws) or has_local_failure(result):
        name = "sparse departure"
        result = catch_model_error(
            lambda: source.transform_and_check(
                SparseDeparture(scaling, likelihood, fields, local_residual)
            )
        )
    if not isinstance(result, CheckedDraws):
        advisories = [REJECTED_DEPARTURE_MESSAGE.format(error=result)]
        return replace(earlier, diagnostics=earlier.diagnostics.add_results(advisories=advisories))
    message = DEPARTURE_MESSAGE.format(
        index=list(index),
        direction="higher" if local_residual.statistics[index] > 0 else "lower",
        feature=FEATURE_DESCRIPTIONS[name],
    )
    return result.include_earlier_failures(earlier, name, message, retains_maps=True)


def _apply_inclusion(
    source: DrawSource,
    scaling: FieldScaling,
    likelihood: MeasurementLikelihood,
    background: Tensor,
    center: tuple[int, ...],
) -> CheckedDraws | None:
    if scaling.field_spec.spatial_dims != 2:
        return None
    inclusion = EllipticalInclusion.from_search(scaling, likelihood, background, center)
    if inclusion is None:
        return None
    # The background has absorbed a blurred part of the inclusion, which each alternation reduces.
    for _ in range(thresholds.ALTERNATION_COUNT):
        if (conditioned := source.condition_on(inclusion.remove_effect(background))) is None:
            break
        source, background = conditioned
        inclusion.fit_parameters(background)
    return source.transform_and_check(inclusion)
