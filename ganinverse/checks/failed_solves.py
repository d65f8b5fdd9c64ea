"""A test of whether the region in which the model fails cuts off posterior mass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from ..linalg.pca import compute_leading_directions
from ..posterior.diagnostics import Check
from ..runtime.chunking import map_rows, subsample_evenly
from ..runtime.rng import make_rng
from ..runtime.validation import find_finite_rows
from .residuals import SIGNIFICANCE_LEVEL

PROBE_COUNT = 512
MIN_NEIGHBOR_COUNT = 8
#: About this fraction fails where the failures cut a few percent off a normal distribution.
MAX_FAILED_FRACTION = 0.01


def check_failed_solves(
    predict: Callable[[Tensor], Tensor],
    draws: Tensor,
    field_size: int,
    device: torch.device,
) -> Check:
    """Solve samples of a kernel density estimate of `draws`.

    The draws avoid the region of failed solves, but the estimate extends into it wherever they end
    at its edge. Each kernel has the covariance of a draw's neighbours, so that it spans one mode.

    Args:
        predict: The model's output for a batch like `draws`, which are on the CPU.
    """
    draws = subsample_evenly(draws, PROBE_COUNT)
    standardized = (draws / draws.std(0)).nan_to_num(0.0, 0.0, 0.0).flatten(1).double()
    neighbor_count = min(max(len(draws) // 8, MIN_NEIGHBOR_COUNT), len(draws))
    neighbors = torch.cdist(standardized, standardized).topk(neighbor_count, largest=False).indices
    centers = torch.arange(PROBE_COUNT) % len(draws)
    rng = make_rng(0, "failure probes")
    choices = torch.randint(neighbor_count, (2, PROBE_COUNT), generator=rng)
    first, second = draws[neighbors[centers, choices]]
    probes = draws[centers] + (first - second) / 2**0.5
    fraction = compute_failed_fraction(predict, probes, field_size, device)
    return Check(
        "Fraction of failed solves near the draws",
        fraction,
        MAX_FAILED_FRACTION,
        f"Failed solves cut off part of the posterior: the model fails for {fraction:.1%} of the "
        f"fields near the draws, above the limit of {MAX_FAILED_FRACTION:.0%}. Make the model "
        "solve them or, if they are impossible, exclude them in the prior or the examples.",
    )


def compute_failed_fraction(
    predict: Callable[[Tensor], Tensor], inputs: Tensor, field_size: int, device: torch.device
) -> float:
    """The fraction of `inputs` whose prediction is not finite."""
    is_solved = map_rows(lambda chunk: find_finite_rows(predict(chunk)), inputs, field_size, device)
    return float((~is_solved).double().mean())


class FailedPairs(NamedTuple):
    """What the examples without a finite measurement imply for an amortized sampler.

    Attributes:
        attempted_bounds: See `HeldOutCheck`.
    """

    attempted_bounds: Tensor | None = None
    failed_checks: tuple[str, ...] = ()


def inspect_failed_pairs(
    examples: Tensor, is_solved: Tensor, is_failed: Tensor, *, has_model: bool
) -> FailedPairs:
    """With a model, `check_failed_solves` tests each posterior. Without one, all fail or none."""
    if not is_failed.any():
        return FailedPairs()
    is_attempted = is_solved | is_failed
    attempted = examples[is_attempted]
    labels = is_failed[is_attempted]
    if has_model:
        return FailedPairs(torch.stack(attempted.aminmax(dim=0)))
    fraction = float(labels.double().mean())
    if fraction <= MAX_FAILED_FRACTION or not _is_dependent_on_fields(labels, attempted):
        return FailedPairs()
    message = (
        f"Failed solves cut off part of the posterior: {fraction:.1%} of the measurements are not "
        f"finite, above the limit of {MAX_FAILED_FRACTION:.0%}, and their fields differ from the "
        "others. Repair those pairs or, if such fields are impossible, remove them."
    )
    return FailedPairs(failed_checks=(message,))


def _is_dependent_on_fields(labels: Tensor, fields: Tensor) -> bool:
    """Whether the ranks of a principal component differ in location or spread between labels."""
    directions = compute_leading_directions(fields, make_rng(0, "failed pairs"))
    ranks = (fields.flatten(1) @ directions).argsort(0).argsort(0).double()
    ranks -= ranks.mean(0)
    features = torch.cat([ranks, ranks.abs(), labels[:, None]], dim=1)
    statistics = torch.corrcoef(features.T)[-1, :-1].abs() * len(labels) ** 0.5
    return bool(statistics.max() > -special.ndtri(SIGNIFICANCE_LEVEL / (2 * len(statistics))))
