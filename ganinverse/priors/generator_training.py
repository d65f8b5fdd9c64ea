"""Train a generator, as a WGAN-GP or as the decoder of a variational autoencoder."""

from functools import partial

import torch
from torch import Tensor, nn

from ..linalg.pca import compute_leading_directions, compute_principal_components
from ..networks.critics import build_critic
from ..networks.encoders import GridEncoder
from ..networks.generators import build_generator
from ..networks.texture import TextureCritic, TextureGenerator
from ..runtime.budget import Budget
from ..runtime.chunking import get_capacity_factor, split_chunks, subsample_evenly
from ..runtime.rng import seed_global_rng
from ..storage.checkpoint import Checkpoint
from ..storage.collectives import run_on_rank_zero
from ..training.loop import TrainingConfig, train_model
from . import hyperparameters
from .data import TrainingData
from .gan import WassersteinObjective
from .gaussian import GaussianPrior
from .generator_error.estimation import estimate_generator_error
from .options import TrainingOptions
from .outlier_detection import PCAOutlierDetector
from .sliced_wasserstein import SlicedWassersteinDistance
from .stationarity import select_texture_stride
from .trained import TrainedPrior
from .vae import VariationalAutoencoder, VariationalObjective, build_whitened_decoder

#: The name of each objective in reports.
METHOD_NAMES = {"wasserstein": "WGAN-GP", "variational": "Variational autoencoder"}
BASELINE_WARNING = (
    "The trained prior's fields are further from the held-out examples than a fitted Gaussian's "
    "are, in sliced Wasserstein distance. Increase minutes or steps, or use prior.baseline."
)


