"""The viscous Burgers equation with homogeneous Dirichlet conditions; `scheme` has the method."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..arrays import as_constant_array
from ..autodiff import adjoint
from ..backends.device_cache import DeviceCache
from ..backends.device_check import DeviceCheck, sample_test_rows
from ..backends.triton_support import TORCH_OPERATIONS
from ..base import ForwardModel
from ..sparse.dispatch import should_use_cpu_solver
from ..validation import as_constant_tensor, validate_finite, validate_integer, validate_positive
from .cpu_solver import CpuSolver
from .device_solver import DeviceSolver
from .scheme import SolverSettings

# The limits on the output values of one row and of one call.
_MAX_ROW_VALUES = 2**24
_MAX_VALUES = 2**30


class Burgers(ForwardModel):
    """Initial state to later states under u_t + u u_x = viscosity u_xx, with u = 0 at both ends.

    Input is ``(batch, nodes)`` and output ``(batch, len(times), nodes)``, in length per time, at
    the evenly spaced positions ``.x``. The initial state is the sine series through the interior
    nodes; the two end nodes are ignored on input and zero on output.

    The ETDRK4 step size and the number of sine modes adapt to each row; a steep front may take more
    modes than nodes. A row that exceeds a limit is NaN. The work is done in float64 on the
    input's device. The gradient is that of the steps taken; there is no second derivative.

    Args:
        nodes: The number of nodes, including both ends; 3 to 2,049.
        viscosity: In length squared per time.
        times: Increasing, from 0 or later; by default 256 evenly spaced on [0, 50]. A row holds
            at most 2^24 values, and one call returns at most 2^30.
        domain: The positions of the left and the right end.
        tolerance: The error allowed in one step, relative to the state's size; 1e-12 to 1e-3.
        max_modes: The maximum number of sine modes for a row, from ``nodes - 2`` to 16,384.
        max_steps: The maximum number of steps for a row, plus one for each of ``times``.
    """

    def __init__(
        self,
        nodes: int = 128,
        *,
        viscosity: float = 0.5,
        times: Tensor | ArrayLike | None = None,
        domain: tuple[float, float] = (-7.0, 3.0),
        tolerance: float = 1e-7,
        max_modes: int = 2048,
        max_steps: int = 10_000,
    ) -> None:
        super().__init__()
        nodes = validate_integer(nodes, "nodes", minimum=3, limit=2049)
        self.viscosity = validate_positive(viscosity, "viscosity")
        self.times = _validate_times(np.linspace(0, 50, 256) if times is None else times, nodes)
        self.domain = left, right = _validate_domain(domain)
        self.tolerance = validate_finite(tolerance, "tolerance")
        if not 1e-12 <= self.tolerance <= 1e-3:
            raise ValueError(f"tolerance must be from 1e-12 to 1e-3 but got {tolerance!r}.")
        self.max_modes = validate_integer(max_modes, "max_modes", minimum=nodes - 2, limit=16_384)
        self.max_steps = validate_integer(max_steps, "max_steps", limit=10**7)
        self.input_shape = (nodes,)
        self.output_shape = (len(self.times), nodes)
        self.x = torch.from_numpy(np.linspace(left, right, nodes))
        wavenumber = math.pi / (right - left)
        velocity_scale = self.viscosity * wavenumber
        # At the nodes, modes alias with this period, so the table covers any mode count.
        period = 2 * (nodes - 1)
        phases = np.outer(np.arange(1, period + 1), np.arange(nodes)) % period
        sines = np.sin(2 * np.pi / period * phases)
        sines[:, -1] = 0
        scaled_times = self.times.numpy() * velocity_scale * wavenumber
        settings = SolverSettings(
            scaled_times, sines, self.tolerance, self.max_modes, self.max_steps
        )
        self._cpu_solver = CpuSolver(velocity_scale, settings)
        self._device_solver = DeviceSolver(velocity_scale, settings)
        self._verified_solvers = DeviceCache()

    def evaluate(self, fields: Tensor) -> Tensor:
        values_per_row = math.prod(self.output_shape)
        if len(fields) * values_per_row > _MAX_VALUES:
            raise ValueError(
                f"One call returns at most {_MAX_VALUES:,} values but {len(fields):,} rows have "
                f"{len(fields) * values_per_row:,}. Pass at most "
                f"{_MAX_VALUES // values_per_row:,} at a time."
            )
        if should_use_cpu_solver(fields.device):
            return adjoint.solve_with_adjoint(self._cpu_solver, fields)
        solver = self._verified_solvers.get_or_build(
            fields.device, self._select_solver, fields.device
        )
        return adjoint.solve_with_adjoint(solver, fields)

    def _select_solver(self, device: torch.device) -> adjoint.Solver:
        """A verified solver for `device`. It computes in float64, for inputs of any dtype."""
        # Three modes at a Reynolds number near 1 advect, yet need few steps. The second row is
        # almost linear, so that it is solved even under low limits on steps and modes.
        amplitudes = np.array([[1.0, -0.5, 0.25], [1e-6, 1e-6, -1e-6]])
        phases = np.outer([1, 2, 3], np.linspace(0, math.pi, self.input_shape[0]))
        check = DeviceCheck[adjoint.Solver](
            type(self).__name__,
            self._cpu_solver,
            partial(
                adjoint.compute_value_and_gradient, field_scale=self._cpu_solver.velocity_scale
            ),
            [torch.from_numpy(amplitudes @ np.sin(phases)), sample_test_rows(self.output_shape)],
            # Rounding can change the choice of a step, and with it the truncation error.
            tolerance=max(DeviceCheck.tolerance, self.tolerance),
        )
        # The device's gradient uses autograd, which a caller's checkpoint hooks must not record.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return check.select_implementation(
                device, {TORCH_OPERATIONS: lambda: self._device_solver}
            )


def _validate_times(times: Any, nodes: int) -> Tensor:
    values = as_constant_tensor(times, "times").double()
    if values.ndim != 1 or not 1 <= len(values) <= _MAX_ROW_VALUES // nodes:
        raise ValueError(
            f"times must be a list of 1 to {_MAX_ROW_VALUES // nodes:,} numbers at {nodes} nodes, "
            f"such as [0, 0.5, 2], but got shape {tuple(values.shape)}."
        )
    if not (values.isfinite().all() and values[0] >= 0 and (values.diff() > 0).all()):
        raise ValueError(
            f"times must be finite, at least 0 and increasing but got {times!r:.80}. "
            "Sort them and drop repeats."
        )
    return values


def _validate_domain(domain: Any) -> tuple[float, float]:
    if as_constant_array(domain, "domain").shape == (2,):
        left, right = (validate_finite(end, "Each end in domain") for end in domain)
        if 0 < right - left < math.inf:
            return left, right
    raise ValueError(f"domain must be (left, right) with left < right but got {domain!r}.")
