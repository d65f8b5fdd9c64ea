"""The log density, the kernel interface, and the records that kernels exchange."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.cuda_graphs import CudaGraphFunction
from ..runtime.devices import DeviceAdapter
from ..runtime.validation import Array, as_finite
from ..storage.schema import register_checkpoint_type
from .coroutines import EvaluationRequest, ValueAndGradientFunction
from .metric import Metric

type LogDensityFunction = Callable[[Tensor], Tensor]
#: One transition of every chain. It reads no clock, file or rank.
type Kernel = Callable[
    [LogDensity, ChainState, KernelParameters, torch.Generator],
    Awaitable[tuple[ChainState, TransitionInfo]],
]

#: A trajectory whose energy error exceeds this many nats is divergent. Heuristic.
MAX_ENERGY_ERROR = 1000.0


@register_checkpoint_type
class ChainState(NamedTuple):
    """Float64 tensors of shapes ``(chains, d)``, ``(chains,)`` and ``(chains, d)``."""

    position: Tensor
    log_density: Tensor
    gradient: Tensor

    def select_rows(self, index: Tensor) -> ChainState:
        return ChainState(*(tensor[index] for tensor in self))

    def replace_rows(self, mask: Tensor, other: ChainState) -> ChainState:
        """This state, with the chains in `mask` taken from `other`."""
        return ChainState(
            torch.where(mask[:, None], other.position, self.position),
            torch.where(mask, other.log_density, self.log_density),
            torch.where(mask[:, None], other.gradient, self.gradient),
        )


@register_checkpoint_type
class TransitionInfo(NamedTuple):
    """The outcome of one transition. Each tensor has shape ``(chains,)``.

    Attributes:
        acceptance: The statistic that adapts the step size; NaN where it is uninformative.
        is_divergent: The trajectory was abandoned, for its energy error or because it failed.
        has_failed: The trajectory reached a point without a finite density or gradient.
    """

    acceptance: Tensor
    is_divergent: Tensor
    has_failed: Tensor


@register_checkpoint_type
@dataclass(frozen=True)
class KernelParameters:
    """The parameters that warm-up adapts and a kernel reads.

    Attributes:
        metric: Shared by all chains.
        step_size: ``(chains,)``, in whitened units.
        trajectory_length: The mean integration time, in whitened units. NUTS ignores it.
        max_steps: The most leapfrog steps in one transition.
        center: ``(d,)``. With `metric`, it defines the reference Gaussian of the pCN kernel.
    """

    metric: Metric
    step_size: Tensor
    trajectory_length: float
    max_steps: int
    center: Tensor | None = None


class LogDensity:
    """Evaluates a log density and its gradient, and counts the evaluated rows.

    A row without a finite value and gradient gets density zero and gradient zero, so that it is
    rejected without propagating NaN.

    Args:
        is_differentiable: If false, the gradients are meaningless and only pCN applies.

    Attributes:
        machine_epsilon: The epsilon of the dtype in which `function` last returned its values.
    """

    def __init__(
        self, function: ValueAndGradientFunction, *, is_differentiable: bool = True
    ) -> None:
        self.function = function
        self.is_differentiable = is_differentiable
        self.evaluation_count = 0
        self.machine_epsilon = torch.finfo(torch.float64).eps
        self._latest_values: Tensor | None = None

    @classmethod
    def from_function(cls, log_density: LogDensityFunction | LogDensity) -> LogDensity:
        """Wrap a user's function, which autograd differentiates."""
        if isinstance(log_density, LogDensity):
            return log_density
        return cls(
            CudaGraphFunction(partial(compute_value_and_gradient, DeviceAdapter(log_density)))
        )

    async def evaluate(self, position: Tensor) -> ChainState:
        """The state at ``(n, d)`` `position`."""
        values, gradient = await self._compute_values(position)
        self.evaluation_count += len(position)
        self.machine_epsilon = torch.finfo(values.dtype).eps
        self._latest_values = values
        values = values.double()
        is_invalid = ~(values + gradient.sum(1)).isfinite()
        return ChainState(
            position,
            values.masked_fill(is_invalid, -math.inf),
            gradient.masked_fill(is_invalid[:, None], 0.0),
        )

    def is_operational(self) -> bool:
        """False if every row of the latest evaluation failed, as in a simulator outage."""
        return self._latest_values is None or bool(self._latest_values.isfinite().any())

    def get_state(self) -> tuple[int, float]:
        return self.evaluation_count, self.machine_epsilon

    def set_state(self, state: tuple[int, float]) -> None:
        self.evaluation_count, self.machine_epsilon = state

    def _compute_values(self, position: Tensor) -> Awaitable[tuple[Tensor, ...]]:
        return EvaluationRequest(self.function, position)


@torch.enable_grad()
def compute_value_and_gradient(
    log_density: LogDensityFunction, position: Tensor
) -> tuple[Tensor, Tensor]:
    """The ``(n,)`` values of `log_density` at the rows of `position`, and their gradients."""
    leaf = position.detach().requires_grad_()
    values = log_density(leaf)
    if values.shape != position.shape[:1]:
        raise ValueError(
            f"log_density must map shape {tuple(position.shape)} to ({len(position)},), "
            f"one value for each chain, but returned {tuple(values.shape)}."
        )
    if not values.requires_grad:
        raise ValueError(
            "log_density has no gradient. Write it with torch operations on its argument."
        )
    return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]


def as_positions(initial: Array) -> Tensor:
    """Validate ``(chains, d)`` initial positions. A tensor keeps its device."""
    positions = as_finite(initial, "initial")
    if positions.ndim != 2 or positions.numel() == 0:
        raise ValueError(
            f"initial must have shape (chains, d), but has shape {tuple(positions.shape)}. "
            "Give one row for each chain."
        )
    return positions.to(initial.device) if isinstance(initial, Tensor) else positions
