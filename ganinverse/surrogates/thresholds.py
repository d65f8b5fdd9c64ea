"""Tuned constants of a surrogate's preprocessing and warnings, and of the discrepancy model.

Those of the networks' training are in `hyperparameters`.
"""

# Standardization and warnings

#: More input columns than this are reduced to this many principal components. Heuristic.
MAX_FEATURE_COUNT = 128
#: An input column with at most this many distinct values counts as discrete. Heuristic.
MAX_LEVEL_COUNT = 5
#: An input lies between the levels if it is this fraction of the range from the nearest. Heuristic.
LEVEL_TOLERANCE = 0.02

# Gaussian process. The counts bound its time and memory.

INDUCING_POINT_COUNT = 256
#: The hyperparameter search uses at most this many rows and output columns.
MAX_SEARCH_ROW_COUNT = 800
MAX_SEARCH_OUTPUT_COUNT = 32
#: The final fit uses at most this many rows, and this many output values.
MAX_FIT_ROW_COUNT = 20_000
MAX_FIT_VALUES = 2**23
#: With more features than this, all share one length scale.
MAX_LENGTH_SCALE_COUNT = 8
#: Steps of the coordinate search over log hyperparameters. A warm start uses only the last one.
#: Heuristic.
SEARCH_STEP_SIZES = (1.4, 0.7)
#: The search keeps the absolute value of each log hyperparameter below this. Heuristic.
MAX_LOG_HYPERPARAMETER = 7
#: A search step must raise the log evidence of an output column by this much. Heuristic.
MIN_LOG_EVIDENCE_GAIN = 0.1
#: Alternations between the fit of the mean and that of the log variance. Heuristic.
ALTERNATION_COUNT = 2
#: Fisher scoring steps in each fit of the log variance. Heuristic.
FISHER_SCORING_STEP_COUNT = 3
#: The largest such step in the log variance, so that outliers do not dominate. Heuristic.
MAX_FISHER_SCORING_STEP = 8
#: The residual variance is multiplied by 1 + this x hyperparameters / rows. Heuristic.
OPTIMISM_PER_HYPERPARAMETER = 3
#: Lower bounds for standardized outputs, which keep logarithms and divisions finite.
MIN_VARIANCE = 1e-14
MIN_RESIDUAL_RMS = 1e-3

# Discrepancy model

#: The fewest fields that both models must solve. Heuristic.
MIN_FIELD_COUNT = 50
#: The surrogate predicts the coefficients of at most this many principal directions. Heuristic.
PREDICTED_MODE_COUNT = 48
#: The maximum rank of the remaining error's covariance. Heuristic.
ERROR_MODE_COUNT = 256
#: The correction is the mean over this many antithetic pairs of latents. Saved files depend on it.
LATENT_PAIR_COUNT = 2
#: The fraction of `minutes` that is reserved for fitting the remaining error. Heuristic.
ERROR_FIT_TIME_FRACTION = 0.1
#: Each reading's independent error variance is shrunk this far towards their mean. Heuristic.
VARIANCE_SHRINKAGE = 0.1
