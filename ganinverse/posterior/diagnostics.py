"""The results of the checks behind a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..mcmc import ChainDiagnostics
from ..storage.schema import register_type

#: Spread ratios that count as calibrated.
SPREAD_RANGE = (0.8, 1.25)


@register_type("Check", "name value limit message")
@dataclass(frozen=True)
class Check:
    """A figure of a report together with its upper limit.

    Attributes:
        message: The cause and the remedy, which apply if the check has not `passed`.
    """

    name: str
    value: float
    limit: float
    message: str

    @property
    def passed(self) -> bool:
        """NaN does not pass."""
        return self.value <= self.limit


@register_type("ConvergenceCheck", "name value limit message")
@dataclass(frozen=True)
class ConvergenceCheck(Check):
    """A check of a sampler that has no chains. If it fails, the result has not converged."""


@register_type("LocalResidual", "statistics limit is_backprojected")
@dataclass(frozen=True)
class LocalResidual:
    """Where the measurement disagrees with the draws.

    Attributes:
        statistics: For each entry, the t statistic of largest magnitude over all scales. It is
            positive where the measurement calls for higher values.
        limit: The largest magnitude that passes.
        is_backprojected: Whether `statistics` has the field's shape. For a model without a
            gradient it has the measurement's.
    """

    statistics: Tensor
    limit: float
    is_backprojected: bool

    @property
    def is_significant(self) -> bool:
        return bool(self.statistics.abs().max() > self.limit)

    @property
    def peak_index(self) -> tuple[int, ...]:
        """The centre of the entries that share the largest magnitude."""
        magnitudes = self.statistics.abs()
        indices = torch.argwhere(magnitudes == magnitudes.max())
        return tuple(indices.median(0).values.tolist())


class UntrustedWarning(RuntimeWarning):
    """A posterior failed a check. Its `diagnostics` say the same."""


@register_type(
    "Fit", "predicted residual misfit acceptable warnings local_residual is_at_bound is_past_bound"
)
@dataclass(frozen=True)
class PredictiveCheck:
    """How well the posterior's fields reproduce the measurement.

    Attributes:
        predicted: The posterior mean of the noise-free measurement.
        residual: The mean residual of each reading, in standard deviations of the stated noise.
        misfit: A typical draw's RMS residual, in the same unit: near 1 if all is well.
        acceptable: Whether the residual passed all its tests.
        local_residual: The map of the back-projected residual.
        is_at_bound, is_past_bound: ``(2, *shape)`` masks for the examples' lower and upper bound:
            the entries whose draws reach it, and those that the measurement pushes past it.
    """

    predicted: Tensor
    residual: Tensor
    misfit: float
    acceptable: bool
    warnings: tuple[str, ...]
    local_residual: LocalResidual | None = None
    is_at_bound: Tensor | None = None
    is_past_bound: Tensor | None = None


@register_type("Diagnostics", "chains fit checks", objections="failed_checks", caveats="advisories")
@dataclass(frozen=True)
class Diagnostics:
    """Whether a posterior can be trusted.

    Attributes:
        chains: R-hat, ESS, MCSE and divergences, from MCMC. They cover each latent, the noise
            level if it is inferred, leading components of the fields unless the posterior is
            nearly Gaussian, and last the log density.
        fit: The comparison with the measurement, if there is a model to make it.
        failed_checks: Messages of the other checks that failed. Any of them fails the verdict.
        advisories: Messages on limits of the prior or the network, which do not fail the verdict.
        checks: The `name`, `value` and `limit` of each test that has a figure, and whether it
            `passed`.
    """

    chains: ChainDiagnostics | None = None
    fit: PredictiveCheck | None = None
    failed_checks: tuple[str, ...] = ()
    advisories: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()

    def add_results(
        self, *checks: Check, failed_checks: Sequence[str] = (), advisories: Sequence[str] = ()
    ) -> Diagnostics:
        """A copy with further results. Messages of failed `checks` join `failed_checks`."""
        failures = (check.message for check in checks if not check.passed)
        return replace(
            self,
            failed_checks=(*self.failed_checks, *failed_checks, *failures),
            advisories=(*self.advisories, *advisories),
            checks=(*self.checks, *checks),
        )

    @property
    def converged(self) -> bool:
        """Whether the draws represent the posterior. A network's single pass always does."""
        return (self.chains is None or self.chains.converged) and all(
            check.passed for check in self._convergence_checks
        )

    @property
    def trusted(self) -> bool:
        """Whether every check passed."""
        return (
            self.converged and (self.fit is None or self.fit.acceptable) and not self.failed_checks
        )

    @property
    def warnings(self) -> list[str]:
        """Everything that speaks against the result, each with what to do."""
        checks = (check for check in (self.chains, self.fit) if check is not None)
        messages = [text for check in checks for text in check.warnings]
        failures = [check.message for check in self._convergence_checks if not check.passed]
        return [*failures, *self.failed_checks, *messages, *self.advisories]

    @property
    def verdict(self) -> str:
        """One plain sentence."""
        if not self.converged:
            return "Not converged: do not rely on these error bars."
        if self.fit is not None and not self.fit.acceptable:
            return "The result does not fit the measurement: do not rely on it."
        if self.failed_checks:
            return "A check failed: do not rely on this result."
        passed = ["the chains converged"] if self.chains else []
        passed += ["two schedules agree"] if self._convergence_checks else []
        passed += ["the result fits the measurement"] if self.fit else []
        summary = " and ".join(passed).capitalize() or "No check failed"
        return summary + (", but read the warnings." if self.warnings else ".")

    @property
    def _convergence_checks(self) -> list[ConvergenceCheck]:
        return [check for check in self.checks if isinstance(check, ConvergenceCheck)]
