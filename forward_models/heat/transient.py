"""Transient heat conduction with a diffusivity that varies in space."""

import math
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..autodiff.linear import apply_linear_map
from ..backends.device_cache import DeviceCache
from ..backends.device_check import DeviceCheck, sample_test_rows
from ..base import ForwardModel, Origin
from ..fem.grid import (
    assemble_grid_stiffness,
    build_boundary_mask,
    build_grid_points,
    compute_cell_area,
)
from ..fem.nodal import evaluate_at_nodes
from ..sparse.dispatch import list_solver_candidates, should_use_cpu_solver
from ..sparse.system import MAX_NODES
from ..sparse.time_stepping import CpuStepper, DeviceStepper
from ..validation import (
    validate_grid_shape,
    validate_integer,
    validate_origin,
    validate_positive,
    validate_side_lengths,
)
from .boundaries import Profile


class TransientHeat(ForwardModel):
    """Initial to final temperature under du/dt = div(diffusivity grad u), with u = 0 on the sides.

    Bilinear elements with a lumped mass matrix, and L-stable steps: second order in space and in
    time. The map is linear and its own adjoint, and is computed in float64. Node ``[i, j]`` lies at
    x = j/(W-1), y = i/(H-1), times the lengths. Boundary nodes are ignored on input and zero on
    output. For a constant diffusivity, `BackwardHeat` is exact and faster.

    Args:
        shape: ``(H, W)`` nodes, with the boundary; at most 1025 x 1025 in all.
        diffusivity: In length^2 / time: an ``(H, W)`` array, a function of (x, y) or a number.
        time: The time between the two states.
        length: The side of a square, or the lengths along (x, y).
        steps: The number of time steps, from 8 to 10,000. With 32, no mode's decay factor is off
            by more than 3e-5. Fewer than 8 would let rough states undershoot.
        origin: With "upper", row 0 of the states and of a diffusivity array is the top.
    """

    linear = True
    gridded_output = True

    def __init__(
        self,
        shape: tuple[int, int],
        *,
        diffusivity: Profile | ArrayLike | Tensor,
        time: float = 1.0,
        length: float | tuple[float, float] = 2 * math.pi,
        steps: int = 32,
        origin: Origin = "lower",
    ) -> None:
        super().__init__()
        self.input_shape = self.output_shape = shape = validate_grid_shape(
            shape, minimum=3, limit=MAX_NODES
        )
        lengths = validate_side_lengths(length)
        self.origin = validate_origin(origin)
        self.extent = (0.0, lengths[0], 0.0, lengths[1])
        time = validate_positive(time, "time")
        steps = validate_integer(steps, "steps", minimum=8, limit=10_000)
        points = build_grid_points(shape, lengths, self.origin)
        nodal_diffusivity = evaluate_at_nodes(diffusivity, points, shape, "diffusivity")
        min_diffusivity = nodal_diffusivity.min()
        if min_diffusivity <= 0:
            raise ValueError(
                f"diffusivity must be above zero everywhere but falls to {min_diffusivity:g}. "
                "Give an insulator a small positive value."
            )
        # The lumped mass of every free node is one cell's area. A consistent mass matrix would
        # make a sharp initial state oscillate in space at early times.
        cell_area = compute_cell_area(shape, lengths)
        stiffness = assemble_grid_stiffness(shape, lengths)
        stepper_arguments = (
            stiffness,
            nodal_diffusivity * time / cell_area,
            build_boundary_mask(shape),
            points,
            steps,
        )
        self._cpu_stepper = CpuStepper(*stepper_arguments)
        self._stepper_arguments = stepper_arguments
        self._device_steppers = DeviceCache()
        if not self._cpu_stepper.is_solvable:
            raise ValueError(
                f"A diffusivity from {min_diffusivity:g} to {nodal_diffusivity.max():g} over a "
                f"time of {time:g} cannot be solved in float64. Check the units, or reduce the "
                "contrast."
            )

    def evaluate(self, fields: Tensor) -> Tensor:
        return apply_linear_map(fields, self._advance_states, self._advance_states)

    def _advance_states(self, states: Tensor) -> Tensor:
        if should_use_cpu_solver(states.device):
            return self._cpu_stepper.advance_states(states)
        device = states.device
        return self._device_steppers.get_or_build(
            device, self._select_stepper, device
        ).advance_states(states)

    def _select_stepper(self, device: torch.device) -> CpuStepper | DeviceStepper:
        """Select a verified stepper for `device`. It computes in float64 for every input dtype."""
        # The map is its own adjoint, so its value verifies the gradient too.
        check = DeviceCheck[CpuStepper | DeviceStepper](
            type(self).__name__,
            self._cpu_stepper,
            lambda stepper, states: [stepper.advance_states(states)],
            [sample_test_rows(self.input_shape)],
        )
        build_stepper = partial(DeviceStepper, *self._stepper_arguments, device)
        return check.select_implementation(device, list_solver_candidates(device, build_stepper))
