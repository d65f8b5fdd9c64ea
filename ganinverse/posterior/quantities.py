"""Quantities of interest: functions of the field, summarised over a posterior's draws."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..mcmc import diagnose
from ..runtime.validation import Array, as_finite, check_size, validate_probability
from .draws import FieldDraws


@dataclass(frozen=True, repr=False, eq=False)
class Quantity:
    """The posterior of a function of the field. Its statistics have the function's shape.

    Attributes:
        samples: Its value for each draw, along a first axis.
        mean, std: Over the draws.
        mcse: The Monte Carlo standard error of `mean`, which allows for correlated draws.
    """

    samples: Tensor
    mean: Tensor
    std: Tensor
    mcse: Tensor

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The ends of the central credible interval."""
        tail = (1 - validate_probability(level, "level")) / 2
        low, high = torch.from_numpy(np.quantile(self.samples.numpy(), (tail, 1 - tail), axis=0))
        return low, high

    def __repr__(self) -> str:
        if self.mean.ndim:
            return f"<Quantity of shape {tuple(self.mean.shape)}>"
        low, high = self.interval()
        return (
            f"<Quantity: mean {self.mean:.4g} (Monte Carlo error {self.mcse:.2g}), "
            f"90% interval {low:.4g} to {high:.4g}>"
        )


@torch.no_grad()
def evaluate_quantity(
    draws: FieldDraws, function: Callable[[Tensor], Array], chain_count: int | None
) -> Quantity:
    """`chains` is None for independent draws."""
    if not callable(function):
        raise ValueError(f"Expected a function of one field, not {function!r:.80}.")
    samples = torch.empty(0)
    fields = (field for chunk in draws.iterate_chunks() for field in chunk)
    for index, field in enumerate(fields):
        value = as_finite(function(field.clone()), f"The quantity of draw {index}")
        if index == 0:
            check_size((draws.count, *value.shape), "The quantity's draws")
            samples = torch.empty(draws.count, *value.shape, dtype=torch.float64)
        if value.shape != samples.shape[1:]:
            raise ValueError(
                f"The quantity must keep its shape, but has {tuple(samples.shape[1:])} for draw 0 "
                f"and {tuple(value.shape)} for draw {index}."
            )
        samples[index] = value
    std = samples.std(0)
    mcse = std / draws.count**0.5
    if chain_count is not None:
        chain_mcse = diagnose(samples.reshape(chain_count, draws.count // chain_count, -1)).mcse
        mcse = torch.where(std > 0, chain_mcse.reshape(std.shape), 0.0)
    return Quantity(samples, samples.mean(0), std, mcse)


def compute_exceedance(draws: FieldDraws, threshold: Array) -> Tensor:
    level = as_finite(threshold, "threshold")
    if level.shape not in ((), draws.mean.shape):
        raise ValueError(
            f"threshold must be one number or have the field's shape {tuple(draws.mean.shape)}, "
            f"but has shape {tuple(level.shape)}."
        )
    counts = torch.zeros(draws.mean.shape, dtype=torch.long)
    for chunk in draws.iterate_chunks():
        counts += (chunk > level).sum(0)
    return counts.to(draws.mean.dtype) / draws.count
