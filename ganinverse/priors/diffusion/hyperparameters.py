"""The constants of the diffusion prior. Noise levels are in standard deviations of the examples."""

# Training. Chosen from four short runs on sandstone patches, on a CPU.
CPU_GRID_BATCH_SIZE = 16
LEARNING_RATE = 8e-3
#: The fit of the linear denoiser reads at most this many values, plus `MIN_FIT_COUNT` examples.
FIT_VALUES = 2**22
MIN_FIT_COUNT = 64
#: One validation on a CPU denoises about this many values, within the range of counts below.
VALIDATION_VALUES = 2**19
MIN_VALIDATION_COUNT = 32
MAX_VALIDATION_COUNT = 2048

# The range of noise levels.
MIN_NOISE_LEVEL = 0.01
#: The largest level of training, over the examples' largest std along a basis vector.
MAX_NOISE_FACTOR = 3.0
#: That level is at least this, so that sampling starts where the noise hides any separate modes.
MIN_RANGE_END = 15.0
#: The number of levels, evenly spaced in the logarithm, at which the error is measured.
LEVEL_COUNT = 16

# Sampling. Heuristic.
#: Sampling starts from a Gaussian approximation at this fraction of the largest level.
INITIAL_LEVEL_FRACTION = 0.3
#: The weight of a schedule's spacing in the log level. The rest is spaced evenly in the square root
#: of the denoiser's RMS error, so that few steps fall where a two-phase field no longer changes.
LOG_SPACING_WEIGHT = 0.25
#: The steps of the probability-flow ODE that maps a latent to a field.
FLOW_STEP_COUNT = 32
#: Examples with at most this many distinct values are categorical.
MAX_CLASS_COUNT = 8
#: Their error's spectrum falls at most as this power of the level. Against no such limit, it cuts
#: the error on sandstone CT about fivefold, and raises that on conduction by 3%.
CATEGORICAL_DECAY_EXPONENT = 0.5
