"""Draws together with their checks, before and after a correction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..posterior.diagnostics import Diagnostics, PredictiveCheck
from ..posterior.draws import FieldDraws


@dataclass(frozen=True)
class CheckedDraws:
    """Draws, and the `diagnostics` of some of them, which are the `checked_fields`.

    Attributes:
        corrections: The names of the refinements that the draws have had.
    """

    draws: FieldDraws
    checked_fields: Tensor
    diagnostics: Diagnostics
    corrections: tuple[str, ...] = ()

    @property
    def fit(self) -> PredictiveCheck:
        assert self.diagnostics.fit is not None
        return self.diagnostics.fit

    def include_earlier_failures(
        self, earlier: CheckedDraws, correction: str, message: str, *, retains_maps: bool
    ) -> CheckedDraws:
        """A copy that fails with `message`, and lists the checks that failed before `correction`.

        Args:
            retains_maps: Show the `earlier` local residual and bounds, which locate the mismatch.
        """
        fit = self.fit
        messages = [message, *self.diagnostics.failed_checks]
        if retains_maps:
            messages += earlier.diagnostics.failed_checks
            fit = replace(
                fit,
                local_residual=earlier.fit.local_residual,
                is_at_bound=earlier.fit.is_at_bound,
                is_past_bound=earlier.fit.is_past_bound,
            )
        earlier_checks = [
            replace(check, name=f"{check.name}, before the {correction}")
            for check in earlier.diagnostics.checks
            if not check.passed
        ]
        diagnostics = replace(
            self.diagnostics,
            fit=fit,
            checks=(*self.diagnostics.checks, *earlier_checks),
            failed_checks=tuple(dict.fromkeys(messages)),
        )
        corrections = (*earlier.corrections, correction)
        return replace(self, diagnostics=diagnostics, corrections=corrections)


def collect_rows(chunks: Iterator[Tensor], row_count: int) -> Tensor:
    """The first `row_count` rows of `chunks`, on the CPU."""
    rows = next(chunks)[:row_count].cpu()
    while len(rows) < row_count:
        rows = torch.cat([rows, next(chunks)[: row_count - len(rows)].cpu()])
    return rows
