"""The multinomial No-U-Turn sampler. All chains double their trajectories in one batch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.rng import sample_uniform_like
from .base import MAX_ENERGY_ERROR, ChainState, KernelParameters, LogDensity, TransitionInfo
from .integrator import (
    IntegratorState,
    compute_acceptance_probability,
    run_leapfrog_step,
    sample_momentum,
)
from .metric import Metric


class _Segment(NamedTuple):
    """The momenta of a trajectory segment: at its two ends, and summed over it."""

    first: Tensor
    last: Tensor
    total: Tensor


class _Subtree(NamedTuple):
    end: IntegratorState
    segment: _Segment
    proposal: ChainState
    log_weight: Tensor
    is_valid: Tensor
    is_divergent: Tensor
    has_failed: Tensor
    acceptance_sum: Tensor
    step_count: Tensor


async def step(
    density: LogDensity, state: ChainState, parameters: KernelParameters, rng: torch.Generator
) -> tuple[ChainState, TransitionInfo]:
    """One NUTS transition for each chain. A chain leaves the batch at its U-turn."""
    left_end = right_end = sample_momentum(state, parameters.metric, rng)
    energy = left_end.compute_energy()
    momentum_sum = left_end.momentum
    log_weight = torch.zeros_like(energy)
    active_indices = torch.arange(len(energy), device=energy.device)
    result = ChainState(*(tensor.clone() for tensor in state))
    acceptance_sum = torch.zeros_like(energy)
    step_count = torch.zeros_like(energy)
    is_divergent = torch.zeros_like(energy, dtype=torch.bool)
    has_failed = torch.zeros_like(is_divergent)

    for depth in range(int(math.log2(parameters.max_steps + 1))):
        is_forward = sample_uniform_like(energy, rng) < 0.5
        near_end = left_end.replace_rows(is_forward, right_end)
        far_end = right_end.replace_rows(is_forward, left_end)
        step_size = parameters.step_size[active_indices] * (2 * is_forward - 1)
        subtree = await _build_subtree(
            density, parameters.metric, near_end, step_size, energy, 2**depth, rng
        )
        acceptance_sum[active_indices] += subtree.acceptance_sum
        step_count[active_indices] += subtree.step_count
        is_divergent[active_indices] = subtree.is_divergent
        has_failed[active_indices] = subtree.has_failed

        # Biased progressive sampling favors the new half, and keeps the target invariant.
        log_uniform = sample_uniform_like(energy, rng).log()
        is_accepted = subtree.is_valid & (log_uniform < subtree.log_weight - log_weight)
        for current, proposed in zip(result, subtree.proposal, strict=True):
            current[active_indices[is_accepted]] = proposed[is_accepted]

        segment, has_u_turn = _merge_segments(
            _Segment(far_end.momentum, near_end.momentum, momentum_sum), subtree.segment
        )
        is_active = subtree.is_valid & ~has_u_turn
        if not is_active.any():
            break
        left_end = left_end.replace_rows(~is_forward, subtree.end).select_rows(is_active)
        right_end = right_end.replace_rows(is_forward, subtree.end).select_rows(is_active)
        log_weight = torch.logaddexp(log_weight, subtree.log_weight)[is_active]
        active_indices = active_indices[is_active]
        energy = energy[is_active]
        momentum_sum = segment.total[is_active]
    return result, TransitionInfo(acceptance_sum / step_count, is_divergent, has_failed)


async def _build_subtree(
    density: LogDensity,
    metric: Metric,
    point: IntegratorState,
    step_size: Tensor,
    initial_energy: Tensor,
    leaf_count: int,
    rng: torch.Generator,
) -> _Subtree:
    """Take `leaf_count` steps, and test each balanced subtree for a U-turn once it is complete."""
    proposal = point.state
    log_weight = torch.full_like(initial_energy, -math.inf)
    acceptance_sum = torch.zeros_like(initial_energy)
    step_count = torch.zeros_like(initial_energy)
    is_valid = torch.ones_like(initial_energy, dtype=torch.bool)
    is_divergent = ~is_valid
    has_failed = ~is_valid
    segment_stack: list[_Segment] = []
    for index in range(1, leaf_count + 1):
        point = await run_leapfrog_step(density, metric, point, step_size * is_valid)
        energy_error = (point.compute_energy() - initial_energy).nan_to_num(math.inf, math.inf)
        acceptance_sum += is_valid * compute_acceptance_probability(energy_error)
        step_count += is_valid
        has_failed = has_failed | (is_valid & point.state.log_density.isinf())
        is_divergent = is_divergent | (is_valid & (energy_error > MAX_ENERGY_ERROR))
        is_valid = is_valid & ~is_divergent

        log_weight = torch.logaddexp(log_weight, -energy_error)
        is_accepted = sample_uniform_like(initial_energy, rng).log() < -energy_error - log_weight
        proposal = proposal.replace_rows(is_accepted, point.state)

        segment = _Segment(point.momentum, point.momentum, point.momentum)
        completed_count = (index & -index).bit_length() - 1  # One for each factor 2 in `index`.
        for _ in range(completed_count):
            segment, has_u_turn = _merge_segments(segment_stack.pop(), segment)
            is_valid = is_valid & ~has_u_turn
        segment_stack.append(segment)
        if not is_valid.any():
            break
    return _Subtree(
        point,
        segment,
        proposal,
        log_weight,
        is_valid,
        is_divergent,
        has_failed,
        acceptance_sum,
        step_count,
    )


def _merge_segments(earlier: _Segment, later: _Segment) -> tuple[_Segment, Tensor]:
    """The union of two adjacent segments, and whether it contains a U-turn.

    The two tests across their boundary detect a trajectory that has completed a whole period.
    """
    merged = _Segment(earlier.first, later.last, earlier.total + later.total)
    extended_earlier = _Segment(earlier.first, later.first, earlier.total + later.first)
    extended_later = _Segment(earlier.last, later.last, earlier.last + later.total)
    return merged, _has_u_turn(merged) | _has_u_turn(extended_earlier) | _has_u_turn(extended_later)


def _has_u_turn(segment: _Segment) -> Tensor:
    first_projection = (segment.first * segment.total).sum(1)
    last_projection = (segment.last * segment.total).sum(1)
    return torch.minimum(first_projection, last_projection) <= 0
