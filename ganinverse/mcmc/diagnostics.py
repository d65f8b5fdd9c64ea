"""Whether chains have converged: R-hat, effective sample sizes and Monte Carlo errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..runtime.chunking import subsample_evenly
from ..runtime.validation import Array, as_tensor
from ..storage.schema import register_type

#: The convergence criteria of docs/mcmc.md.
MAX_RHAT = 1.05
MIN_ESS = 400
MAX_DIVERGENT_FRACTION = 0.01
#: The fewest draws of a chain from which ArviZ computes a statistic.
MIN_CHAIN_LENGTH = 4

# The rest are heuristic.

#: The batch-means ESS uses this many batches over all chains. It clips values at this many median
#: absolute deviations, which it estimates from a subsample of this size.
TOTAL_BATCH_COUNT = 64
CLIPPING_MAD_COUNT = 4
MEDIAN_SAMPLE_SIZE = 255
#: A batch-means ESS above both of these meets the R-hat and ESS limits despite its own error.
SUFFICIENT_APPROXIMATE_ESS = 2500
MIN_ESS_PER_CHAIN = 30
PROGRESS_QUANTITY_COUNT = 3
#: An outlier chain's distance, in sums of its own std and the chains' median std.
OUTLIER_STD_COUNT = 3
MIN_OUTLIER_TEST_DRAWS = 50


@register_type("ChainDiagnostics", "converged warnings least_ess divergences failures quantities")
@dataclass(frozen=True, eq=False)
class ChainDiagnostics:
    """Convergence of a run. The tensors have one entry for each quantity checked.

    Attributes:
        converged: Every R-hat is at most 1.05, every ESS is at least 400, no chain is stuck or
            apart from the rest, and at most 1% of the transitions diverged. NaN never passes.
        warnings: Each failed check or advisory, with its remedy.
        least_ess: The smallest bulk or tail ESS of the quantities that mix worst.
        divergences: Transitions after warm-up whose trajectory was abandoned.
        failures: The divergences that reached a NaN or zero density.
        quantities: ``(chain, draw, quantity)``, what was checked.
    """

    converged: bool
    warnings: tuple[str, ...]
    least_ess: float
    divergences: int
    failures: int
    quantities: Tensor = field(repr=False)

    @cached_property
    def rhat(self) -> Tensor:
        """Rank-normalized split R-hat."""
        return _compute_statistic(self.quantities, "rhat")

    @cached_property
    def ess(self) -> Tensor:
        """Bulk effective sample size."""
        return _compute_statistic(self.quantities, "ess")

    @cached_property
    def ess_tail(self) -> Tensor:
        """Effective sample size of the 5% and 95% quantiles."""
        return _compute_statistic(self.quantities, "ess", method="tail", prob=0.05)

    @cached_property
    def mcse(self) -> Tensor:
        """Monte Carlo standard error of the mean."""
        return _compute_statistic(self.quantities, "mcse") * self.quantities.std((0, 1))


def diagnose(
    values: Array,
    *,
    divergences: int = 0,
    failures: int = 0,
    faults: Sequence[str] = (),
    transitions: int | None = None,
) -> ChainDiagnostics:
    """Check the convergence of ``(chain, draw, quantity)`` values.

    Args:
        faults: Further failed checks, as messages.
        transitions: The number in which `divergences` were counted, if the draws were thinned.
    """
    draws = as_tensor(values, "values").double()
    if draws.ndim != 3 or draws.numel() == 0:
        raise ValueError(f"values must have shape (chain, draw, d), not {tuple(draws.shape)}.")
    # Exact statistics cost more than a cheap model's draws, so only borderline quantities get them.
    approximate_ess = _estimate_batch_means_ess(draws)
    borderline = draws[
        ..., approximate_ess <= max(SUFFICIENT_APPROXIMATE_ESS, float(approximate_ess.min()))
    ]
    rhat = _compute_statistic(borderline, "rhat")
    min_ess = _compute_min_ess(borderline)
    transitions = transitions or draws.shape[0] * draws.shape[1]
    failed_checks = list(faults)
    advisories: list[str] = []

    is_constant = (draws.amax(1) == draws.amin(1)).any(1)
    if is_constant.any():
        failed_checks.append(
            f"{int(is_constant.sum())} of {len(is_constant)} chains never moved. Check that the "
            "density is smooth and finite where they started, or lengthen the warm-up."
        )
    if rhat.isnan().any():
        failed_checks.append(
            "R-hat could not be computed. It needs at least 2 chains of 4 finite, varying draws."
        )
    elif rhat.max() > MAX_RHAT:
        failed_checks.append(
            f"The chains disagree: R-hat reaches {rhat.max():.3f}, above {MAX_RHAT}. Run longer. "
            "If it stays high, they are in separate modes, whose weights these draws do not give."
        )
    elif has_outlier_chain(draws):
        failed_checks.append(
            "Some chains lie far from the rest, in separate modes whose weights these draws do not "
            "give. Run longer, or use tempering."
        )
    if min_ess < MIN_ESS:
        failed_checks.append(
            f"Too few effective draws: {min_ess:.0f}, below {MIN_ESS}. Run longer."
        )
    if unstable_count := divergences - failures:
        is_excessive = unstable_count > MAX_DIVERGENT_FRACTION * transitions
        (failed_checks if is_excessive else advisories).append(
            f"{unstable_count} of {transitions} transitions diverged, so a sharply curved region "
            "may be under-explored. Increase target_acceptance, for instance to 0.95."
        )
    if failures:
        advisories.append(
            f"{failures} of {transitions} transitions met a NaN or zero density, such as a failed "
            "solve, and were rejected. The draws leave out the region where that happens."
        )
    return ChainDiagnostics(
        not failed_checks, (*failed_checks, *advisories), min_ess, divergences, failures, draws
    )


def estimate_min_ess(draws: Tensor) -> float:
    """A cheap progress measure: the minimum ESS of the quantities with the worst batch means."""
    indices = _estimate_batch_means_ess(draws).argsort()[:PROGRESS_QUANTITY_COUNT]
    return _compute_min_ess(draws[..., indices])


def has_outlier_chain(draws: Tensor) -> bool:
    """Whether a chain's mean is several within-chain stds from the median of the chains' means.

    R-hat is insensitive to one chain among many that is in a separate mode.
    """
    if draws.shape[1] < MIN_OUTLIER_TEST_DRAWS:
        return False
    means, stds = draws.mean(1), draws.std(1)
    deviations = (means - means.median(0).values).abs()
    return bool((deviations > OUTLIER_STD_COUNT * (stds + stds.median(0).values)).any())


def _estimate_batch_means_ess(draws: Tensor) -> Tensor:
    """For each quantity, the smaller ESS of its standardized value and of that value's magnitude.

    Like ranks, both are bounded, so that outliers do not mask slow mixing. The result is zero where
    it is undefined.
    """
    chain_count, draw_count, _ = draws.shape
    batch_count = max(-(-TOTAL_BATCH_COUNT // chain_count), 2)
    if chain_count < 2 or draw_count < MIN_CHAIN_LENGTH * batch_count:
        return draws.new_zeros(draws.shape[2])
    subset = subsample_evenly(draws.flatten(0, 1), MEDIAN_SAMPLE_SIZE)
    median = subset.median(0).values
    scale = CLIPPING_MAD_COUNT * (subset - median).abs().median(0).values
    truncated = draws[:, : draw_count - draw_count % batch_count]
    standardized = (truncated - median).float().div_(scale.float()).clamp_(-1, 1)
    estimates = []
    for feature in (standardized, standardized.abs()):
        means = feature.unflatten(1, (batch_count, -1)).mean(2).flatten(0, 1)
        variance = feature.square().mean((0, 1)) - means.mean(0).square()
        estimates.append(len(means) * variance / means.var(0))
    ess = torch.minimum(*estimates).nan_to_num(0.0, 0.0)
    # Many short chains can have a large ESS and still fail R-hat.
    has_short_chains = ess < MIN_ESS_PER_CHAIN * chain_count
    ess = torch.where(has_short_chains, ess.clamp(max=SUFFICIENT_APPROXIMATE_ESS), ess)
    return ess * draws.sum((0, 1)).isfinite()


def _compute_min_ess(draws: Tensor) -> float:
    bulk_ess = _compute_statistic(draws, "ess")
    tail_ess = _compute_statistic(draws, "ess", method="tail", prob=0.05)
    return float(torch.minimum(bulk_ess, tail_ess).nan_to_num(0.0).min())


def _compute_statistic(draws: Tensor, name: str, **options: str | float) -> Tensor:
    """ArviZ's statistic `name` for each standardized quantity; NaN where it is undefined."""
    # ArviZ takes a second to import, which a caller who wants only the draws need not pay.
    from arviz_stats.base import array_stats

    result = torch.full((draws.shape[2],), math.nan, dtype=torch.float64)
    if draws.shape[1] < MIN_CHAIN_LENGTH or (name == "rhat" and len(draws) < 2):
        return result
    std = draws.std((0, 1))
    is_valid = std.isfinite() & (std > 0)
    if is_valid.any():
        # ArviZ treats a range below 1e-15 as constant, whatever the unit.
        series = ((draws - draws.mean((0, 1))) / std).permute(2, 0, 1)[is_valid].numpy()
        with np.errstate(divide="ignore", invalid="ignore"):
            result[is_valid] = torch.as_tensor(
                getattr(array_stats, name)(series, **options)
            ).double()
    return result
