"""The leapfrog integrator, in the metric's whitened coordinates."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.rng import sample_normal_like
from .base import ChainState, LogDensity
from .metric import Metric


class IntegratorState(NamedTuple):
    """A point in phase space, with the whitened gradient that the next step reuses."""

    state: ChainState
    momentum: Tensor
    whitened_gradient: Tensor

    def compute_energy(self) -> Tensor:
        """The Hamiltonian |momentum|^2 / 2 - log density, ``(chains,)``."""
        return 0.5 * self.momentum.square().sum(1) - self.state.log_density

    def select_rows(self, index: Tensor) -> IntegratorState:
        return IntegratorState(
            self.state.select_rows(index), self.momentum[index], self.whitened_gradient[index]
        )

    def replace_rows(self, mask: Tensor, other: IntegratorState) -> IntegratorState:
        return IntegratorState(
            self.state.replace_rows(mask, other.state),
            torch.where(mask[:, None], other.momentum, self.momentum),
            torch.where(mask[:, None], other.whitened_gradient, self.whitened_gradient),
        )


def sample_momentum(state: ChainState, metric: Metric, rng: torch.Generator) -> IntegratorState:
    """Extend `state` by a standard normal momentum."""
    momentum = sample_normal_like(state.position, rng)
    return IntegratorState(state, momentum, metric.whiten_gradient(state.gradient))


async def run_leapfrog_step(
    density: LogDensity, metric: Metric, point: IntegratorState, step_size: Tensor
) -> IntegratorState:
    """One step. `step_size` is ``(chains,)`` and may be negative or zero."""
    step_size = step_size[:, None]
    momentum = torch.addcmul(point.momentum, step_size, point.whitened_gradient, value=0.5)
    position = torch.addcmul(point.state.position, step_size, metric.unwhiten(momentum))
    state = await density.evaluate(position)
    whitened_gradient = metric.whiten_gradient(state.gradient)
    momentum = torch.addcmul(momentum, step_size, whitened_gradient, value=0.5)
    return IntegratorState(state, momentum, whitened_gradient)


def compute_acceptance_probability(energy_error: Tensor) -> Tensor:
    """min(1, exp(-energy_error)), and 0 where the error is NaN."""
    return (-energy_error).clamp(max=0).exp().nan_to_num(0.0)
