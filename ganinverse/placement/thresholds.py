"""Tuned constants of sensor placement, each with its basis."""

#: The objective is the variance along at most this many principal directions of the fields.
#: Heuristic.
MAX_COMPONENT_COUNT = 256
#: The most readings that can be selected, which bounds the size of the Cholesky factorizations.
MAX_READING_COUNT = 4096
#: The default number of simulated fields, unless the readings need more. Heuristic.
DEFAULT_FIELD_COUNT = 4000
#: With fewer fields for each selected reading, the selection would overfit them.
MIN_FIELDS_PER_READING = 4
#: One in this many fields is left out of the search, and measures the error.
VALIDATION_STRIDE = 10
#: Sweeps in which each selected candidate is exchanged for the best other one. Heuristic.
EXCHANGE_SWEEP_COUNT = 3

# Nearest-neighbour refinement

#: The most single readings that are refined. Few simulated fields match more readings than this.
MAX_REFINED_COUNT = 64
#: Refinement is tried unless the nearest-neighbour estimate's error is this multiple of the linear
#: estimate's, which indicates that the simulated fields are too sparse. Heuristic.
MAX_ERROR_RATIO = 1.05
#: The measurements over which the expected error is estimated. Heuristic.
TRIAL_COUNT = 1024
#: Posterior draws for each such measurement. Heuristic.
DRAW_COUNT = 16
#: A posterior's support is this many simulated fields with the highest likelihood. Heuristic.
NEIGHBOR_COUNT = 96
#: Each exchange considers at most this many random candidates, to bound its time.
MAX_CANDIDATE_COUNT = 1024
#: A refinement must reduce the mean squared error by this many standard errors.
MIN_Z_SCORE = 2
