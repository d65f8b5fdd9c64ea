"""The result that every method returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..geometry import FieldSpec, Layout
from ..mcmc.chains import Evidence
from ..runtime.messages import warn_caller
from ..runtime.validation import Array, validate_probability
from ..storage.archive import Saveable
from ..storage.schema import register_type
from .diagnostics import Diagnostics, UntrustedWarning
from .draws import FieldDraws
from .notebook import render_posterior
from .quantities import Quantity, compute_exceedance, evaluate_quantity


@register_type(
    "Posterior",
    "draws measurement diagnostics layout settings latent log_density map noise_level evidence",
)
@dataclass(frozen=True, repr=False, eq=False)
class Posterior(Saveable):
    """The distribution of the field given one measurement. All tensors are on the CPU.

    Attributes:
        measurement: The one that was inverted, with NaN for any missing reading.
        diagnostics: Whether to rely on it: `trusted` if every check passed, `converged`, the
            `verdict` as a sentence, and a list of `warnings`.
        settings: How it was made, for the report.
        latent: ``(chain, draw, d)``, from MCMC.
        log_density: ``(chain, draw)``, from MCMC.
        map: The field of the most probable latent found, from MCMC.
        noise_level: ``(chain, draw)``, if the noise is an `UnknownLevel`.
        evidence: log p(y) under the prior and the noise, with its error, where it is known.
    """

    draws: FieldDraws
    measurement: Tensor
    diagnostics: Diagnostics
    layout: Layout = field(default_factory=Layout)
    settings: dict[str, str | int | float] = field(default_factory=dict)
    latent: Tensor | None = None
    log_density: Tensor | None = None
    map: Tensor | None = None
    noise_level: Tensor | None = None
    evidence: Evidence | None = None

    @property
    def field_spec(self) -> FieldSpec:
        return FieldSpec.from_shape(self.draws.mean.shape)

    @property
    def mean(self) -> Tensor:
        """The mean of each entry over the draws, in the field's shape."""
        return self.draws.mean

    @property
    def std(self) -> Tensor:
        """The standard deviation of each entry over the draws, in the field's shape."""
        return self.draws.std

    @property
    def samples(self) -> Tensor:
        """``(n, *shape)``; from MCMC, one chain after another."""
        return self.draws.stack_all()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The ends of the central credible interval of each entry.

        An end is infinite where the measurement pushes the entry past the examples' bound, at
        which the draws stop. Such a posterior is not trusted.
        """
        tail = (1 - validate_probability(level, "level")) / 2
        low, high = self.draws.compute_quantiles((tail, 1 - tail))
        if (fit := self.diagnostics.fit) is not None and fit.is_past_bound is not None:
            low = low.masked_fill(fit.is_past_bound[0], -math.inf)
            high = high.masked_fill(fit.is_past_bound[1], math.inf)
        return low, high

    def quantity(self, function: Callable[[Tensor], Array]) -> Quantity:
        """The posterior of a number or an array that `function` computes from one field."""
        chain_count = None if self.log_density is None else len(self.log_density)
        return evaluate_quantity(self.draws, function, chain_count)

    def exceedance(self, threshold: Array) -> Tensor:
        """The probability that each entry is above `threshold`: one number, or a field."""
        return compute_exceedance(self.draws, threshold)

    def _repr_html_(self) -> str:
        return render_posterior(self.draws, self.diagnostics, self.layout, self.settings)

    def __repr__(self) -> str:
        return (
            f"<Posterior: {self.draws.count:,} draws of shape {tuple(self.mean.shape)}. "
            f"{self.diagnostics.verdict}>"
        )


def warn_if_untrusted(posteriors: Sequence[Posterior]) -> None:
    """One warning for the caller of an entry point, however many posteriors failed a check."""
    failed_indices = [
        index for index, posterior in enumerate(posteriors) if not posterior.diagnostics.trusted
    ]
    if not failed_indices:
        return
    first = posteriors[failed_indices[0]].diagnostics
    lines = [first.verdict, *first.warnings]
    if len(posteriors) > 1:
        lines.insert(
            0,
            f"{len(failed_indices)} of {len(posteriors)} posteriors failed a check. "
            f"Number {failed_indices[0]}:",
        )
    warn_caller(" ".join(lines), UntrustedWarning)
