"""The method of `scheme` as numba kernels, which solve one row at a time.

Entry i of a state is the amplitude of sin((i + 1) x), which diffusion damps at the rate (i + 1)^2.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from ..autodiff.adjoint import PullBack, from_rows, mark_failures, to_rows
from ..backends.simd import compile_kernel
from ..backends.threads import run_in_threads
from ..sparse.system import FloatArray
from . import scheme
from .scheme import SolverSettings

# Sums may be reordered, but NaN must propagate, since it causes a diverged step to be rejected.
_register_fast_subroutine = register_jitable(
    error_model="numpy", no_cfunc_wrapper=True, fastmath={"reassoc", "contract"}
)
# An unsigned index omits the test for a negative value, which would prevent vectorization.
_to_unsigned = np.uint64
# In place of a step size on the tape, this marks the state at an output time.
_OUTPUT_MARKER = -1.0


@dataclass(frozen=True)
class CpuSolver:
    """An `adjoint.Solver` that distributes rows over threads. `velocity_scale` is the unit of u."""

    velocity_scale: float
    settings: SolverSettings

    def solve(self, fields: Tensor, differentiate: bool) -> tuple[Tensor, PullBack | None]:
        states = to_rows(fields) / self.velocity_scale
        row_shape = len(self.settings.times), states.shape[1]
        # Rounding row by row avoids a float64 copy of the whole result for a float32 batch.
        dtype = np.float64 if fields.dtype == torch.float64 else np.float32
        readings = np.empty((len(states), *row_shape), dtype)

        def solve_rows(start: int, stop: int) -> None:
            outputs = np.empty(row_shape)
            for row in range(start, stop):
                _solve_row(states[row], self.settings, outputs)
                np.multiply(outputs, self.velocity_scale, out=readings[row])

        run_in_threads(solve_rows, len(states))
        compute_gradient = partial(self._compute_gradient, states) if differentiate else None
        return torch.from_numpy(readings).to(fields), compute_gradient

    def _compute_gradient(self, states: FloatArray, cotangent: Tensor) -> Tensor:
        cotangents = to_rows(cotangent)
        gradients = np.empty(states.shape)

        def solve_adjoint_rows(start: int, stop: int) -> None:
            for row in range(start, stop):
                row_cotangents = cotangents[row].reshape(-1, states.shape[1])
                _solve_adjoint_row(states[row], self.settings, row_cotangents, gradients[row])

        run_in_threads(solve_adjoint_rows, len(states))
        mark_failures(gradients, cotangents, np.isnan(gradients[:, 0]))
        return from_rows(gradients, states.shape[1:], cotangent)


@_register_fast_subroutine
def _add_sine_transform(nodal_values: FloatArray, sines: FloatArray, modes: FloatArray) -> None:
    """Add to `modes` each mode's inner product with `nodal_values` at the interior nodes."""
    for i in range(len(modes)):
        row = _to_unsigned(i % len(sines))
        total = 0.0
        for j in range(1, len(nodal_values) - 1):
            total += sines[row, _to_unsigned(j)] * nodal_values[_to_unsigned(j)]
        modes[i] += total


@_register_fast_subroutine
def _evaluate_series(modes: FloatArray, sines: FloatArray, nodal_values: FloatArray) -> None:
    """Fill `nodal_values` with the sine series of amplitudes `modes`."""
    nodal_values[:] = 0
    for i in range(len(modes)):
        row = _to_unsigned(i % len(sines))
        amplitude = modes[i]
        for j in range(len(nodal_values)):
            nodal_values[j] += amplitude * sines[row, j]


