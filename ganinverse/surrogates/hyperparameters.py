"""The tuned constants of `train_surrogate`. A constant with no stated basis is heuristic."""

# Both objectives.
#: The default `batch_size`, and the one with `gridded`.
BATCH_SIZE = 256
GRIDDED_BATCH_SIZE = 64
ADAM_BETAS = (0.5, 0.99)
#: The validation score uses this many draws for each pair. Its standard error is estimated from at
#: most `VALIDATION_GROUP_COUNT` groups of pairs.
VALIDATION_DRAW_COUNT = 16
VALIDATION_GROUP_COUNT = 20

# objective="scored".
SCORED_LEARNING_RATE = 2e-3
SCORED_CRITIC_STEPS = 1
#: Draws for each pair in the proper score, and the weight of the published loss beside that score.
SCORED_DRAW_COUNT = 4
ADVERSARIAL_WEIGHT = 0.02
#: The default `width` with `gridded`. Otherwise it is twice the larger of the numbers of latents
#: and of inputs, clamped to the range below.
GRIDDED_WIDTH = 32
MIN_DENSE_WIDTH = 64
MAX_DENSE_WIDTH = 256
#: The default `latent_dim` explains this fraction of the residuals' variance, up to a maximum.
EXPLAINED_VARIANCE_FRACTION = 0.999
MAX_DEFAULT_LATENT_DIM = 512
#: The fraction of the time budget after which the Gaussian process's hyperparameter search stops.
TREND_TIME_FRACTION = 0.25
#: Unless `steps` is given, training runs for `MAX_EPOCHS` but at least `MIN_STEPS`, and may stop
#: early after `EARLY_STOPPING_STEPS`.
MAX_EPOCHS = 150
MIN_STEPS = 500
EARLY_STOPPING_STEPS = 1000

# objective="paper", which follows Yang and Perdikaris (2019). docs/surrogates.md lists the
# differences, of which the learning rate is one.
PAPER_LEARNING_RATE = 1e-3
PAPER_CRITIC_STEPS = 3
PAPER_WIDTH = 100
PAPER_MAX_LATENT_DIM = 32
PAPER_STEPS = 20_000
