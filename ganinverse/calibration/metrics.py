"""Calibration metrics of posterior draws against true fields: ranks, coverage, CRPS and TARP."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from ..posterior.diagnostics import SPREAD_RANGE
from ..storage.archive import Saveable
from ..storage.schema import register_type
from .thresholds import (
    MAX_COVERAGE,
    MIN_COVERAGE,
    MIN_TARP_LIMIT,
    NOMINAL_COVERAGE,
    RANK_BIN_COUNT,
    TARP_SIGNIFICANCE,
    UNDERCOVERAGE_SIGNIFICANCE,
)

#: The credible levels 0.05, 0.1, ..., 0.95 of the coverage curves.
LEVELS = torch.arange(1, RANK_BIN_COUNT, dtype=torch.float64) / RANK_BIN_COUNT


@register_type(
    "Calibration",
    "cases rms_error spread_ratio crps coverage levels coverage_curve rank_histogram tarp_curve "
    "trusted converged warnings baseline",
)
@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Saveable):
    """How posteriors compare with the fields that their measurements were simulated from.

    Ranks and coverage are taken along the leading principal directions of the example fields.

    Attributes:
        cases: The number of fields that were inverted.
        rms_error: The RMS error of the posterior mean, in the fields' units.
        spread_ratio: The RMS posterior std over `rms_error`; 1 if calibrated. Returning the prior
            passes this and coverage, so read them together with the error.
        crps: The mean continuous ranked probability score of an entry; lower is better.
        coverage: The fraction of true values inside the central 90% interval.
        levels, coverage_curve: The same fraction at other levels.
        rank_histogram: Relative frequencies of the true value's rank among the draws: uniform if
            calibrated, U-shaped if the posteriors are too narrow, and peaked if they are too wide.
        tarp_curve: Coverage at `levels` of balls about random points, which tests whole fields.
        trusted: The fraction of the posteriors that passed their own checks.
        converged: The fraction whose chains converged.
        baseline: The same metrics for the Gaussian prior that was fitted to the same examples.
    """

    cases: int
    rms_error: float
    spread_ratio: float
    crps: float
    coverage: float
    levels: Tensor
    coverage_curve: Tensor
    rank_histogram: Tensor
    tarp_curve: Tensor
    trusted: float
    converged: float
    warnings: tuple[str, ...]
    baseline: Calibration | None = None

    @property
    def loses_to_baseline(self) -> bool:
        """Whether the fitted Gaussian has both the lower error and the lower CRPS."""
        if (baseline := self.baseline) is None:
            return False
        return baseline.rms_error < self.rms_error and baseline.crps < self.crps

    @property
    def tarp_deviation(self) -> float:
        """The largest distance of `tarp_curve` from `levels`."""
        return float((self.tarp_curve - self.levels).abs().max())

    @property
    def tarp_limit(self) -> float:
        """The Kolmogorov-Smirnov limit of `tarp_deviation` for this many cases, at least 0.1."""
        return max(MIN_TARP_LIMIT, float(special.smirnovi(self.cases, TARP_SIGNIFICANCE / 2)))

    @property
    def tarp_coverage(self) -> float:
        """The coverage of the central 90% interval of a field's distance from a reference field."""
        return float(self.tarp_curve[-1] - self.tarp_curve[0])

    @property
    def too_narrow(self) -> bool:
        """Whether coverage is below 0.85 or the spread ratio below 0.8. NaN counts as below.

        `tarp_coverage` counts too, if it is below 0.85 with statistical significance.
        """
        covered_count = round(self.tarp_coverage * self.cases)
        p_value = special.bdtr(covered_count, self.cases, MIN_COVERAGE)
        return self._has_narrow_marginals or bool(p_value < UNDERCOVERAGE_SIGNIFICANCE)

    @property
    def matches(self) -> bool:
        """Whether coverage is 0.85 to 0.95, the spread ratio 0.8 to 1.25, and TARP in its limit."""
        passes_tarp = self.tarp_deviation <= self.tarp_limit
        return not self.too_narrow and not self._has_wide_marginals and passes_tarp

    @property
    def _has_narrow_marginals(self) -> bool:
        return not (self.coverage >= MIN_COVERAGE and self.spread_ratio >= SPREAD_RANGE[0])

    @property
    def _has_wide_marginals(self) -> bool:
        return self.coverage > MAX_COVERAGE or self.spread_ratio > SPREAD_RANGE[1]

    @property
    def verdict(self) -> str:
        """One plain sentence, and another if the fitted Gaussian does better."""
        if self.baseline is None or not self.loses_to_baseline:
            return self._describe_spread()
        return (
            f"{self._describe_spread()} A fitted Gaussian does better, with an RMS error of "
            f"{self.baseline.rms_error:.3g} against {self.rms_error:.3g}: train longer, or use it."
        )

    def _describe_spread(self) -> str:
        metrics = (
            f"on {self.cases} held-out fields, 90% intervals cover {self.coverage:.0%}, "
            f"and the spread ratio is {self.spread_ratio:.2f}"
        )
        if self._has_narrow_marginals:
            return f"The error bars are too narrow: {metrics}."
        if self.too_narrow or not self.tarp_deviation <= self.tarp_limit:
            return (
                "The draws differ from real fields as a whole, so do not rely on the error bars of "
                f"whole-field quantities: the TARP curve is {self.tarp_deviation:.2f} from the "
                f"diagonal (limit {self.tarp_limit:.2f}), and 90% intervals of a whole-field "
                f"distance cover {self.tarp_coverage:.0%}. Along principal directions, {metrics}"
                f"{', which is wider than needed' * self._has_wide_marginals}."
            )
        if self._has_wide_marginals:
            return f"The error bars are wider than they need be: {metrics}."
        return f"The error bars match the errors: {metrics}."

    def __repr__(self) -> str:
        return f"<Calibration: RMS error {self.rms_error:.3g}. {self.verdict}>"


