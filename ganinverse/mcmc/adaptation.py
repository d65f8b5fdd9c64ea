"""Warm-up: adapt the metric, the step sizes and the trajectory length from all chains."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .base import ChainState, Kernel, KernelParameters, LogDensity
from .integrator import compute_acceptance_probability, run_leapfrog_step, sample_momentum
from .metric import Metric, estimate_metric

# All of these are heuristic.

#: A window is thinned to this many position values, but not below `MIN_WINDOW_DRAWS` a chain.
MAX_WINDOW_VALUES = 2**23
MIN_WINDOW_DRAWS = 8
#: Windows grow geometrically. The last one adapts only the step size.
FIRST_WINDOW_LENGTH = 5.0
WINDOW_GROWTH_FACTOR = 1.4
FINAL_WINDOW_DIVISOR = 6
MIN_FINAL_WINDOW_LENGTH = 10
#: Until a metric is known, long trajectories gain little: their steps are limited to this multiple
#: of the window's length.
STEPS_PER_WINDOW_ITERATION = 3
#: The trajectory length before the first window ends, in steps.
INITIAL_STEP_COUNT = 4
MAX_STEP_SIZE_DOUBLINGS = 100
#: A log density more than this many nats plus d below the median is outside the typical set.
TYPICAL_SET_MARGIN = 10
#: If a larger fraction of trajectories leaves the support, they are shortened in proportion.
MAX_FAILURE_RATE = 0.3
POWER_ITERATION_COUNT = 12
#: After warm-up, trajectories are extended only for a whitened std above this.
MIN_EXTENDED_STD = 1.5


async def run_warm_up(
    kernel: Kernel,
    density: LogDensity,
    state: ChainState,
    *,
    iteration_count: int,
    target_acceptance: float,
    max_steps: int,
    rng: torch.Generator,
    metric: Metric | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    on_transition: Callable[[], object] = lambda: None,
) -> tuple[ChainState, KernelParameters]:
    """The state and the parameters to sample with.

    Args:
        metric: The initial metric; by default a diagonal one from the gradients at `state`.
        should_stop: Called before the first transition and after each one. If it returns true, the
            result is the best that is known so far.
    """
    if metric is None:
        gradient_scale = state.gradient.abs().median(0).values
        metric = Metric.from_diagonal(
            torch.where(gradient_scale > 1e-30, gradient_scale.rsqrt(), 1.0)
        )
    step_size = await find_step_size(
        density, state, metric, torch.ones_like(state.log_density), rng
    )
    trajectory_length = INITIAL_STEP_COUNT * float(step_size.median())
    parameters = KernelParameters(metric, step_size, trajectory_length, max_steps)
    if iteration_count == 0 or should_stop():
        return state, parameters

    window_lengths = compute_window_lengths(iteration_count)
    for window_index, length in enumerate(window_lengths):
        is_final = window_index == len(window_lengths) - 1
        window_max_steps = (
            max_steps if is_final else min(max_steps, STEPS_PER_WINDOW_ITERATION * length)
        )
        parameters = replace(parameters, max_steps=window_max_steps)
        stride = min(
            -(-length * state.position.numel() // MAX_WINDOW_VALUES), length // MIN_WINDOW_DRAWS
        )
        window_states = [state]
        failure_rate = 0.0
        log_step = mean_log_step = parameters.step_size.log()
        for index in range(length):
            state, info = await kernel(density, state, parameters, rng)
            excess = (info.acceptance - target_acceptance).nan_to_num(0.0)
            # The pooled term adapts all chains quickly, and each chain's term corrects one that is
            # in a region of high curvature.
            log_step = log_step + (excess + excess.mean()) / math.sqrt(index + 2)
            mean_log_step = mean_log_step + (log_step - mean_log_step) * 2 / (index + 2)
            parameters = replace(parameters, step_size=log_step.exp())
            failure_rate += float(info.has_failed.double().mean()) / length
            if not is_final and index % max(stride, 1) == 0:
                window_states.append(state)
            on_transition()
            if is_stopped := should_stop():
                break
        if is_stopped or is_final:
            break
        parameters = await _adapt_mass_matrix(density, window_states, parameters, failure_rate, rng)
    step_size = mean_log_step.clamp(max=mean_log_step.median()).exp()
    return state, replace(parameters, step_size=step_size, max_steps=max_steps)


def compute_window_lengths(iteration_count: int) -> list[int]:
    """Growing windows that each end with a new metric, then one that only adapts the step size."""
    final_length = max(iteration_count // FINAL_WINDOW_DIVISOR, MIN_FINAL_WINDOW_LENGTH)
    final_length = min(iteration_count, final_length)
    lengths: list[int] = []
    remaining_count = iteration_count - final_length
    length = FIRST_WINDOW_LENGTH
    while remaining_count > 0:
        has_next_window = remaining_count >= (1 + WINDOW_GROWTH_FACTOR) * length
        lengths.append(int(length) if has_next_window else remaining_count)
        remaining_count -= lengths[-1]
        length *= WINDOW_GROWTH_FACTOR
    return [*lengths, final_length]


async def find_step_size(
    density: LogDensity, state: ChainState, metric: Metric, step_size: Tensor, rng: torch.Generator
) -> Tensor:
    """Double or halve each chain's `step_size` until one step's acceptance probability is ~1/2."""
    point = sample_momentum(state, metric, rng)

    async def is_acceptable(trial_step_size: Tensor) -> Tensor:
        end = await run_leapfrog_step(density, metric, point, trial_step_size)
        return compute_acceptance_probability(end.compute_energy() - point.compute_energy()) > 0.5

    is_growing = await is_acceptable(step_size)
    is_searching = torch.ones_like(is_growing)
    for _ in range(MAX_STEP_SIZE_DOUBLINGS):
        step_size = torch.where(is_searching, step_size * (0.5 + 1.5 * is_growing), step_size)
        is_searching &= await is_acceptable(step_size) == is_growing
        if not is_searching.any():
            break
    return torch.where(is_growing, step_size / 2, step_size)


async def _adapt_mass_matrix(
    density: LogDensity,
    window_states: list[ChainState],
    parameters: KernelParameters,
    failure_rate: float,
    rng: torch.Generator,
) -> KernelParameters:
    """A metric from one window's draws, with step sizes and a trajectory length that match it."""
    positions, log_densities, gradients = (
        torch.stack(tensors, 1) for tensors in zip(*window_states, strict=True)
    )
    dimension = positions.shape[2]
    # The curvature outside the typical set is not that of the bulk. This excludes the first half
    # of a window that started there, and the chains that are still there.
    if (
        log_densities[:, -1].median()
        > log_densities[:, 0].median() + TYPICAL_SET_MARGIN + dimension
    ):
        start = len(window_states) // 2
        positions, gradients = positions[:, start:], gradients[:, start:]
    chain_means = log_densities.mean(1)
    is_typical = chain_means >= chain_means.median() - TYPICAL_SET_MARGIN - dimension
    positions = _remove_chain_means(positions[is_typical])
    gradients = _remove_chain_means(gradients[is_typical])
    metric = estimate_metric(positions, gradients, parameters.metric)
    initial_step_size = torch.full_like(parameters.step_size, 0.5)
    step_size = await find_step_size(density, window_states[-1], metric, initial_step_size, rng)
    # A quarter period of the widest direction gives an independent draw.
    max_std = _estimate_max_std(metric.whiten(positions), metric.whiten_gradient(gradients))
    trajectory_length = math.pi / 2 * max(max_std, 1)
    if failure_rate > MAX_FAILURE_RATE:
        trajectory_length = min(
            trajectory_length, parameters.trajectory_length * MAX_FAILURE_RATE / failure_rate
        )
    return replace(
        parameters, metric=metric, step_size=step_size, trajectory_length=trajectory_length
    )


