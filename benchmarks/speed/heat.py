"""Heat flow in time, in float64, against the same discretisations in SciPy."""

import math
from functools import partial

import numpy as np
import torch
from scipy import fft

import forward_models as fm

from . import meshes
from .conduction import make_gradient_run
from .scipy_peer import FACTORIZATIONS, StiffnessSystem
from .trial import Run, Trial

DIFFUSIVITY = 0.2
STEP_COUNT = 32


def prepare_backward_heat(node_count: int, *, batch_size: int = 32) -> Trial:
    # The type-1 transform of n - 2 values takes an FFT of 2 (n - 1), which must be a fast length.
    side = fft.next_fast_len(round(node_count**0.5) - 1, real=True) + 1
    fields = np.random.default_rng(0).normal(size=(batch_size, side, side))
    axis_decay = np.exp(-DIFFUSIVITY * (np.arange(1, side - 1) / 2) ** 2)
    decay = np.outer(axis_decay, axis_decay)
    transform = partial(fft.dstn, type=1, axes=(1, 2), norm="ortho")

    def solve_with_scipy() -> tuple[np.ndarray, np.ndarray]:
        modes = decay * transform(fields[:, 1:-1, 1:-1])
        final, gradients = np.zeros((2, *fields.shape))
        final[:, 1:-1, 1:-1] = transform(modes)
        gradients[:, 1:-1, 1:-1] = transform(decay * modes)
        return final, gradients

    run = make_gradient_run(fm.BackwardHeat((side, side), diffusivity=DIFFUSIVITY), fields)
    return Trial(run, {"SciPy `dstn`": lambda: solve_with_scipy}, tolerance=1e-9)


def prepare_transient_heat(node_count: int, *, batch_size: int = 32) -> Trial:
    """Both sides factorise beforehand, and take the same two-stage implicit steps."""
    mesh = meshes.make_grid(node_count)
    rng = np.random.default_rng(0)
    shape = (mesh.side, mesh.side)
    fields = rng.normal(size=(batch_size, *shape))
    diffusivity = rng.uniform(0.005, 0.02, shape)

    def build_scipy_peer(factorize) -> Run:
        system = StiffnessSystem(mesh)
        sqrt_two = math.sqrt(2)
        stage_step = (1 - 1 / sqrt_two) / STEP_COUNT * len(mesh.cells)
        identity = system.rows == system.columns
        solve = factorize(system, identity + stage_step * (system.entry_map @ diffusivity.ravel()))

        def run_time_steps() -> np.ndarray:
            u = fields.reshape(batch_size, -1)[:, system.free_nodes].T
            final = np.zeros((batch_size, mesh.side**2))
            for _ in range(STEP_COUNT):
                u = solve((1 + sqrt_two) * solve(u) - sqrt_two * u)
            final[:, system.free_nodes] = u.T
            return final

        return run_time_steps

    model = fm.TransientHeat(shape, diffusivity=diffusivity, length=1.0, steps=STEP_COUNT)
    peers = {
        name: partial(build_scipy_peer, factorize) for name, factorize in FACTORIZATIONS.items()
    }
    return Trial(partial(model, torch.from_numpy(fields)), peers, tolerance=1e-9)