class CalibrationCase(NamedTuple):
    """A true field, ``(draw_count, *shape)`` posterior draws, and that posterior's diagnostics."""

    truth: Tensor
    draws: Tensor
    is_trusted: bool
    is_converged: bool


def summarize_cases(
    cases: Iterable[CalibrationCase],
    directions: Tensor,
    references: Tensor,
    rng: torch.Generator,
    warnings: tuple[str, ...] = (),
) -> Calibration:
    """Reduce `cases` one at a time, so that only one case's draws are in memory.

    For draws X, X' and the true value x, CRPS = E|X - x| - E|X - X'| / 2. The TARP rank is the
    fraction of the draws that are nearer to the reference field than the truth is.

    Args:
        directions: ``(value_count, k)``, along which ranks and coverage are computed.
        references: One field for each case, independent of its truth: the center of TARP's balls.
        rng: Randomizes the ranks.
    """
    case_statistics = []
    projected_ranks = []
    tarp_ranks = []
    directions = directions.double()
    for (truth, draws, is_trusted, is_converged), reference in zip(cases, references, strict=True):
        errors = draws.flatten(1).double() - truth.flatten()
        squared_error = errors.mean(0).square().mean()
        variance = errors.var(0).mean()
        case_statistics.append(
            [squared_error, variance, _compute_crps(errors), is_trusted, is_converged]
        )
        projected_ranks.append(_sample_uniform_ranks(errors @ directions, rng))
        offset = (truth - reference).flatten().double()
        distance_differences = (errors + offset).norm(dim=1) - offset.norm()
        tarp_ranks.append(_sample_uniform_ranks(distance_differences[:, None], rng))
    means = torch.tensor(case_statistics, dtype=torch.float64).mean(0)
    squared_error, variance, crps, trusted_fraction, converged_fraction = means
    ranks = torch.cat(projected_ranks)
    coverage_curve = ((2 * ranks - 1).abs() < LEVELS[:, None]).double().mean(1)
    return Calibration(
        cases=len(case_statistics),
        rms_error=float(squared_error.sqrt()),
        spread_ratio=float((variance / squared_error).sqrt()),
        crps=float(crps),
        coverage=float(coverage_curve[torch.isclose(LEVELS, LEVELS.new_tensor(NOMINAL_COVERAGE))]),
        levels=LEVELS.clone(),
        coverage_curve=coverage_curve,
        rank_histogram=torch.histc(ranks, RANK_BIN_COUNT, 0, 1) / len(ranks),
        tarp_curve=(torch.cat(tarp_ranks) < LEVELS[:, None]).double().mean(1),
        trusted=float(trusted_fraction),
        converged=float(converged_fraction),
        warnings=warnings,
    )


def _compute_crps(errors: Tensor) -> Tensor:
    """The unbiased CRPS of ``(draw_count, value_count)`` errors, averaged over the values."""
    draw_count = len(errors)
    # For sorted draws, half the mean distance between two of them is a weighted sum.
    weights = (2 * torch.arange(1, draw_count + 1) - draw_count - 1).double()
    weights = weights / (draw_count * (draw_count - 1))
    return errors.abs().mean() - (weights @ errors.sort(0).values).mean()


def _sample_uniform_ranks(differences: Tensor, rng: torch.Generator) -> Tensor:
    """The randomized rank of zero in each column of `differences`: U(0, 1) if calibrated."""
    below_count = (differences < 0).sum(0)
    tie_count = (differences == 0).sum(0)
    jitter = torch.rand(len(below_count), generator=rng, dtype=torch.float64)
    return (below_count + jitter * (tie_count + 1)) / (len(differences) + 1)
