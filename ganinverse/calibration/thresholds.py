"""The tuned constants of calibration, each with its basis."""

#: The fewest usable cases. Heuristic.
MIN_CASE_COUNT = 4
#: Cases per call of a sampler, without a checkpoint file. Each batch has one seed, so this
#: value determines seeded results. Heuristic.
CASE_BATCH_SIZE = 16
#: The bins of the rank histogram. The levels of the coverage curves are its inner bin edges.
RANK_BIN_COUNT = 20
#: The level of the central interval whose coverage is reported.
NOMINAL_COVERAGE = 0.9
#: The coverage that counts as nominal. Heuristic.
MIN_COVERAGE = 0.85
MAX_COVERAGE = 0.95
#: The significance level of the two-sided Kolmogorov-Smirnov test of the TARP curve.
TARP_SIGNIFICANCE = 0.05
#: A deviation of the TARP curve that passes for any number of cases. Heuristic.
MIN_TARP_LIMIT = 0.1
#: The significance level of the binomial test of whole-field coverage against MIN_COVERAGE.
#: Heuristic.
UNDERCOVERAGE_SIGNIFICANCE = 0.001
