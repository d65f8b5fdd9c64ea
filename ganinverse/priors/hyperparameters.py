"""The tuned constants of `train_prior`. A constant with no stated basis is heuristic."""

# Both objectives.
#: The default `width`.
CPU_WIDTH = 16
GPU_WIDTH = 32
#: The default `batch_size`, and the smaller one for grids on a CPU.
BATCH_SIZE = 128
CPU_GRID_BATCH_SIZE = 32
#: The default `latent_dim` is `LATENTS_PER_COMPONENT` times the number of principal components that
#: explain this fraction of the variance, clamped to the range below.
EXPLAINED_VARIANCE_FRACTION = 0.9
LATENTS_PER_COMPONENT = 2
MIN_DEFAULT_LATENT_DIM = 16
MAX_DEFAULT_LATENT_DIM = 128
#: The fraction of the time budget that is reserved for estimating the generator's error.
ERROR_ESTIMATION_TIME_FRACTION = 0.1

# Validation.
#: One validation on a CPU generates about this many field values, within the range of counts below.
VALIDATION_VALUES = 2**21
MIN_VALIDATION_SAMPLES = 16
MAX_VALIDATION_SAMPLES = 2000
#: The record gets a warning if the generator's sliced Wasserstein distance from the validation set
#: exceeds the Gaussian baseline's by more than this factor.
MAX_BASELINE_DISTANCE_RATIO = 1.25

# objective="wasserstein".
GAN_LEARNING_RATE = 1e-3
#: The critic's learning rate, as a multiple of the generator's.
CRITIC_LEARNING_RATE_FACTOR = 2
GAN_BETAS = (0.0, 0.99)
#: The default `critic_steps`.
GRID_CRITIC_STEPS = 1
VECTOR_CRITIC_STEPS = 3
#: The weight of the energy distance in the loss for vectors. In few dimensions, the critic alone
#: lets the generator collapse onto a curve.
VECTOR_ENERGY_WEIGHT = 30.0
#: The score tolerance, as a fraction of the distance between training and validation examples. The
#: validation score reaches that sampling floor within a few hundred steps, after which its minimum
#: would select blurred early weights by chance.
SCORE_TOLERANCE_FRACTION = 0.5

# The choice of a `TextureGenerator`, for objective="wasserstein" without a `latent_dim`.
MIN_TEXTURE_SIDE = 24
MIN_TEXTURE_EXAMPLE_COUNT = 64
#: The latent has at least this many cells along each side, and at most this many values.
MIN_TEXTURE_CELL_COUNT = 6
MAX_TEXTURE_LATENT_DIM = 5000
#: Of the examples' variance, above the latent's Nyquist frequency. That of two sharp phases is
#: mostly in their edges, which the network restores.
MAX_LOST_VARIANCE_FRACTION = 0.2
#: The RMS variation over the grid of the standardized examples' mean and mean square.
MAX_MOMENT_VARIATION = 0.1
#: Between entries three quarters of a side apart, and between the means or the mean squares of
#: diagonally opposite quadrants.
MAX_DISTANT_CORRELATION = 0.25

# objective="variational".
VAE_LEARNING_RATE = 3e-3
