"""Batched L-BFGS, for MAP estimates and for the chains' initial positions."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import Array, validate_integer
from .base import ChainState, LogDensity, LogDensityFunction, as_positions
from .coroutines import run_coroutine
from .metric import Metric

# All of these are heuristic.

HISTORY_LENGTH = 12
#: A step is accepted if it gains this fraction of its first-order prediction (Armijo's condition).
ARMIJO_FRACTION = 1e-4
BACKTRACKING_DIVISOR = 3
#: A secant pair is stored if the cosine between its two vectors exceeds `MIN_SECANT_COSINE`, and
#: its trial lost less than `MAX_LOSS_RATIO` times the predicted gain.
MIN_SECANT_COSINE = 1e-10
MAX_LOSS_RATIO = 10
#: The tolerance in nats of an optimization that only initializes chains.
START_TOLERANCE = 1e-3
#: An optimum gets no chain if it is more than this many nats plus d below the best.
START_MARGIN = 10
#: An optimum competes with the best if it is within this many nats plus 2 sqrt(d).
COMPETITION_MARGIN = 5


class Optimum(NamedTuple):
    """The result of each start's optimization, in descending order of density.

    Attributes:
        position: ``(starts, d)``.
        log_density: ``(starts,)``, at those positions.
    """

    position: Tensor
    log_density: Tensor


@suspend_caller_modes()
def maximize(
    log_density: LogDensityFunction | LogDensity,
    initial: Array,
    *,
    iterations: int = 500,
    tolerance: float = 1e-9,
    deadline: float = math.inf,
) -> Optimum:
    """Run batched L-BFGS from each row of `initial`; ``result.position[0]`` is the MAP estimate.

    It ends when no row's predicted gain exceeds `tolerance` nats, or when `time.perf_counter`
    reaches `deadline`.
    """
    iterations = validate_integer(iterations, "iterations", minimum=0)
    return sort_optima(maximize_lbfgs(log_density, initial, iterations, tolerance, deadline))


def maximize_lbfgs(
    log_density: LogDensityFunction | LogDensity,
    initial: Array,
    iterations: int,
    tolerance: float,
    deadline: float,
) -> ChainState:
    """`run_lbfgs` for a caller that is not a coroutine."""
    density = LogDensity.from_function(log_density)
    return run_coroutine(run_lbfgs(density, initial, iterations, tolerance, deadline))


async def run_lbfgs(
    density: LogDensity,
    initial: Array,
    iterations: int,
    tolerance: float,
    deadline: float,
    metric: Metric | None = None,
) -> ChainState:
    """Maximize from each row of `initial`. Rows keep their order, so each may have its own density.

    Each iteration costs one batched gradient. A row whose trial step is rejected retries with a
    shorter one in the next iteration, so no row waits for another's line search.

    Args:
        metric: A preconditioner. If it matches the Hessian, the first step is Newton's.
    """
    state = await density.evaluate(as_positions(initial).double())
    scale = 1 / state.gradient.norm(dim=1).clamp(min=1e-150)
    if metric is not None:
        scale = torch.ones_like(scale)

    def apply_preconditioner(rows: Tensor) -> Tensor:
        return rows if metric is None else metric.unwhiten(metric.whiten_gradient(rows))

    def apply_initial_inverse_hessian(rows: Tensor) -> Tensor:
        return apply_preconditioner(rows) * scale[:, None]

    step_length = torch.ones_like(scale)
    history = _SecantHistory(state.position)
    for _ in range(iterations):
        direction = history.compute_direction(state.gradient, apply_initial_inverse_hessian)
        step = step_length[:, None] * direction
        predicted_gain = (step * state.gradient).sum(1)
        if not (predicted_gain > tolerance).any() or time.perf_counter() > deadline:
            break
        trial = await density.evaluate(state.position + step)
        is_accepted = trial.log_density >= state.log_density + ARMIJO_FRACTION * predicted_gain

        # A rejected trial also measures curvature, and keeps the rows' histories aligned.
        gradient_change = state.gradient - trial.gradient
        curvature = (step * gradient_change).sum(1)
        min_curvature = MIN_SECANT_COSINE * step.norm(dim=1) * gradient_change.norm(dim=1)
        is_informative = (curvature > min_curvature) & (
            trial.log_density > state.log_density - MAX_LOSS_RATIO * predicted_gain
        )
        history.add_pair(step, gradient_change, torch.where(is_informative, 1 / curvature, 0.0))
        squared_change = (gradient_change * apply_preconditioner(gradient_change)).sum(1)
        scale = torch.where(is_informative, curvature / squared_change, scale)
        step_length = torch.where(
            is_accepted,
            torch.where(is_informative, 1.0, 2 * step_length),
            step_length / BACKTRACKING_DIVISOR,
        )
        state = state.replace_rows(is_accepted, trial)
    return state


def best_starts(
    log_density: LogDensityFunction | LogDensity,
    candidates: Array,
    chains: int,
    *,
    iterations: int = 200,
    deadline: float = math.inf,
) -> Optimum:
    """One initial position for each chain, by multi-start L-BFGS from `candidates`.

    Each competing optimum, whose log density is near the best, gets a chain while there are
    chains, so that R-hat can detect several modes. Further chains take the next best optima. An
    optimum more than 10 + d nats below the best gets none.
    """
    optima = maximize(
        log_density, candidates, iterations=iterations, tolerance=START_TOLERANCE, deadline=deadline
    )
    return choose_starts(optima, chains)


def choose_starts(optima: Optimum, chain_count: int) -> Optimum:
    """Select `chain_count` of the `optima`, as `best_starts` describes."""
    if not optima.log_density[0].isfinite():
        raise ValueError(
            f"The density or its gradient is NaN or zero at all {len(optima.position)} starting "
            "points. Check that the model can be solved for draws from the prior."
        )
    deficits = optima.log_density[0] - optima.log_density
    dimension = optima.position.shape[1]
    eligible_count = int((deficits <= START_MARGIN + dimension).sum())
    competing_count = int((deficits <= COMPETITION_MARGIN + 2 * math.sqrt(dimension)).sum())
    if competing_count > chain_count:
        indices = _select_farthest_points(optima.position[:competing_count], chain_count)
    else:
        indices = torch.arange(chain_count, device=deficits.device) % eligible_count
    indices = indices.sort().values
    return Optimum(optima.position[indices], optima.log_density[indices])


def sort_optima(state: ChainState) -> Optimum:
    """The rows of an L-BFGS result, in descending order of density."""
    order = state.log_density.argsort(descending=True, stable=True)
    return Optimum(state.position[order], state.log_density[order])


def _select_farthest_points(points: Tensor, point_count: int) -> Tensor:
    """The indices of greedy farthest-point sampling, which starts with row 0."""
    distances = torch.cdist(points, points).fill_diagonal_(-1)
    indices = [0]
    min_distances = distances[0]
    while len(indices) < point_count:
        indices.append(int(min_distances.argmax()))
        min_distances = min_distances.minimum(distances[indices[-1]])
    return torch.tensor(indices, device=points.device)


class _SecantHistory:
    """Each row's latest steps s and gradient changes y, in ring buffers.

    The two-loop recursion is two triangular solves with the products s . y, so its number of torch
    calls does not grow with `HISTORY_LENGTH`. A pair with weight zero has no effect. `products`
    and `weights` are ordered from the oldest pair to the newest.
    """

    def __init__(self, positions: Tensor) -> None:
        row_count, dimension = positions.shape
        self.steps, self.gradient_changes = positions.new_zeros(
            2, row_count, HISTORY_LENGTH, dimension
        )
        self.products = positions.new_zeros(row_count, HISTORY_LENGTH, HISTORY_LENGTH)
        self.weights = positions.new_zeros(row_count, HISTORY_LENGTH, 1)
        self.next_index = 0

    def add_pair(self, step: Tensor, gradient_change: Tensor, weight: Tensor) -> None:
        """`weight` is 1 / (s . y), or zero."""
        self.steps[:, self.next_index] = step
        self.gradient_changes[:, self.next_index] = gradient_change
        self.next_index = (self.next_index + 1) % HISTORY_LENGTH
        self.products = self.products.roll((-1, -1), (1, 2))
        self.products[:, :, -1:] = self._project_rows(self.steps, gradient_change)
        self.weights = self.weights.roll(-1, 1)
        self.weights[:, -1, 0] = weight

    def compute_direction(
        self, gradient: Tensor, apply_initial_inverse_hessian: Callable[[Tensor], Tensor]
    ) -> Tensor:
        solve = partial(torch.linalg.solve_triangular, unitriangular=True)
        projections = self.weights * self._project_rows(self.steps, gradient)
        coefficients = solve(self.weights * self.products, projections, upper=True)
        direction = apply_initial_inverse_hessian(
            gradient - self._combine_vectors(coefficients, self.gradient_changes)
        )
        residuals = coefficients - self.weights * self._project_rows(
            self.gradient_changes, direction
        )
        corrections = solve(self.weights * self.products.mT, residuals, upper=False)
        return direction + self._combine_vectors(corrections, self.steps)

    def _project_rows(self, ring_buffer: Tensor, rows: Tensor) -> Tensor:
        return (rows[:, None] @ ring_buffer.mT).mT.roll(-self.next_index, 1)

    def _combine_vectors(self, coefficients: Tensor, ring_buffer: Tensor) -> Tensor:
        return (coefficients.roll(self.next_index, 1).mT @ ring_buffer)[:, 0]