def extend_trajectories(parameters: KernelParameters, positions: Tensor) -> KernelParameters:
    """Lengthen trajectories to the widest direction of ``(chain, draw, d)`` `positions`.

    A warm-up window is too short to show a direction along which the chains only diffuse. The cost
    of crossing it falls in proportion to the trajectory's length.
    """
    max_std = _estimate_max_std(parameters.metric.whiten(_remove_chain_means(positions)))
    if not max_std > MIN_EXTENDED_STD:
        return parameters
    trajectory_length = max(math.pi / 2 * max_std, parameters.trajectory_length)
    return replace(parameters, trajectory_length=trajectory_length)


def _remove_chain_means(draws: Tensor) -> Tensor:
    """Subtract each chain's mean, so that the distance between modes adds no variance."""
    return (draws - draws.mean(1, keepdim=True)).flatten(0, 1)


def _estimate_max_std(positions: Tensor, gradients: Tensor | None = None) -> float:
    """The std along the leading principal direction, fitted on one half and measured on the other.

    Measured on the same rows, it would grow with the dimension through sampling error alone.
    """
    split_index = len(positions) // 2
    fit_rows = positions[:split_index]
    direction = fit_rows[fit_rows.norm(dim=1).argmax()]
    for _ in range(POWER_ITERATION_COUNT):
        direction = torch.nn.functional.normalize((fit_rows @ direction) @ fit_rows, dim=0)
    coordinates = positions[split_index:] @ direction
    if gradients is None:
        return float(coordinates.square().mean().sqrt())
    derivatives = gradients[split_index:] @ direction
    # -E[x g] is 1 at equilibrium. An excess is drift towards the bulk, and is divided out.
    drift_factor = (-coordinates * derivatives).mean().clamp(min=1)
    return float((coordinates.square().mean() / drift_factor).sqrt())