class _GeneratorMetric:
    """The sliced Wasserstein distance from validation examples of a generator at fixed latents."""

    def __init__(self, data: TrainingData, latent_dim: int, rng: torch.Generator) -> None:
        self.scaling = data.scaling
        max_values = get_capacity_factor(rng.device) * hyperparameters.VALIDATION_VALUES
        self.sample_count = max(
            hyperparameters.MIN_VALIDATION_SAMPLES,
            min(hyperparameters.MAX_VALIDATION_SAMPLES, max_values // data.examples[0].numel()),
        )
        stride = 1 + len(data.validation_indices) // self.sample_count
        self.examples = data.examples[data.validation_indices[::stride]]
        self.distance = SlicedWassersteinDistance(self.examples, rng)
        self.latents = self.examples.new_empty(self.sample_count, latent_dim).normal_(generator=rng)

    def __call__(self, generator: nn.Module) -> float:
        chunks = split_chunks(self.latents, self.scaling.field_spec.value_count)
        fields = torch.cat([self.scaling.apply_bounds(generator(chunk)) for chunk in chunks])
        return self.distance(fields)

    def score_baseline(self, baseline: GaussianPrior, seed: int) -> float:
        """The distance of the draws of `baseline`, clamped to the generator's bounds."""
        draws = baseline.sample(self.sample_count, seed=seed).to(self.examples.device)
        draws = draws.clamp(self.scaling.low, self.scaling.high)
        return self.distance(self.scaling.standardize_fields(draws).float())


def fit_generator_prior(
    examples: Tensor,
    options: TrainingOptions,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None,
) -> TrainedPrior:
    """Fit the baseline and the outlier detector, train the generator, and estimate its error."""
    device = rng.device
    value_count = examples[0].numel()
    data = TrainingData.from_examples(examples, device)
    scaling = data.scaling
    standardized = data.examples

    example_directions = compute_leading_directions(examples, rng).to(device)
    subset = data.subsample_training_set(128 + 2**22 // value_count)
    components = compute_principal_components(subset, rng)
    validation_subset = data.subsample_validation_set(len(subset))
    outlier_detector = PCAOutlierDetector(subset.mean(0), components, validation_subset)
    baseline = GaussianPrior.fit_baseline(examples, rng).to(device)

    objective, latent_dim = _build_objective(data, subset, options, rng)
    metric = _GeneratorMetric(data, latent_dim, rng)
    baseline_score = metric.score_baseline(baseline, checkpoint.seed)
    training_budget = budget.reserve_time(fraction=hyperparameters.ERROR_ESTIMATION_TIME_FRACTION)
    train = partial(
        train_model, budget=training_budget, checkpoint=checkpoint, rng=rng, progress=progress
    )
    if isinstance(objective, VariationalObjective):
        validation_loss = partial(objective.compute_validation_loss, examples=metric.examples)
        model, record = train(objective, validation_loss, TrainingConfig())
        encoded_examples = data.subsample_training_set(8 * metric.sample_count)
        generator = build_whitened_decoder(model, encoded_examples)
        score = metric(generator)
    else:
        sampling_floor = metric.distance(data.subsample_training_set(metric.sample_count))
        tolerance = hyperparameters.SCORE_TOLERANCE_FRACTION * sampling_floor
        generator, record = train(objective, metric, TrainingConfig(score_tolerance=tolerance))
        score = min(record.scores.values())
    if isinstance(generator, TextureGenerator):
        latents = next(split_chunks(metric.latents, value_count))
        generator.fit_edge_gain(latents, *scaling.get_standardized_bounds(latents.dtype))
    if score > hyperparameters.MAX_BASELINE_DISTANCE_RATIO * baseline_score:
        record.warnings.append(BASELINE_WARNING)

    variance_sample_count = 64 + hyperparameters.VALIDATION_VALUES // value_count
    variance = subsample_evenly(standardized, variance_sample_count).var(0)
    variance = variance.clamp(min=1e-6).masked_fill(scaling.constant, 0.0)
    validation_examples = standardized[data.validation_indices]
    estimate_error = partial(
        estimate_generator_error,
        generator,
        scaling,
        latent_dim,
        validation_examples,
        components,
        variance,
        budget,
        rng,
    )
    with checkpoint.save_on_interrupt():
        error = checkpoint.load_or_compute("error", partial(run_on_rank_zero, estimate_error))
    record.seconds = budget.get_elapsed_seconds()
    return TrainedPrior(
        generator,
        scaling,
        latent_dim,
        error=error,
        baseline=baseline,
        span=outlier_detector,
        record=record,
        example_directions=example_directions,
        method=METHOD_NAMES[options.objective],
    )


def _build_objective(
    data: TrainingData, subset: Tensor, options: TrainingOptions, rng: torch.Generator
) -> tuple[WassersteinObjective | VariationalObjective, int]:
    """The objective and its latent's dimension. The networks are float32 on the device of `rng`.

    Args:
        subset: Standardized training examples, which select the architecture.
    """
    field_spec = data.scaling.field_spec
    width = options.width
    sample_examples = partial(data.sample_batch, options.batch_size)
    allows_texture = options.objective == "wasserstein" and options.latent_dim is None
    generator: nn.Module
    critic: nn.Module
    with seed_global_rng(rng):
        if allows_texture and (stride := select_texture_stride(subset)):
            generator = TextureGenerator(field_spec.shape, stride, width)
            generator.fit_filter(subset)
            latent_dim = generator.latent_dim
            critic = TextureCritic(field_spec, width)
        else:
            latent_dim = options.latent_dim or _estimate_latent_dim(data.examples)
            generator = build_generator(field_spec, latent_dim, width)
            if options.objective == "variational":
                model = VariationalAutoencoder(
                    GridEncoder(field_spec, latent_dim, width), generator
                )
                return VariationalObjective(
                    model.to(rng.device, torch.float32),
                    data.scaling,
                    sample_examples,
                    learning_rate=options.learning_rate,
                ), latent_dim
            critic = build_critic(field_spec, width)
    return WassersteinObjective(
        generator.to(rng.device, torch.float32),
        critic.to(rng.device, torch.float32),
        data.scaling,
        sample_examples,
        latent_dim=latent_dim,
        learning_rate=options.learning_rate,
        critic_steps=options.critic_steps,
    ), latent_dim


def _estimate_latent_dim(examples: Tensor) -> int:
    """The default `latent_dim`, from the PCA of at most 512 examples at 2^14 of their entries."""
    matrix = examples[:: 1 + len(examples) // 512].flatten(1)
    matrix = matrix[:, :: 1 + matrix.shape[1] // 2**14].double()
    matrix = matrix - matrix.mean(0)
    variances = torch.linalg.eigvalsh(matrix @ matrix.T).flip(0)
    target_variance = hyperparameters.EXPLAINED_VARIANCE_FRACTION * variances.sum()
    component_count = int((variances.cumsum(0) < target_variance).sum()) + 1
    latent_dim = hyperparameters.LATENTS_PER_COMPONENT * component_count
    max_latent_dim = min(hyperparameters.MAX_DEFAULT_LATENT_DIM, 2 * matrix.shape[1])
    return min(max(latent_dim, hyperparameters.MIN_DEFAULT_LATENT_DIM), max_latent_dim)
