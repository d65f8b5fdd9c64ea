"""A test of whether the measurement pushes entries past the examples' bounds."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..networks.scaling import FieldScaling
from ..posterior.diagnostics import Check, LocalResidual
from .residuals import SIGNIFICANCE_LEVEL, compute_scores
from .score_test import ScoreTest, compute_t_limit, compute_t_statistics

#: A value is at a bound within this fraction of the range between the bounds.
BOUND_TOLERANCE = 0.05
#: A draw is pinned to a bound within this fraction of the range.
PINNED_TOLERANCE = 0.002
#: A bound sets the end of an entry's 90% interval if this fraction of the draws is at it.
TAIL_FRACTION = 0.05
#: The shift past a bound that the null hypothesis allows, as a fraction of the range. Data from a
#: finer grid than the model's ask for about this much overshoot at a thin feature.
NULL_OVERSHOOT = 0.01
#: The step of the finite difference, as a fraction of the range.
DIFFERENCE_STEP = 0.02
CUT_INTERVALS = (
    "The intervals of {:,} entries end at the limit of the examples' range. That end is not a "
    "limit from the measurement, so it holds only if the field cannot pass that range."
)


class BoundsTest(NamedTuple):
    """The check, with ``(2, *shape)`` masks for the lower and the upper bound; see `Fit`."""

    check: Check
    is_at_bound: Tensor
    is_past_bound: Tensor
    advisories: tuple[str, ...]


def check_bounds(
    test: ScoreTest, fields: Tensor, scaling: FieldScaling, local_residual: LocalResidual
) -> BoundsTest:
    """Test a shift past each bound of all entries that are at it, and of each region of them.

    Args:
        fields: ``(n, *shape)`` draws, on the CPU.
    """
    center = test.field
    bounds = scaling.get_bounds()
    outward = torch.tensor([-1.0, 1.0]).reshape(2, *[1] * center.ndim)
    extent = bounds[1] - bounds[0]

    def compute_gaps(values: Tensor) -> Tensor:
        """``(n, 2, *shape)`` distances from the bounds, as fractions of the range."""
        return (outward * (bounds - values[:, None]) / extent).nan_to_num(1.0, 1.0, 1.0)

    gaps = compute_gaps(fields)
    is_near = gaps <= BOUND_TOLERANCE
    fractions = is_near.float().mean(0)
    is_at_bound = fractions >= TAIL_FRACTION
    # The step is inward, since a model may refuse values past a bound.
    steps = -DIFFERENCE_STEP * outward * fractions * extent
    predictions = test.predict(torch.cat([center[None], center + steps.to(center)])).cpu()
    scores = compute_scores(test.noise, test.measurement, predictions) / test.noise_factor
    projections = test.weighted_residuals.flatten(1) @ (scores[1:] - scores[0]).flatten(1).T
    # The first part of a shift only closes the gap to the bound. The estimated shift, in steps, is
    # the projection over its variance.
    gap = ((gaps * is_near).mean(0) * fractions).flatten(1).sum(1)
    gap_in_steps = (gap / fractions.square().flatten(1).sum(1) + NULL_OVERSHOOT) / DIFFERENCE_STEP
    projections[0] -= gap_in_steps * projections[1:].square().mean(0)

    # Draws that pile up on a bound, where an example does not, are evidence in themselves.
    has_atom = (compute_gaps(scaling.reference.cpu()[None])[0] <= NULL_OVERSHOOT).flatten(1).any(1)
    pinned_fractions = (gaps <= PINNED_TOLERANCE).float().mean(0).flatten(1).amax(1)
    levels = torch.where(
        (pinned_fractions >= 0.25) & ~has_atom, TAIL_FRACTION, SIGNIFICANCE_LEVEL / 2
    )
    limits = torch.tensor([compute_t_limit(len(projections) - 1, float(level)) for level in levels])
    statistics = compute_t_statistics(projections).float().reshape(outward.shape)
    statistics = statistics.expand_as(bounds)
    limits = limits.view_as(outward).expand_as(bounds)
    if local_residual.is_backprojected:
        local_statistics = outward * local_residual.statistics
        is_stronger = local_statistics / local_residual.limit > statistics / limits
        statistics = torch.where(is_stronger, local_statistics, statistics)
        limits = torch.where(is_stronger, local_residual.limit, limits)
    statistics = statistics.clamp(min=0) * is_at_bound
    is_past_bound = statistics > limits
    worst = (statistics / limits).argmax()
    value = float(statistics.flatten()[worst])
    limit = float(limits.flatten()[worst])
    is_cut = (gaps <= NULL_OVERSHOOT).float().mean(0) >= TAIL_FRACTION
    cut_count = int((is_cut & ~has_atom.view_as(outward) & ~is_past_bound).any(0).sum())
    advisories = (CUT_INTERVALS.format(cut_count),) if cut_count else ()
    check = _describe_push(value, limit, is_past_bound)
    return BoundsTest(check, is_at_bound, is_past_bound, advisories)


def _describe_push(value: float, limit: float, is_past_bound: Tensor) -> Check:
    counts = [
        f"{int(mask.sum()):,} {side}"
        for mask, side in zip(is_past_bound, ("below the lower", "above the upper"), strict=True)
        if mask.any()
    ]
    return Check(
        "Push past the examples' bounds, in standard errors",
        value,
        limit,
        f"The measurement pushes entries outside the examples' range ({' and '.join(counts)} "
        f"bound), by {value:.1f} standard errors against a limit of {limit:.1f}. The draws stop at "
        "the bound, so those intervals have no finite end there. Check the units, or add examples "
        "with a wider range.",
    )
