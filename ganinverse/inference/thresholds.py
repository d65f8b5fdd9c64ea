"""The tuned constants of `sample_posterior`, each with its basis.

"Heuristic" marks a value that no derivation or recorded measurement fixes.
"""

# Chain counts

#: Heuristic.
CPU_CHAIN_COUNT = 16
#: A GPU evaluates a batch with this many field values in about the time of one chain.
GPU_SATURATION_VALUES = 2**18
#: Heuristic bounds on the default chain count on a GPU.
MIN_GPU_CHAIN_COUNT = 32
MAX_GPU_CHAIN_COUNT = 256
#: With more ranks than this, the chain count grows, so that each rank's batch keeps its size.
MAX_SHARING_RANKS = 4
#: The most measurements whose chains are evaluated in one batch. Heuristic.
MAX_BATCHED_MEASUREMENTS = 16

# Pyro's defaults, which are small because it runs one chain after another. Heuristic.

PYRO_CHAIN_COUNT = 4
PYRO_DRAW_COUNT = 500
PYRO_WARMUP_COUNT = 300

# Evaluation limits for `CPU_CHAIN_COUNT` chains. The cost of an evaluation grows with the field's
# size, so each limit is a number of field values, with bounds. Heuristic.

DEFAULT_WORK_VALUES = 2**29
MIN_DEFAULT_EVALUATIONS = 500_000
MAX_DEFAULT_EVALUATIONS = 2_000_000
#: The limit up to which a run continues past the requested ESS.
EXTRA_WORK_VALUES = 2**25
MAX_EXTRA_EVALUATIONS = 400_000

# Draws that a run of open length stores

#: For one measurement: the larger of these two. Heuristic.
STORED_DRAWS = 2**14
STORED_DRAWS_PER_CHAIN = 128
#: For all measurements: 512 MiB of float64.
MAX_STORED_LATENT_VALUES = 2**26
#: One measurement gets at most this reciprocal fraction of that memory. Heuristic.
MIN_STORAGE_DIVISOR = 8
#: Overrides the memory limits: thinning halves the buffer, and the rest must still reach `ess`.
STORED_DRAWS_PER_ESS = 5
#: The fewest draws that each chain's buffer holds. Heuristic.
MIN_BUFFER_CAPACITY = 16

# Division of one measurement's time limit. Heuristic, unless a cost is stated.

#: For the multi-start optimization.
START_SEARCH_TIME_FRACTION = 1 / 5
#: After the chains: for the MAP estimate, and for that and the baseline's evidence together.
MAP_TIME_FRACTION = 1 / 50
BASELINE_TIME_FRACTION = 1 / 15
#: The time reserved after the chains is this fraction plus the costs below, up to the maximum.
MIN_RESERVED_TIME_FRACTION = 0.1
MAX_RESERVED_TIME_FRACTION = 0.6
POSTPROCESSING_SECONDS = 1.5
#: The approximate cost of R-hat and ESS for one latent coordinate.
DIAGNOSTIC_SECONDS = 0.004
#: About the number of draws that reaches the minimum ESS. Each needs a field.
EXPECTED_FIELD_COUNT = 2000
#: Chains that get a departure are thinned to this many draws in total.
MAX_DEPARTURE_DRAW_COUNT = 512
#: The most fields that are timed to estimate that cost.
MAX_TIMED_FIELDS = 128

# The MAP estimate, by L-BFGS. Heuristic.

MAP_ITERATIONS = 200
#: In nats.
MAP_TOLERANCE = 1e-7

# Monitored principal components of the fields. Heuristic.

MONITORED_COMPONENT_COUNT = 8
#: They are fitted to the minimum plus at most the extra count of draws, within the value limit.
MIN_PCA_DRAWS = 16
MAX_EXTRA_PCA_DRAWS = 512
MAX_PCA_VALUES = 2**21

# The stopping rule. Heuristic.

#: The ESS that a run aims at while it is within `SamplerConfig.extra_evaluation_limit`.
MAX_ESS_TARGET = 3200
#: The largest fraction of the budget that goes to an ESS above the requested one.
MAX_EXTRA_BUDGET_FRACTION = 0.5
#: Discounts the ESS that is extrapolated linearly in the evaluation count.
ESS_EXTRAPOLATION_FACTOR = 0.7
#: The cost of a cheap evaluation in a batch of chains, relative to one in a batch of particles.
SMALL_BATCH_COST_FACTOR = 4

# Split HMC about the Laplace approximation. Heuristic.

#: The chain count is the stored draws over this length, within the two bounds.
SPLIT_HMC_CHAIN_LENGTH = 64
MIN_SPLIT_HMC_CHAINS = 16
MAX_SPLIT_HMC_CHAINS = 256
#: The default budget is divided by this many evaluations a draw. A transition costs at most 5.
SPLIT_HMC_EVALUATIONS_PER_DRAW = 8
#: R-hat needs this many draws of each chain.
MIN_SPLIT_HMC_DRAWS = 4

# HMC and NUTS. Heuristic.

WARMUP_ITERATIONS = 150
#: Warm-up ends at this fraction of the budget that remained at its start.
MAX_WARMUP_BUDGET_FRACTION = 0.5
#: The transitions before the first convergence check. The total then grows by the ratio of the
#: target ESS to the current one, within the two bounds.
FIRST_BLOCK_LENGTH = 64
MIN_BLOCK_GROWTH = 1.15
MAX_BLOCK_GROWTH = 1.6
#: After this fraction of the default budget, chains too slow for the rest of it yield to SMC.
PILOT_BUDGET_FRACTION = 0.12
#: After this fraction, slow chains are no longer abandoned.
MAX_RESTART_BUDGET_FRACTION = 0.5
#: A higher divergence rate restarts the chains with a smaller step size. It is below the 1% at
#: which the convergence check fails.
MAX_DIVERGENCE_RATE = 0.007
RESTART_STEP_SIZE_FACTOR = 0.6
#: Mode jumps need a remaining budget of this fraction of the used one.
MIN_MODE_JUMP_BUDGET_RATIO = 0.25
#: With an unknown noise level, more divergences than this indicate a funnel.
MAX_FUNNEL_DIVERGENCES = 2

# Tempered SMC. Sizes are particles for each island. Heuristic.

#: The first population's size assumes this cost, within the two bounds.
EVALUATIONS_PER_PARTICLE = 3000
MIN_ISLAND_SIZE = 16
MAX_FIRST_ISLAND_SIZE = 96
#: A later population aims at this multiple of the target ESS.
ESS_OVERSHOOT_FACTOR = 1.2
#: Its size is between these multiples of all earlier sizes, and at least `MIN_LATER_ISLAND_SIZE`,
#: as far as storage and `USABLE_BUDGET_FRACTION` of the remaining budget allow.
MIN_POPULATION_GROWTH = 0.4
MAX_POPULATION_GROWTH = 3
MIN_LATER_ISLAND_SIZE = 32
USABLE_BUDGET_FRACTION = 0.85
#: The storage limit always allows this size.
MIN_STORABLE_ISLAND_SIZE = 64
#: The cost of reaching the posterior, over that of the transitions whose draws are stored.
TEMPERING_COST_RATIO = 3