@_register_fast_subroutine
def _sum_mode_pairs(state: FloatArray, mode_count: int, i: int) -> float:
    """Half the sum of the products of two modes whose wavenumbers add up to ``i + 1``."""
    start = max(0, i - mode_count)
    total = 0.0
    for j in range(i // 2 - start):
        total += state[_to_unsigned(start + j)] * state[_to_unsigned(i - 1 - start - j)]
    return total + state[i // 2] ** 2 / 2 if i % 2 else total


@_register_fast_subroutine
def _compute_advection(state: FloatArray, mode_count: int, result: FloatArray) -> None:
    """Fill `result` with the first `mode_count` modes of -u u_x.

    A direct convolution does not alias. For the few dozen modes that viscosity leaves, it costs
    less than transforms to a padded grid and back.
    """
    for i in range(mode_count):
        total = 0.0
        for j in range(mode_count - i - 1):
            total += state[_to_unsigned(j)] * state[_to_unsigned(j + i + 1)]
        result[i] = (i + 1) / 2 * (total - _sum_mode_pairs(state, mode_count, i))


@_register_fast_subroutine
def _compute_advection_adjoint(state: FloatArray, cotangent: FloatArray) -> FloatArray:
    """The gradient of ``cotangent @ advection`` at `state`: the modes of u w_x, for cotangent w."""
    mode_count = len(cotangent)
    # Entry mode_count + k holds the amplitude of wavenumber k, for both signs of k.
    odd_extension = np.zeros(3 * mode_count + 1)
    result = np.zeros(mode_count)
    for i in range(mode_count):
        odd_extension[mode_count + 1 + i] = state[i]
        odd_extension[mode_count - 1 - i] = -state[i]
    for i in range(mode_count):
        derivative = (i + 1) / 2 * cotangent[i]
        for j in range(mode_count):
            result[j] += derivative * (
                odd_extension[_to_unsigned(mode_count + j + i + 2)]
                + odd_extension[_to_unsigned(mode_count + j - i)]
            )
    return result


@_register_fast_subroutine
def _estimate_truncation_error(state: FloatArray, mode_count: int, step_size: float) -> float:
    """The summed amplitude that one step would transfer to the modes beyond `mode_count`."""
    total = 0.0
    for i in range(mode_count, 2 * mode_count):
        rate = (i + 1) / 2 * abs(_sum_mode_pairs(state, mode_count, i))
        total += rate * min(step_size, 1 / (i + 1) ** 2)
    return total


@_register_fast_subroutine
def _compute_coefficients(step_size: float, mode_count: int) -> FloatArray:
    """The ``(6, mode_count)`` ETDRK4 coefficients.

    The rows are the decay over a full and over a half step, the weight of the rate in a stage, and
    the weights in the result of the first rate, of the two middle rates and of the last rate.
    """
    coefficients = np.empty((6, mode_count))
    for i in range(mode_count):
        z = -step_size * (i + 1) ** 2
        # Subnormal numbers are slow, and exp(-100) is already far below the rounding error.
        half_decay = math.exp(z / 2) if z > -200 else 0.0
        if z > -1:
            # The closed forms cancel near zero, so phi_3 is a Taylor series and gives the others.
            series = 1.0
            for k in range(19, 3, -1):
                series = 1 + series * z / k
            phi3 = series / 6
            phi2 = 0.5 + z * phi3
            phi1 = 1 + z * phi2
        else:
            phi1 = (half_decay * half_decay - 1) / z
            phi2 = (phi1 - 1) / z
            phi3 = (phi2 - 0.5) / z
        coefficients[0, i] = half_decay * half_decay
        coefficients[1, i] = half_decay
        coefficients[2, i] = step_size * phi1 / (1 + half_decay)
        coefficients[3, i] = step_size * (phi1 - 3 * phi2 + 4 * phi3)
        coefficients[4, i] = step_size * (2 * phi2 - 4 * phi3)
        coefficients[5, i] = step_size * (4 * phi3 - phi2)
    return coefficients


@_register_fast_subroutine
def _compute_step(
    state: FloatArray,
    mode_count: int,
    coefficients: FloatArray,
    scratch: FloatArray,
    result: FloatArray,
) -> None:
    """Fill `result` by one ETDRK4 step. `scratch` has 7 rows; the first 3 keep the stages."""
    a, b, c = scratch[0], scratch[1], scratch[2]
    rate, rate_a, rate_b, rate_c = scratch[3], scratch[4], scratch[5], scratch[6]
    _compute_advection(state, mode_count, rate)
    for i in range(mode_count):
        a[i] = coefficients[1, i] * state[i] + coefficients[2, i] * rate[i]
    _compute_advection(a, mode_count, rate_a)
    for i in range(mode_count):
        b[i] = coefficients[1, i] * state[i] + coefficients[2, i] * rate_a[i]
    _compute_advection(b, mode_count, rate_b)
    for i in range(mode_count):
        c[i] = coefficients[1, i] * a[i] + coefficients[2, i] * (2 * rate_b[i] - rate[i])
    _compute_advection(c, mode_count, rate_c)
    for i in range(mode_count):
        forcing = coefficients[3, i] * rate[i] + coefficients[4, i] * (rate_a[i] + rate_b[i])
        result[i] = coefficients[0, i] * state[i] + forcing + coefficients[5, i] * rate_c[i]


@_register_fast_subroutine
def _apply_step_adjoint(state: FloatArray, step_size: float, adjoint: FloatArray) -> None:
    """Replace `adjoint`, the cotangent of the result of `_compute_step`, by that of `state`."""
    mode_count = len(state)
    coefficients = _compute_coefficients(step_size, mode_count)
    scratch = np.empty((7, mode_count))
    rate_adjoint = np.empty(mode_count)
    # Only the stages in `scratch` are needed; the step's result is overwritten.
    _compute_step(state, mode_count, coefficients, scratch, rate_adjoint)
    for i in range(mode_count):
        rate_adjoint[i] = coefficients[5, i] * adjoint[i]
    c_adjoint = _compute_advection_adjoint(scratch[2], rate_adjoint)
    for i in range(mode_count):
        rate_adjoint[i] = coefficients[4, i] * adjoint[i] + 2 * coefficients[2, i] * c_adjoint[i]
    b_adjoint = _compute_advection_adjoint(scratch[1], rate_adjoint)
    for i in range(mode_count):
        rate_adjoint[i] = coefficients[4, i] * adjoint[i] + coefficients[2, i] * b_adjoint[i]
    a_adjoint = _compute_advection_adjoint(scratch[0], rate_adjoint)
    for i in range(mode_count):
        a_adjoint[i] += coefficients[1, i] * c_adjoint[i]
        rate_adjoint[i] = coefficients[3, i] * adjoint[i] + coefficients[2, i] * (
            a_adjoint[i] - c_adjoint[i]
        )
    state_adjoint = _compute_advection_adjoint(state, rate_adjoint)
    for i in range(mode_count):
        adjoint[i] = (
            coefficients[0, i] * adjoint[i]
            + coefficients[1, i] * (a_adjoint[i] + b_adjoint[i])
            + state_adjoint[i]
        )
    adjoint[mode_count:] = 0


@_register_fast_subroutine
def _integrate_row(
    initial_values: FloatArray, settings: SolverSettings, should_record: bool, outputs: FloatArray
) -> tuple[bool, list[tuple[float, FloatArray]]]:
    """Fill ``(times, nodes)`` `outputs`, and return whether that succeeded, and the tape.

    If `should_record`, the tape lists (step size, state before the step) for each step, and
    (`_OUTPUT_MARKER`, state) for each output time.
    """
    times, sines, tolerance, max_modes, max_steps = settings
    tape = [(0.0, initial_values) for _ in range(0)]  # numba needs the element type.
    interior_count = len(initial_values) - 2
    mode_count = interior_count
    state = np.zeros(max_modes)
    scratch = np.empty((7, max_modes))
    trial_states = np.empty((3, max_modes))
    coarse, midpoint, fine = trial_states[0], trial_states[1], trial_states[2]
    _add_sine_transform(initial_values, sines, state[:interior_count])
    min_scale = 0.0
    for i in range(interior_count):
        state[i] *= 2 / (interior_count + 1)
        min_scale += scheme.MIN_RELATIVE_SCALE * abs(state[i])
    if not math.isfinite(min_scale):
        return False, tape
    drop_threshold = scheme.NEGLIGIBLE_FRACTION * tolerance
    time = 0.0
    target_step = times[-1]
    remaining_steps = max_steps
    cached_step = 0.0
    full_coefficients = np.empty((6, 0))
    half_coefficients = np.empty((6, 0))
    for output_index in range(len(times)):
        remaining_steps += 1
        while time < times[output_index]:
            remaining_steps -= 1
            steps_to_output = max(1.0, np.ceil((times[output_index] - time) / target_step))
            step_size = (times[output_index] - time) / steps_to_output
            if remaining_steps < 0 or not time + step_size > time:
                return False, tape
            # Evenly spaced times give steps that differ by rounding, and that reuse coefficients.
            has_step_changed = abs(step_size - cached_step) > 1e-12 * step_size
            if has_step_changed or mode_count > full_coefficients.shape[1]:
                cached_step = step_size
                full_coefficients = _compute_coefficients(step_size, mode_count)
                half_coefficients = _compute_coefficients(step_size / 2, mode_count)
            _compute_step(state, mode_count, full_coefficients, scratch, coarse)
            _compute_step(state, mode_count, half_coefficients, scratch, midpoint)
            _compute_step(midpoint, mode_count, half_coefficients, scratch, fine)
            error = 0.0
            scale = min_scale + 1e-300
            for i in range(mode_count):
                error += abs(fine[i] - coarse[i])
                scale = max(scale, abs(fine[i]))
            error /= tolerance * scale
            step_factor = scheme.MIN_STEP_FACTOR
            if math.isfinite(error):
                step_factor = scheme.STEP_SAFETY_FACTOR * error**scheme.ERROR_EXPONENT
                step_factor = min(scheme.MAX_STEP_FACTOR, max(scheme.MIN_STEP_FACTOR, step_factor))
            step_level = np.floor(scheme.STEPS_PER_OCTAVE * np.log2(step_size * step_factor))
            proposed_step = 2 ** (step_level / scheme.STEPS_PER_OCTAVE)
            if not error <= 1:
                target_step = proposed_step
                continue
            truncation_error = max(
                _estimate_truncation_error(state, mode_count, step_size),
                _estimate_truncation_error(fine, mode_count, step_size),
            )
            if truncation_error > scheme.TRUNCATION_FRACTION * tolerance * scale:
                if mode_count == max_modes:
                    return False, tape
                added_count = mode_count // scheme.MODE_GROWTH_DIVISOR + scheme.MIN_ADDED_MODES
                mode_count = min(max_modes, mode_count + added_count)
                continue
            if should_record:
                tape.append((cached_step / 2, state[:mode_count].copy()))
                tape.append((cached_step / 2, midpoint[:mode_count].copy()))
            # An accurate step that an output time shortened does not lower the target.
            is_shortened = steps_to_output == 1 and step_factor > 1
            target_step = max(target_step, proposed_step) if is_shortened else proposed_step
            time = times[output_index] if steps_to_output == 1 else time + step_size
            for i in range(mode_count):
                state[i] = fine[i]
            # The gradient needs every mode that the input can still excite, even if it is zero.
            max_undamped_mode = math.sqrt(-math.log(drop_threshold) / time)
            min_modes = max(2.0, min(float(interior_count), max_undamped_mode))
            dropped_amplitude = abs(state[mode_count - 1])
            while (
                mode_count - 1 >= min_modes
                and dropped_amplitude + abs(state[mode_count - 2]) < drop_threshold * scale
            ):
                mode_count -= 1
                state[mode_count] = 0
                dropped_amplitude += abs(state[mode_count - 1])
        _evaluate_series(state[:mode_count], sines, outputs[output_index])
        if should_record:
            tape.append((_OUTPUT_MARKER, state[:mode_count].copy()))
    return True, tape


@compile_kernel
def _solve_row(initial_values: FloatArray, settings: SolverSettings, outputs: FloatArray) -> None:
    if not _integrate_row(initial_values, settings, False, outputs)[0]:
        outputs[:] = np.nan


@compile_kernel
def _solve_adjoint_row(
    initial_values: FloatArray,
    settings: SolverSettings,
    cotangents: FloatArray,
    gradient: FloatArray,
) -> None:
    # Recomputing the forward solve keeps only one row's tape in memory at a time.
    is_solved, tape = _integrate_row(initial_values, settings, True, np.empty_like(cotangents))
    if not is_solved:
        gradient[:] = np.nan
        return
    interior_count = len(initial_values) - 2
    adjoint = np.zeros(settings.max_modes)
    output_index = len(cotangents)
    for step_size, state in tape[::-1]:
        if step_size == _OUTPUT_MARKER:
            output_index -= 1
            _add_sine_transform(cotangents[output_index], settings.sines, adjoint[: len(state)])
        else:
            _apply_step_adjoint(state, step_size, adjoint)
    modes = adjoint[:interior_count] * (2 / (interior_count + 1))
    _evaluate_series(modes, settings.sines, gradient)
