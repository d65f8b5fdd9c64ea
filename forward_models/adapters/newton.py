"""Damped Newton iteration that returns its last factorization, for the adjoint solve."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from ..sparse.system import FloatArray

_DAMPING_FACTORS = 0.5 ** np.arange(30)


def solve_newton(
    residual_fn: Callable[[FloatArray], FloatArray],
    jacobian_fn: Callable[[FloatArray], sparse.csc_array],
    initial_guess: FloatArray,
    *,
    is_linear: bool,
    tolerance: float,
    max_iterations: int,
) -> tuple[FloatArray, SuperLU] | None:
    """Return a root of `residual_fn` and the Jacobian's LU factors, or None on failure.

    The line search and the convergence test use the maximum norm of the Newton step, which, unlike
    the residual's norm, does not depend on the units of the equations. If `is_linear`, the Jacobian
    is factorized once; the second step should vanish, and otherwise reveals a singular matrix.
    """
    solution = initial_guess
    residual = residual_fn(initial_guess)
    factors = None
    min_solution_norm = tolerance * _compute_max_norm(initial_guess)
    for _ in range(max_iterations + 1):
        if factors is None or not is_linear:
            try:
                # Finite-element patterns are symmetric, which this ordering exploits.
                factors = splu(
                    jacobian_fn(solution), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.01
                )
            except RuntimeError:  # SuperLU found the matrix exactly singular.
                return None
        step = factors.solve(residual)
        step_norm = _compute_max_norm(step)
        if not np.isfinite(step_norm):
            return None
        # The lower bound lets the iteration stop at a root of zero.
        if step_norm <= tolerance * max(_compute_max_norm(solution), min_solution_norm):
            return solution - step, factors
        for damping in _DAMPING_FACTORS[:1] if is_linear else _DAMPING_FACTORS:
            residual = residual_fn(solution - damping * step)
            if _compute_max_norm(factors.solve(residual)) <= (1 - damping / 4) * step_norm:
                break
        else:
            return None
        solution = solution - damping * step
    return None


def _compute_max_norm(values: FloatArray) -> float:
    return float(np.abs(values).max())
