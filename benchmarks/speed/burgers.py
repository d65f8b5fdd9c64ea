"""fm.Burgers against SciPy's stiff solvers, on pinned paths at 128 nodes and 256 times on [0, 50].

SciPy integrates the same dealiased sine system, path by path, with dense transforms and an exact
Jacobian. It gets the fastest pair of method and tolerance that reaches the target error. Errors
are relative to each state's largest value, against fm.Burgers at a tolerance of 1e-11, which the
tests check against the Cole-Hopf solution.
"""

import time
from functools import partial

import numpy as np
from scipy.integrate import solve_ivp

import forward_models as fm
from ganinverse.fields import pinned_paths

from .trial import Run, Trial

TARGET_ERROR = 1e-6
MODEL = fm.Burgers()
MODES = np.arange(1, len(MODEL.x) - 1)
WAVENUMBERS = MODES * np.pi / (MODEL.domain[1] - MODEL.domain[0])
DECAY = MODEL.viscosity * WAVENUMBERS**2
NODAL_BASIS = np.sin(np.outer(np.linspace(0, np.pi, len(MODEL.x)), MODES))
POINT_COUNT = 3 * len(MODES) // 2 + 1
PHASES = np.outer((np.arange(POINT_COUNT) + 0.5) * np.pi / POINT_COUNT, MODES)
TO_GRID = np.sin(PHASES)
FROM_GRID = (WAVENUMBERS * np.cos(PHASES)).T / POINT_COUNT


def compute_rate(_: float, modes: np.ndarray) -> np.ndarray:
    """The time derivative of the sine coefficients `modes`."""
    return FROM_GRID @ (TO_GRID @ modes) ** 2 - DECAY * modes


def compute_jacobian(_: float, modes: np.ndarray) -> np.ndarray:
    return (FROM_GRID * (2 * TO_GRID @ modes)) @ TO_GRID - np.diag(DECAY)


def solve_with_scipy(states: np.ndarray, method: str, rtol: float) -> np.ndarray:
    times = MODEL.times.numpy()
    options = {"t_eval": times, "jac": compute_jacobian, "rtol": rtol, "atol": 1e-4 * rtol}
    initial_modes = states @ NODAL_BASIS * 2 / (len(NODAL_BASIS) - 1)
    paths = [
        solve_ivp(compute_rate, (0, times[-1]), modes, method, **options).y
        for modes in initial_modes
    ]
    return np.stack([path.T @ NODAL_BASIS.T for path in paths])


def build_scipy_peer(states: np.ndarray) -> Run:
    """A run of SciPy with the fastest method and tolerance that reach `TARGET_ERROR`."""
    exact = fm.Burgers(tolerance=1e-11)(states).numpy()
    # The path that decays furthest has the largest relative error.
    worst_index = [abs(exact[:, -1]).max(-1).argmin()]
    candidates = []
    for method in ("LSODA", "BDF", "Radau"):
        for rtol in (1e-5, 1e-6, 3e-7, 1e-7, 3e-8, 1e-8, 1e-9):
            start_time = time.process_time()
            errors = abs(solve_with_scipy(states[worst_index], method, rtol) - exact[worst_index])
            if (errors.max(-1) <= TARGET_ERROR * abs(exact[worst_index]).max(-1)).all():
                candidates.append((time.process_time() - start_time, method, rtol))
                break
    return partial(solve_with_scipy, states, *min(candidates)[1:])


def prepare_paths(batch_size: int) -> Trial:
    states = pinned_paths(batch_size, seed=0).double().numpy()
    peers = {"SciPy `solve_ivp`": partial(build_scipy_peer, states)}
    return Trial(partial(MODEL, states), peers, tolerance=2 * TARGET_ERROR)
