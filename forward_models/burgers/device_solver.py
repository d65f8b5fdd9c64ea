"""The method of `scheme` in batched torch operations, for any device.

Every row takes the same steps and modes as in `cpu_solver`. Rows that have reached the next output
time are masked until all have. Entry k of a state is the amplitude of sin(k x), which is the layout
of an FFT, and entry 0 is zero.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..autodiff.adjoint import PullBack
from ..backends.device_cache import DeviceCache
from . import scheme
from .scheme import SolverSettings

# The limit on rows times max_modes in one chunk of a batch (heuristic).
_MAX_CHUNK_MODES = 2**23
_PHI3_TAYLOR_COEFFICIENTS = [1 / math.factorial(k) for k in range(3, 20)]


class _TapeEntry(NamedTuple):
    """A step from `state`, or, if `step_size` is None, the `state` at an output time.

    Attributes:
        mode_count: ``(rows, 1)``; 0 for a row that has failed.
        step_size: ``(rows, 1)``; 0 for a row that is masked or whose step was rejected.
    """

    state: Tensor
    mode_count: Tensor
    step_size: Tensor | None = None


class DeviceSolver:
    """An `adjoint.Solver` in float64 on the fields' device. `velocity_scale` is the unit of u."""

    def __init__(self, velocity_scale: float, settings: SolverSettings) -> None:
        self.velocity_scale = velocity_scale
        self.settings = settings
        self._chunk_size = _MAX_CHUNK_MODES // settings.max_modes
        self._cache = DeviceCache()

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        states = fields.detach().double() / self.velocity_scale
        readings = fields.new_empty(len(fields), len(self.settings.times), fields.shape[1])
        for start in range(0, len(states), self._chunk_size):
            rows = slice(start, start + self._chunk_size)
            tape = self._integrate_rows(states[rows])
            outputs = (entry for entry in tape if entry.step_size is None)
            for output_index, output in enumerate(outputs):
                nodal_values = output.state @ self._get_sines(output.state)
                readings[rows, output_index] = nodal_values * self.velocity_scale
            readings[rows].masked_fill_(output.mode_count[..., None] == 0, math.nan)
        return readings, partial(self._compute_gradient, states) if differentiate else None

    def _compute_gradient(self, states: Tensor, cotangent: Tensor) -> Tensor:
        gradients = cotangent.new_empty(states.shape)
        for start in range(0, len(states), self._chunk_size):
            rows = slice(start, start + self._chunk_size)
            gradients[rows] = self._solve_adjoint_rows(states[rows], cotangent[rows].detach())
        return gradients

    def _solve_adjoint_rows(self, states: Tensor, cotangent: Tensor) -> Tensor:
        # Recomputing the forward solve keeps only one chunk's tape in memory at a time.
        tape = list(self._integrate_rows(states))
        has_failed = tape[-1].mode_count == 0
        adjoint = torch.zeros_like(tape[-1].state)
        output_cotangents = list(cotangent.unbind(1))
        for state, mode_count, step_size in reversed(tape):
            adjoint = _resize_modes(adjoint, state.shape[1])
            mode_mask = _get_wavenumbers(state) <= mode_count
            if step_size is None:
                output_adjoint = output_cotangents.pop().double() @ self._get_sines(state).T
                adjoint = adjoint + output_adjoint * mode_mask
                continue
            coefficients = self._compute_coefficients(step_size / 2, state) * mode_mask
            with torch.enable_grad():
                start_state = state.detach().requires_grad_()
                end_state = _compute_step(_compute_step(start_state, coefficients), coefficients)
                (start_adjoint,) = torch.autograd.grad(end_state, start_state, adjoint)
            adjoint = torch.where(step_size > 0, start_adjoint * mode_mask, adjoint)
        interior_count = states.shape[1] - 2
        modes = _resize_modes(adjoint, interior_count + 1)
        gradients = modes @ self._get_sines(modes) * (2 / (interior_count + 1))
        has_cotangent = (cotangent != 0).flatten(1).any(1, keepdim=True)
        gradients = gradients.masked_fill(has_failed, 0)
        return gradients.masked_fill(has_failed & has_cotangent, math.nan)

    def _integrate_rows(self, initial_values: Tensor) -> Iterator[_TapeEntry]:
        """Every step and every output, in order. See `cpu_solver._integrate_row`."""
        times, _, tolerance, max_modes, max_steps = self.settings
        interior_count = initial_values.shape[1] - 2
        drop_threshold = scheme.NEGLIGIBLE_FRACTION * tolerance
        interior_sines = self._get_sines(initial_values[:, 1:])[:, 1:-1]
        state = initial_values[:, 1:-1] @ interior_sines.T * (2 / (interior_count + 1))
        min_scale = scheme.MIN_RELATIVE_SCALE * state.abs().sum(1, keepdim=True)
        mode_count = interior_count * min_scale.isfinite()
        state = state.where(min_scale.isfinite(), 0)
        time = torch.zeros_like(min_scale)
        target_step = torch.full_like(min_scale, times[-1])
        remaining_steps = torch.full_like(mode_count, max_steps)
        for output_time in times.tolist():
            remaining_steps = remaining_steps + 1
            while True:
                is_active = (time < output_time) & (mode_count > 0)
                # This is the only synchronization with the device in a step.
                active_count, top_mode = torch.stack([is_active.sum(), mode_count.max()]).tolist()
                if not active_count:
                    break
                # Widths that are powers of two need few FFT plans.
                state = _resize_modes(state, 1 << top_mode.bit_length())
                wavenumbers = _get_wavenumbers(state)
                remaining_steps = remaining_steps - is_active.long()
                steps_to_output = ((output_time - time) / target_step).ceil().clamp(min=1)
                step_size = ((output_time - time) / steps_to_output).where(is_active, 0)
                is_stalled = is_active & ((remaining_steps < 0) | ~(time + step_size > time))

                step_sizes = torch.stack([step_size, step_size / 2])
                coefficients = self._compute_coefficients(step_sizes, state)
                coefficients = coefficients * (wavenumbers <= mode_count)
                coarse, midpoint = _compute_step(state, coefficients)
                fine = _compute_step(midpoint, coefficients[:, 1])
                scale = fine.abs().amax(1, keepdim=True).maximum(min_scale + 1e-300)
                error = (fine - coarse).abs().sum(1, keepdim=True) / (tolerance * scale)
                step_factor, proposed_step = _propose_step(step_size, error)
                is_accurate = is_active & (error <= 1)
                truncation_error = _estimate_truncation_error(
                    torch.stack([state, fine]), mode_count, step_size
                ).amax(0)
                max_truncation_error = scheme.TRUNCATION_FRACTION * tolerance * scale
                needs_modes = is_accurate & (truncation_error > max_truncation_error)
                is_accepted = is_accurate & ~needs_modes
                yield _TapeEntry(state, mode_count, step_size.where(is_accepted, 0))

                is_shortened = is_accepted & (steps_to_output == 1) & (step_factor > 1)
                next_step = target_step.maximum(proposed_step).where(is_shortened, proposed_step)
                target_step = torch.where(is_active & ~needs_modes, next_step, target_step)
                next_time = (time + step_size).where(steps_to_output > 1, output_time)
                time = torch.where(is_accepted, next_time, time)
                state = torch.where(is_accepted, fine, state)

                max_undamped_mode = (-math.log(drop_threshold) / time).sqrt()
                min_modes = max_undamped_mode.clamp(max=interior_count).clamp(min=2)
                tail_amplitudes = state.abs().flip(1).cumsum(1).flip(1)
                is_negligible = tail_amplitudes < drop_threshold * scale
                can_drop = (wavenumbers >= min_modes) & (wavenumbers < mode_count) & is_negligible
                has_failed = is_stalled | (needs_modes & (mode_count == max_modes))
                added_count = mode_count // scheme.MODE_GROWTH_DIVISOR + scheme.MIN_ADDED_MODES
                increased_count = (mode_count + added_count).clamp(max=max_modes)
                mode_count = torch.where(needs_modes, increased_count, mode_count)
                dropped_count = can_drop.sum(1, keepdim=True) * is_accepted
                mode_count = (mode_count - dropped_count).masked_fill(has_failed, 0)
                state = state.where(wavenumbers <= mode_count, 0)
            yield _TapeEntry(state, mode_count)

    def _get_sines(self, state: Tensor) -> Tensor:
        """``(modes, nodes)``: the nodal values of each mode of `state`."""
        sines = self._cache.get_tensor("sines", lambda: self.settings.sines, state)
        return sines[(torch.arange(state.shape[1], device=state.device) - 1) % len(sines)]

    def _compute_coefficients(self, step_size: Tensor, state: Tensor) -> Tensor:
        """The six ETDRK4 coefficients along a new first axis, for each row and mode of `state`."""
        z = -step_size * _get_wavenumbers(state) ** 2
        half_decay = (z / 2).exp()
        decay = half_decay * half_decay
        # The closed forms cancel near zero, so phi_3 is a Taylor series and gives the others.
        is_small = z > -1
        series = torch.zeros_like(z)
        taylor_coefficients = self._cache.get_tensor(
            "taylor", lambda: torch.tensor(_PHI3_TAYLOR_COEFFICIENTS, dtype=z.dtype), z
        )
        for taylor_coefficient in reversed(taylor_coefficients.unbind()):
            series = torch.addcmul(taylor_coefficient, series, z)
        phi1 = torch.where(is_small, 1 + z * (0.5 + z * series), (decay - 1) / z)
        phi2 = torch.where(is_small, 0.5 + z * series, (phi1 - 1) / z)
        phi3 = torch.where(is_small, series, (phi2 - 0.5) / z)
        stage_weight = phi1 / (1 + half_decay)
        result_weights = phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3, 4 * phi3 - phi2
        coefficients = torch.stack([decay, half_decay, stage_weight, *result_weights])
        coefficients[2:] *= step_size
        return coefficients


