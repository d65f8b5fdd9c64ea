"""Tuned constants of the refinement of draws. A constant with no stated basis is heuristic."""

# Randomized maximum likelihood

#: Draws fit, and are not updated, up to this misfit or the sampling limit if larger. The residual
#: then has at most a fifth more variance than the noise.
FITTING_MISFIT = 1.1
#: L-BFGS iterations in a round.
UPDATE_ITERATION_COUNT = 60
#: Rounds are added while the draws do not fit. The aquifer's draws gain little after the third.
MAX_ROUND_COUNT = 3
#: L-BFGS stops earlier if no draw's next step gains this many nats.
UPDATE_TOLERANCE = 0.01

# The sparse departure

#: Its correlation length in pixels, and the relative std of its white part, which lets it have a
#: sharp edge.
DEPARTURE_CORRELATION_LENGTH = 2.0
DEPARTURE_WHITE_STD = 0.5
#: The reweighting iterations that find its support.
REWEIGHTING_COUNT = 4
#: The support ends where the prior std falls below this fraction of its maximum.
SUPPORT_FRACTION = 0.1
#: The final prior std over the local RMS of the MAP departure, which is biased towards zero.
DEPARTURE_STD_FACTOR = 1.5

# The elliptical inclusion

#: In pixels. A smaller feature has so few pixels that the sparse departure resolves each of them.
MIN_INCLUSION_RADIUS = 2.0
#: The prior stds of the logarithms of the radius and of the edge's width, and of the two entries of
#: the ellipse's log-metric.
LOG_RADIUS_STD = 0.5
LOG_EDGE_WIDTH_STD = 1.0
ANISOTROPY_STD = 0.3
#: The median scale of the logistic edge, in pixels.
EDGE_WIDTH = 0.1
#: A central difference moves the edge by about this many pixels, so that it crosses some of them.
DIFFERENCE_STEP_PIXELS = 0.4
#: The limit on residual evaluations of one least-squares fit.
MAX_FIT_EVALUATIONS = 15
#: The iterations of the chord method for each draw.
CHORD_ITERATION_COUNT = 4
#: How often the background is sampled again, from the measurement without the inclusion's effect.
ALTERNATION_COUNT = 3
