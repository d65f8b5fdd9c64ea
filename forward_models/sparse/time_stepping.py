"""Time stepping of du/dt = -K u for a batch of initial states, with one factorization.

The scheme is the two-stage, second-order, L-stable diagonally implicit Runge-Kutta method (SDIRK2).
Both stages solve with the same matrix: for S = (I + gamma dt K)^-1 and gamma = 1 - 1/sqrt(2), a
step is u <- S ((1 + sqrt(2)) S u - sqrt(2) u). It damps the stiffest modes, which Crank-Nicolson
would leave undamped with alternating sign.
"""

import math
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from ..autodiff.adjoint import from_rows, to_rows
from .cpu.kernels import advance_group, factorize_matrix
from .cpu.solver import run_groups, select_lanes
from .cpu.workspace import allocate_workspace
from .gpu.batching import compute_chunk_size, map_chunks, to_device_rows
from .gpu.multifrontal import MultifrontalCholesky
from .system import FieldMatrix, FloatArray
from .tables import build_cpu_tables

_GAMMA = 1 - 1 / math.sqrt(2)


class CpuStepper:
    """A symmetric approximation of exp(-K), for K = ``stiffness(field)``, in `step_count` steps.

    Fixed nodes are ignored on input and zero on output.
    """

    def __init__(
        self,
        stiffness: FieldMatrix,
        field: FloatArray,
        is_fixed: NDArray[np.bool_],
        coordinates: FloatArray,
        step_count: int,
    ) -> None:
        identity = sparse.eye_array(len(is_fixed), format="csr")
        tables = build_cpu_tables(stiffness, identity, is_fixed, coordinates)
        self._layout = tables.layout
        self._step_count = step_count
        self._free_nodes = tables.order[: np.count_nonzero(~is_fixed)].copy()
        self._factor = np.empty(self._layout.panel_starts[-1])
        scaled_field = field * _GAMMA / step_count
        scratch = np.empty(len(is_fixed))
        factorize_matrix(self._layout, tables.entries, scaled_field, self._factor, scratch)

    @property
    def is_solvable(self) -> bool:
        """Whether the factorization succeeded in float64."""
        return bool(np.isfinite(self._factor[self._layout.panel_starts[0] :]).all())

    def advance_states(self, initial_states: Tensor) -> Tensor:
        """The final states for a batch of `initial_states`. A non-finite row gives NaN."""
        initial_rows = to_rows(initial_states)
        final_rows = np.zeros(initial_rows.shape)
        lanes = select_lanes(len(initial_rows), len(self._factor))
        constants = (self._layout, self._factor, self._free_nodes, self._step_count)

        def advance_groups(groups: list[slice]) -> None:
            scratch = allocate_workspace(2 * len(lanes) * len(self._free_nodes))
            for group in groups:
                advance_group(*constants, initial_rows[group], final_rows[group], scratch, lanes)

        vector_count = len(self._factor) * self._step_count
        run_groups(advance_groups, len(initial_rows), len(lanes), vector_count)
        final_rows[~np.isfinite(final_rows).all(axis=1)] = np.nan
        return from_rows(final_rows, tuple(initial_states.shape[1:]), initial_states)


class DeviceStepper:
    """The map of `CpuStepper`, computed entirely on `device`."""

    def __init__(
        self,
        stiffness: FieldMatrix,
        field: FloatArray,
        is_fixed: NDArray[np.bool_],
        coordinates: FloatArray,
        step_count: int,
        device: torch.device,
        kernels: ModuleType,
    ) -> None:
        identity = sparse.eye_array(len(is_fixed), format="csr")
        self._cholesky = MultifrontalCholesky(
            stiffness, identity, is_fixed, coordinates, device, kernels
        )
        scaled_field = torch.from_numpy(field * _GAMMA / step_count).to(device)
        self._factor = self._cholesky.factorize(self._cholesky.assemble_entries(scaled_field[None]))
        self._is_fixed = torch.tensor(is_fixed, device=device)
        self._step_count = step_count
        self._chunk_size = compute_chunk_size(device, self._cholesky.solve_working_size)

    def advance_states(self, initial_states: Tensor) -> Tensor:
        """The final states for a batch of `initial_states`. A non-finite row gives NaN."""
        rows = to_device_rows(initial_states)
        final_rows = map_chunks(
            lambda chunk: self._advance_rows(rows[chunk]), len(rows), self._chunk_size
        )
        return final_rows.reshape(initial_states.shape).to(initial_states.dtype)

    def _advance_rows(self, rows: Tensor) -> Tensor:
        # The states are the load cases of a single matrix.
        states = torch.nn.functional.pad(rows.masked_fill(self._is_fixed, 0.0), (0, 1))[None]
        for _ in range(self._step_count):
            stage = self._cholesky.solve_in_place(self._factor, states.clone())
            self._cholesky.solve_in_place(self._factor, states.lerp_(stage, 1 + math.sqrt(2)))
        final_rows = states[0, :, :-1]
        return torch.where(final_rows.isfinite().all(1, keepdim=True), final_rows, math.nan)
