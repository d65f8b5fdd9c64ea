"""The tuned constants of the diffusion sampler. A constant with no stated basis is heuristic."""

# Draws

CPU_DRAW_COUNT = 64
GPU_DRAW_COUNT = 256
#: The draws of the first schedule, which serves only as a comparison, and the fewest of any other.
MIN_DRAW_COUNT = 32
#: A chunk of draws takes about the memory of a network's pass on this many times as many fields.
CHUNK_MEMORY_FACTOR = 2

# Schedules. Each has twice the steps and twice the iterations of the one before.

FIRST_STEP_COUNT = 12
FIRST_ITERATION_COUNT = 20
#: The number of schedules that may run if the caller gives neither `budget` nor `minutes`.
DEFAULT_SCHEDULE_COUNT = 3

# One step

#: The Langevin step size over the squared noise level. A Gaussian's dynamics are stable below 2.
LANGEVIN_STEP = 0.8
#: L-BFGS ends when no draw's predicted gain exceeds this many nats.
TOLERANCE = 1e-2
#: The last step has this multiple of the iterations, since no later step corrects it.
FINAL_ITERATION_FACTOR = 2
#: The Langevin step size of an unknown noise level, over its posterior variance.
NOISE_LATENT_RATE = 0.5

# Checks

#: The simulated cases of the self-calibration hold this many values, within the range below.
SIMULATED_VALUES = 2**13
MIN_SIMULATED_CASES = 16
MAX_SIMULATED_CASES = 512
#: The self-calibration fails if its spread ratio is too low by this many standard errors.
SPREAD_STANDARD_ERRORS = 2.0
#: The largest shift of the mean between two schedules, in posterior standard deviations.
MAX_MEAN_SHIFT = 0.35
#: The largest ratio of two schedules' standard deviations.
MAX_STD_RATIO = 1.1
#: Both figures are this quantile of their bootstrap distribution, which discounts sampling error.
BOOTSTRAP_QUANTILE = 0.05
BOOTSTRAP_COUNT = 400
#: The largest fraction of the draws that may fit the measurement much worse than the others.
MAX_OUTLIER_FRACTION = 0.1
#: Two clusters are separate modes if they explain this fraction of the variance along a principal
#: direction of the draws. For a Gaussian it is 0.64, and for a uniform distribution 0.75.
MIN_CLUSTER_SEPARATION = 0.9
#: The number of principal directions that are tested for modes.
MODE_DIRECTION_COUNT = 3
#: The largest variance between modes, as a fraction of the prior's total variance, or of a
#: vector entry's.
MAX_MODE_VARIANCE = 0.02
#: The largest ratio of the draws' denoising error to that of the worst validation example.
MAX_ERROR_RATIO = 1.25
#: That test skips the noise levels with a smaller RMS error, where a ratio means little.
MIN_TESTED_ERROR = 0.05
