"""The tuned constants of the generator error, each with its basis.

"Heuristic" means that no derivation or measurement of the value is on record. The method is
described in docs/methods.md.
"""

# The model

#: The maximum number of a displacement's knots along each axis. Heuristic.
MAX_KNOT_COUNT = 8
#: Below that maximum, an axis has one knot for this many pixels. Heuristic.
PIXELS_PER_KNOT = 4
#: A displacement's std is at most the knot spacing over this, so that the grid seldom folds.
MIN_KNOT_SPACING_RATIO = 4
#: The sides, in pixels, of the windows whose variance detects edges and texture. Heuristic. A saved
#: prior has one weight for each, so this is part of the file format.
VARIANCE_WINDOW_SIZES = (3, 7)

# Projection of examples onto the generator's range

#: The number of field values in the projected examples, on a CPU. It bounds the run time.
MAX_PROJECTED_VALUES = 2**18
#: The number of field values in the prior draws that are ranked as starts, on a CPU. It bounds the
#: run time.
MAX_CANDIDATE_VALUES = 2**22
#: The maximum number of L-BFGS starts for each example. Heuristic.
START_COUNT = 8
#: The iteration limit and the tolerance of each L-BFGS run. Heuristic.
PROJECTION_ITERATIONS = 60
PROJECTION_TOLERANCE = 0.01
#: A projection is restarted if its MSE exceeds this multiple of the lower quartile's, which is 3
#: times the RMS error. Heuristic.
RESTART_ERROR_RATIO = 9
#: A residual's entries are correlated, so it counts as at most this many independent values for
#: each latent. Heuristic.
EFFECTIVE_VALUES_PER_LATENT = 8
#: Added to a projection's MSE, in standardized units, to keep its logarithm finite. Heuristic.
MIN_PROJECTION_MSE = 1e-4
#: The fractions of the remaining time for the projection without a displacement, and for each
#: later one. Heuristic.
INITIAL_PROJECTION_TIME_FRACTION = 0.2
FINAL_PROJECTION_TIME_FRACTION = 0.6

# Estimation

#: Fitting z to a whole example removes the error along the generator's tangent space, so the error
#: is inflated until this fraction of the validation residuals lies in its central interval.
COVERAGE_LEVEL = 0.9
#: The fraction of entries that this cross-validation hides, in a third of the examples but in at
#: least this many. Heuristic.
HIDDEN_FRACTION = 0.25
MIN_CROSS_VALIDATION_COUNT = 32
#: Binds where the latent can fit any example, so that the error itself is negligible. Heuristic.
MAX_INFLATION = 2.0
#: The least factor if the cross-validation runs out of time. It is that of digits and sandstone.
TIMEOUT_INFLATION = 1.4
#: The maximum rank of the local error's factor. It bounds the run time and the file size.
MAX_RANK = 256
#: An entry's mean error is zero unless its squared t statistic exceeds this: two standard errors.
MEAN_SHRINKAGE_THRESHOLD = 4
#: The pooled diagonal variance has the weight of this many examples in each entry's. Heuristic.
VARIANCE_PRIOR_COUNT = 30
#: As fractions of an entry's range, the distances within which a generated value is near a bound
#: and an example's value is on it. Heuristic.
NEAR_BOUND_FRACTION = 0.1
ON_BOUND_FRACTION = 0.01

# Marginalization in the likelihood

#: An error with at most this many coefficients is sampled, unless the model is linear in it.
#: Heuristic.
MAX_SAMPLED_COEFFICIENTS = 128
#: The model counts as linear if the noise plus the linearization error has less than this variance
#: in every direction, in units of the noise. Heuristic.
MAX_LINEAR_RESIDUAL_VARIANCE = 1.2
#: A pixelwise fit that differs from the generated field by this fraction of the examples' range
#: counts as an outlier of the error. Heuristic.
OUTLIER_RANGE_FRACTION = 0.25
#: The successive ranks of the dense part of the marginal covariance. The last bounds its cost.
MARGINAL_RANKS = (128, 384, 1024)
#: The number of random errors that are held out to estimate the variance outside that part.
#: Heuristic.
VALIDATION_PROBE_COUNT = 16
#: The rank grows while the error outside it exceeds this fraction of the noise variance. Heuristic.
MAX_EXCLUDED_VARIANCE = 0.03
#: A direction whose variance is at most this multiple of the isotropic one is dropped: it changes
#: the variance by 1%, and would cost time in every gradient.
MIN_VARIANCE_RATIO = 1.01
#: The likelihood uses float32 along directions with less variance than this, in units of the noise.
#: Its rounding error is then about 0.01 nats.
MAX_FLOAT32_VARIANCE = 2000
#: The step of a finite difference, in standard deviations of the examples. Heuristic.
FINITE_DIFFERENCE_STEP = 0.02

# Sampling the error given z and y

#: Iterations that refit a field to the measurement after clamping it to the bounds. Heuristic.
CLAMPED_FIT_ITERATIONS = 60
#: Draws are updated with the model's gradient if linearization leaves a misfit in this range. Above
#: it the chains have used too little of the measurement for a local update. Heuristic.
UPDATED_MISFIT_RANGE = (1.2, 5.0)
#: That update's L-BFGS iterations in its first round. Heuristic.
ERROR_UPDATE_ITERATIONS = 25
#: The saturation shift is full within this many error stds of a bound, and zero from twice that.
#: Heuristic.
SATURATION_RADIUS = 1.0
#: An entry is out of range if its mean passes a bound by both this many of its stds and this
#: fraction of its range. Heuristic.
OUT_OF_RANGE_STD_COUNT = 4
OUT_OF_RANGE_FRACTION = 0.02
#: The fraction of entries that may be out of range, since the true error has heavier tails than
#: its model. The value is heuristic.
MAX_OUT_OF_RANGE_ENTRY_FRACTION = 0.005
