"""Tuned constants of the conditioner and of the checks, each with its basis.

Those of the network's training are in `hyperparameters`.
"""

# Training data

#: The fewest usable pairs that `train_amortized` accepts. Heuristic.
MIN_PAIR_COUNT = 32
#: The linear estimator is fitted on as many pairs as hold this many values, to bound its memory.
MAX_FIT_VALUES = 2**25
#: Bounds on that number of pairs. Heuristic.
MIN_FIT_PAIR_COUNT = 256
MAX_FIT_PAIR_COUNT = 20_000

# Conditioner

#: A grid gets convolutional networks if its sides are at least this long. Heuristic.
MIN_SHORT_SIDE = 6
MIN_LONG_SIDE = 9
#: The most measurement planes on the field's grid that are passed as feature maps. Heuristic.
MAX_FEATURE_MAP_COUNT = 16
#: Network inputs x become s asinh(x / s) with this s, in units of their RMS. Heuristic.
SOFT_CLIP_SCALE = 4

# Linear estimator

#: Bounds on the number of principal components of a measurement. Heuristic.
MIN_RANK = 32
MAX_RANK = 512
#: The lowest rank whose validation error is within this factor of the minimum is used. Heuristic.
RANK_ERROR_RATIO = 1.002
#: A measurement with at most this many readings is also embedded reading by reading. Heuristic.
MAX_EMBEDDED_READING_COUNT = 64
#: Conjugate-gradient iterations that impute missing readings. They need not converge, since the
#: network is trained on their result.
IMPUTATION_ITERATION_COUNT = 12

# Warp of heavy-tailed readings

#: A reading is heavy-tailed if its std exceeds this multiple of the std that its inner quantile
#: range implies. The ratio is 1 for a normal distribution, 1.3 for a Laplace or an exponential
#: one, and 1.9 for exp(N(0, 1)).
HEAVY_TAIL_RATIO = 1.5
#: The same for the outer range. Above it, standardization hides the differences of most values.
EXTREME_TAIL_RATIO = 2.5
#: A warp is used if it multiplies the validation error by less than this. Heuristic.
WARP_ERROR_RATIO = 0.95
#: With extreme tails a tie suffices: the network needs the warp even if a linear map cannot use it.
EXTREME_WARP_ERROR_RATIO = 1.02

# Out-of-distribution detection

#: The distance from the training data is the mean over this many nearest neighbours. Heuristic.
DISTANCE_NEIGHBOR_COUNT = 3
#: The detector stores at most this many values of training components, to bound the file's size.
MAX_STORED_COMPONENT_VALUES = 2**18
#: One in this many in-distribution values exceeds a limit that is extrapolated from the tail.
TAIL_RETURN_PERIOD = 1000
#: Such a limit is raised by this factor. Heuristic.
TAIL_LIMIT_MARGIN = 1.02
#: The neighbours from which a linear estimate is reconstructed. Heuristic.
RECONSTRUCTION_NEIGHBOR_COUNT = 16
#: They are searched among at most this many training examples, to bound the time.
MAX_REFERENCE_COUNT = 2048
#: The reconstruction's ridge penalty, relative to the neighbours' mean squared radius. Heuristic.
RECONSTRUCTION_RIDGE = 0.01
#: The fraction of in-distribution measurements whose reconstruction error exceeds its limit.
RECONSTRUCTION_SIGNIFICANCE_LEVEL = 0.01

# Validation. These bound its time and memory.

#: The validation fields hold at most this many values, times the device's capacity factor.
MAX_VALIDATION_VALUES = 2**19
#: Draws for each validation pair, from convolutional and from dense networks.
CONVOLUTIONAL_DRAW_COUNT = 3
DENSE_DRAW_COUNT = 16
#: The most forward solves for the validation misfit.
MAX_VALIDATION_SOLVE_COUNT = 256
#: The most factorizations of a correlated noise, of which each missing-data pattern needs one.
MAX_FACTORIZATION_COUNT = 16

# Refinement by the forward model

#: A regression network, whose spread is only rounding error, is not refined.
MIN_REFINABLE_SPREAD_RATIO = 0.01
#: The update's prior has the network's std, so this inflation restores a Gaussian's variance. It
#: applies where none was fitted on validation cases.
DEFAULT_UPDATE_INFLATION = 2**0.5
MAX_UPDATE_INFLATION = 3.0
#: That fit has at most this fraction of the time limit, and one case for this many training steps,
#: within the two bounds. Heuristic.
UPDATE_VALIDATION_TIME_FRACTION = 0.04
STEPS_PER_UPDATE_VALIDATION_CASE = 32
MIN_UPDATE_VALIDATION_CASES = 8
MAX_UPDATE_VALIDATION_CASES = 32
UPDATE_VALIDATION_DRAW_COUNT = 4
#: In pixels. On the microstructure 1 is 3% better than 2, and on the aquifer 3% worse.
UPDATE_CORRELATION_LENGTH = 1.5
#: L-BFGS iterations for the draws' mean, and then for each draw, which starts from its
#: result. On the microstructure the error is within 1% of that of 60 for each draw.
MEAN_ITERATION_COUNT = 120
DRAW_ITERATION_COUNT = 25
#: The draws whose mean and std set the update's prior.
PILOT_DRAW_COUNT = 32
