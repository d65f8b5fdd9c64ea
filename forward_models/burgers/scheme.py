"""The settings and the adaptivity constants that the CPU and device solvers share.

Both integrate a sine series by the fourth-order exponential Runge-Kutta method of Cox and Matthews
(ETDRK4), in units where the interval is [0, pi] and the viscosity is 1. Step doubling estimates the
local error. The number of modes grows if the truncation error is too large, and shrinks as the
highest modes decay. The constants are heuristic, except where a comment gives a basis.
"""

from typing import NamedTuple

from ..sparse.system import FloatArray

# The next step is STEP_SAFETY_FACTOR * error^ERROR_EXPONENT times the last, within these limits.
# The local error of a fourth-order method is of order 5.
STEP_SAFETY_FACTOR = 0.85
ERROR_EXPONENT = -0.2
MIN_STEP_FACTOR = 0.2
MAX_STEP_FACTOR = 4.0
# Step sizes are rounded down to powers of 2^(1 / STEPS_PER_OCTAVE). Nearby states then take the
# same steps, so the discrete adjoint is the exact derivative.
STEPS_PER_OCTAVE = 4

# Errors are relative to the current state, but at least to this fraction of the initial state's
# L1 norm, below which rounding error dominates.
MIN_RELATIVE_SCALE = 1e-9
# As fractions of the tolerance: the truncation error of one step above which modes are added, and
# the summed amplitude below which the highest modes are dropped.
TRUNCATION_FRACTION = 0.1
NEGLIGIBLE_FRACTION = 1e-3
# When modes are added, their count n becomes n + n // MODE_GROWTH_DIVISOR + MIN_ADDED_MODES.
MODE_GROWTH_DIVISOR = 4
MIN_ADDED_MODES = 4


class SolverSettings(NamedTuple):
    """The dimensionless problem. `Burgers` documents `tolerance`, `max_modes` and `max_steps`.

    Attributes:
        times: The output times.
        sines: ``(2 (nodes - 1), nodes)``; row i holds sin((i + 1) x) at the nodes. Higher modes
            alias to these rows periodically.
    """

    times: FloatArray
    sines: FloatArray
    tolerance: float
    max_modes: int
    max_steps: int