def _get_wavenumbers(state: Tensor) -> Tensor:
    return torch.arange(state.shape[-1], dtype=state.dtype, device=state.device)


def _resize_modes(state: Tensor, width: int) -> Tensor:
    """`state` truncated or zero-padded to `width` entries."""
    return state if state.shape[-1] == width else pad(state, (0, width - state.shape[-1]))


def _propose_step(step_size: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """The step factor for `error`, in units of the tolerance, and the rounded next step size."""
    factor = scheme.STEP_SAFETY_FACTOR * error**scheme.ERROR_EXPONENT
    factor = factor.nan_to_num(scheme.MIN_STEP_FACTOR)
    factor = factor.clamp(scheme.MIN_STEP_FACTOR, scheme.MAX_STEP_FACTOR)
    step_level = (scheme.STEPS_PER_OCTAVE * (step_size * factor).log2()).floor()
    return factor, (step_level / scheme.STEPS_PER_OCTAVE).exp2()


def _compute_advection(state: Tensor, width: int) -> Tensor:
    """The first `width` modes of -u u_x, from a grid so fine that none of them aliases."""
    doubled_values = torch.fft.irfft(state * -1j, 4 * state.shape[-1], norm="forward")
    square_modes = torch.fft.rfft(doubled_values * doubled_values, norm="forward").real[..., :width]
    return square_modes * _get_wavenumbers(square_modes) / 4


def _estimate_truncation_error(state: Tensor, mode_count: Tensor, step_size: Tensor) -> Tensor:
    """The summed amplitude that one step would transfer to the modes beyond `mode_count`."""
    rates = _compute_advection(state, 2 * state.shape[-1])
    wavenumbers = _get_wavenumbers(rates)
    is_truncated = (wavenumbers > mode_count) & (wavenumbers <= 2 * mode_count)
    return (rates.abs() * step_size.minimum(wavenumbers**-2) * is_truncated).sum(-1, keepdim=True)


def _compute_step(state: Tensor, coefficients: Tensor) -> Tensor:
    """The result of one ETDRK4 step from `state`."""
    decay, half_decay, stage_weight, first_weight, middle_weight, last_weight = coefficients
    width = state.shape[-1]
    decayed_state = half_decay * state
    rate = _compute_advection(state, width)
    a = decayed_state.addcmul(stage_weight, rate)
    rate_a = _compute_advection(a, width)
    rate_b = _compute_advection(decayed_state.addcmul(stage_weight, rate_a), width)
    rate_c = _compute_advection((half_decay * a).addcmul(stage_weight, 2 * rate_b - rate), width)
    forcing = (first_weight * rate).addcmul(middle_weight, rate_a + rate_b)
    return forcing.addcmul(last_weight, rate_c).addcmul(decay, state)
