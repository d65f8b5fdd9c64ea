"""The draws of a run: the buffer that collects them, and the record that is returned."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.validation import check_size
from ..storage.schema import register_checkpoint_type, register_type
from .base import ChainState, KernelParameters, LogDensity, TransitionInfo
from .diagnostics import ChainDiagnostics, diagnose

#: Rounding of the log density by more nats than this biases the acceptance test. Heuristic.
MAX_ROUNDING_ERROR = 0.1


@register_type("Evidence", "log error")
class Evidence(NamedTuple):
    """The logarithm of a density's integral, and its Monte Carlo standard error."""

    log: float
    error: float


@register_checkpoint_type
@dataclass(frozen=True)
class Chains:
    """The draws after warm-up, on the CPU.

    Attributes:
        values: ``(chain, draw, d)``.
        log_density: ``(chain, draw)``.
        step_size: ``(chain,)``, in the metric's whitened units.
        divergences: Transitions whose trajectory was abandoned.
        failures: The divergences that reached a NaN or zero density.
        gradients: Gradient evaluations, summed over chains, including warm-up.
        faults: Failed checks that cannot be derived from the draws.
        transitions: The number of transitions over all chains, if the draws were thinned.
    """

    values: Tensor
    log_density: Tensor
    step_size: Tensor
    divergences: int
    failures: int
    gradients: int
    faults: tuple[str, ...] = ()
    transitions: int | None = None

    @cached_property
    def diagnostics(self) -> ChainDiagnostics:
        """Convergence of each of the d coordinates."""
        return self.diagnose(self.values)

    def diagnose(self, quantities: Tensor) -> ChainDiagnostics:
        """Convergence of ``(chain, draw, quantity)`` functions of these draws."""
        return diagnose(
            quantities,
            divergences=self.divergences,
            failures=self.failures,
            faults=self.faults,
            transitions=self.transitions,
        )


@register_checkpoint_type
class BufferSnapshot(NamedTuple):
    """The attributes of a `ChainBuffer`, with only the filled part of its storage."""

    state: ChainState
    parameters: KernelParameters
    capacity: int
    positions: Tensor
    log_densities: Tensor
    transition_count: int
    divergence_count: int
    failure_count: int
    stride: int


class ChainBuffer:
    """The current state of a batch of chains, its kernel parameters, and its draws on the CPU.

    When `capacity` draws of each chain are stored, every second one is dropped.

    Attributes:
        transition_count, draw_count: For each chain.
    """

    transition_count: int
    draw_count: int
    _divergence_count: int
    _failure_count: int
    _stride: int

    def __init__(
        self,
        state: ChainState,
        parameters: KernelParameters,
        capacity: int,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        self.state = state
        self.parameters = parameters
        self.capacity = capacity
        chain_count, dimension = state.position.shape
        self._positions = torch.empty(chain_count, capacity, dimension, dtype=dtype)
        self._log_densities = torch.empty(chain_count, capacity, dtype=torch.float64)
        self._clear_draws()

    @classmethod
    def from_snapshot(cls, snapshot: BufferSnapshot) -> ChainBuffer:
        chain_count, dimension = snapshot.state.position.shape
        check_size((chain_count, snapshot.capacity, dimension), "The chains")
        buffer = cls(
            snapshot.state, snapshot.parameters, snapshot.capacity, snapshot.positions.dtype
        )
        buffer.draw_count = snapshot.positions.shape[1]
        buffer._positions[:, : buffer.draw_count] = snapshot.positions
        buffer._log_densities[:, : buffer.draw_count] = snapshot.log_densities
        buffer.transition_count = snapshot.transition_count
        buffer._divergence_count = snapshot.divergence_count
        buffer._failure_count = snapshot.failure_count
        buffer._stride = snapshot.stride
        return buffer

    def to_snapshot(self) -> BufferSnapshot:
        """The draws are views, so that a snapshot after each transition copies nothing."""
        return BufferSnapshot(
            self.state,
            self.parameters,
            self.capacity,
            self._positions[:, : self.draw_count],
            self._log_densities[:, : self.draw_count],
            self.transition_count,
            self._divergence_count,
            self._failure_count,
            self._stride,
        )

    def append_transition(self, state: ChainState, info: TransitionInfo) -> None:
        self.state = state
        self._divergence_count += int(info.is_divergent.sum())
        self._failure_count += int(info.has_failed.sum())
        if self.draw_count == self.capacity and self.transition_count % self._stride == 0:
            self.draw_count = (self.draw_count + 1) // 2
            self._stride *= 2
            for draws in (self._positions, self._log_densities):
                draws[:, : self.draw_count] = draws[:, ::2].clone()
        if self.transition_count % self._stride == 0:
            self._positions[:, self.draw_count] = state.position
            self._log_densities[:, self.draw_count] = state.log_density
            self.draw_count += 1
        self.transition_count += 1

    def reduce_step_size(self, factor: float) -> None:
        """Multiply the step sizes by `factor`, and drop the draws of the earlier kernel."""
        self.parameters = replace(self.parameters, step_size=factor * self.parameters.step_size)
        self._clear_draws()

    def to_chains(self, density: LogDensity) -> Chains:
        failed_checks = []
        rounding_error = density.machine_epsilon * float(self.state.log_density.abs().max())
        if rounding_error > MAX_ROUNDING_ERROR:
            failed_checks.append(
                f"The log density is rounded to about {rounding_error:.1g}, too coarse for the "
                "acceptance test. Compute it in float64, or leave out its constant."
            )
        return Chains(
            values=self._positions[:, : self.draw_count].contiguous(),
            log_density=self._log_densities[:, : self.draw_count].contiguous(),
            step_size=self.parameters.step_size.cpu(),
            divergences=self._divergence_count,
            failures=self._failure_count,
            gradients=density.evaluation_count,
            faults=tuple(failed_checks),
            transitions=self.transition_count * len(self._positions),
        )

    def _clear_draws(self) -> None:
        self.transition_count = 0
        self.draw_count = 0
        self._divergence_count = 0
        self._failure_count = 0
        self._stride = 1
