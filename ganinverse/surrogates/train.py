"""`train_surrogate`: validate the options, and train a conditional surrogate."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ..linalg.pca import compute_principal_directions
from ..runtime.budget import Budget
from ..runtime.chunking import map_rows, subsample_evenly
from ..runtime.devices import Device, get_device_name, resolve_device
from ..runtime.limits import check_batch_values
from ..runtime.rng import make_rng, sample_seed, seed_global_rng
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import Array, validate_choice, validate_integer
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.collectives import run_on_rank_zero
from ..storage.recovery import make_resumable
from ..training.loop import TrainingConfig, train_model
from ..training.options import resolve_integer, resolve_learning_rate, validate_latent_dim
from ..training.record import TrainingRecord
from ..training.split import split_examples
from . import hyperparameters
from .data import SurrogateData, prepare_pairs
from .gaussian_process import HeteroscedasticGP, fit_heteroscedastic_gp
from .networks import Architecture, Autoencoder, ConditionalEncoder
from .objective import ReverseKLObjective, ValidationMetric
from .standardizer import Standardizer, find_discrete_levels
from .surrogate import Surrogate


@suspend_caller_modes()
@make_resumable
def train_surrogate(
    inputs: Array,
    outputs: Array,
    *,
    lower: Sequence[Array | Surrogate] = (),
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    gridded: bool = False,
    objective: Literal["scored", "paper"] = "scored",
    entropy_weight: float = 1.5,
    fit_weight: float = 0.0,
    latent_dim: int | None = None,
    width: int | None = None,
    depth: int = 3,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    critic_steps: int | None = None,
    generator_steps: int = 1,
    checkpoint: CheckpointPath | Checkpoint = None,
    device: Device = None,
    progress: bool | None = None,
) -> Surrogate:
    """Learn the conditional distribution of the outputs given the inputs, from pairs of the two.

    Pairs that hold NaN or infinity are dropped, with a warning.

    Args:
        inputs, outputs: ``(n, dx)`` and ``(n, dy)`` in physical units; a vector is one column.
        lower: For each lower fidelity, its outputs at the same inputs. An entry may also be a
            surrogate of a lower fidelity, whose mean is then a further input of this one.
        minutes: The time limit of the whole call. With neither this nor `steps`, it is 5. Training
            on few pairs ends sooner.
        steps: Training steps. Unlike `minutes`, this gives the same result for the same `seed`.
        gridded: The outputs lie on a 1-D grid, so use convolutional networks.
        objective: "scored" first fits the mean and variance with Gaussian processes, adds a proper
            score, and returns the weights with the best held-out score. "paper" uses only the loss
            of Yang and Perdikaris (2019).
        entropy_weight: Their lambda, at least 1, which counteracts a collapse of the variance.
        fit_weight: Their beta, the weight of the squared error. Above zero it lowers the variance.
        latent_dim: By default the number of principal components that explain 99.9% of the
            variance; with "paper", dy up to 32.
        width, depth: Units in a layer or the maximum number of channels, and hidden layers.
        critic_steps, generator_steps: Updates of the discriminator and the generator in each step.
        checkpoint: A file to which the run is saved periodically. The same call resumes from it.
        device: By default the GPU if there is one.
        progress: Show a progress bar; by default only on a terminal.
    """
    budget = Budget.from_training_limits(minutes, steps)
    device = resolve_device(device)
    validate_choice(objective, "objective", ("scored", "paper"))
    options = _validate_options(
        is_scored=objective == "scored",
        is_gridded=bool(gridded),
        has_step_count=steps is not None,
        entropy_weight=entropy_weight,
        fit_weight=fit_weight,
        latent_dim=latent_dim,
        width=width,
        depth=depth,
        batch_size=batch_size,
        learning_rate=learning_rate,
        critic_steps=critic_steps,
        generator_steps=generator_steps,
    )
    data = prepare_pairs(inputs, outputs, lower)
    row_size = max(data.inputs.shape[1], data.outputs.shape[1], options.latent_dim or 0)
    check_batch_values(options.batch_size, row_size)
    checkpoint_inputs = {
        "pairs": (data.inputs, data.outputs),
        "settings": [minutes, steps, asdict(options), get_device_name(device)],
    }
    checkpoint = Checkpoint.open_file(checkpoint, seed, checkpoint_inputs)
    budget.include_resumed_time(checkpoint)
    rng = make_rng(checkpoint.seed, "train surrogate", device)
    return _fit_surrogate(data, options, budget, checkpoint, rng, progress)


@dataclass(frozen=True)
class _Options:
    """The validated arguments of `train_surrogate`. None is a default that depends on the data."""

    is_scored: bool
    is_gridded: bool
    entropy_weight: float
    fit_weight: float
    latent_dim: int | None
    width: int | None
    depth: int
    batch_size: int
    learning_rate: float
    critic_steps: int
    generator_steps: int
    early_stopping_steps: float


def _validate_options(
    *,
    is_scored: bool,
    is_gridded: bool,
    has_step_count: bool,
    entropy_weight: float,
    fit_weight: float,
    latent_dim: int | None,
    width: int | None,
    depth: int,
    batch_size: int | None,
    learning_rate: float | None,
    critic_steps: int | None,
    generator_steps: int,
) -> _Options:
    if is_scored:
        default_learning_rate = hyperparameters.SCORED_LEARNING_RATE
        default_critic_steps = hyperparameters.SCORED_CRITIC_STEPS
    else:
        default_learning_rate = hyperparameters.PAPER_LEARNING_RATE
        default_critic_steps = hyperparameters.PAPER_CRITIC_STEPS
    default_batch_size = (
        hyperparameters.GRIDDED_BATCH_SIZE if is_gridded else hyperparameters.BATCH_SIZE
    )
    can_stop_early = is_scored and not has_step_count
    return _Options(
        is_scored=is_scored,
        is_gridded=is_gridded,
        entropy_weight=_validate_loss_weight(entropy_weight, "entropy_weight", minimum=1),
        fit_weight=_validate_loss_weight(fit_weight, "fit_weight", minimum=0),
        latent_dim=validate_latent_dim(latent_dim),
        width=resolve_integer(width, "width", None),
        depth=validate_integer(depth, "depth"),
        batch_size=resolve_integer(batch_size, "batch_size", default_batch_size),
        learning_rate=resolve_learning_rate(learning_rate, default_learning_rate),
        critic_steps=resolve_integer(critic_steps, "critic_steps", default_critic_steps),
        generator_steps=validate_integer(generator_steps, "generator_steps"),
        early_stopping_steps=hyperparameters.EARLY_STOPPING_STEPS if can_stop_early else math.inf,
    )


def _validate_loss_weight(value: float, name: str, minimum: int) -> float:
    if not isinstance(value, numbers.Real) or not minimum <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least {minimum}, not {value!r}.")
    return float(value)


def _fit_surrogate(
    data: SurrogateData,
    options: _Options,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None,
) -> Surrogate:
    """Standardize the pairs, fit the trend if there is one, and train on the residuals."""
    inputs = data.inputs.to(rng.device)
    outputs = data.outputs.to(rng.device)
    input_standardizer = Standardizer(inputs).fit_projection(inputs, rng)
    features = map_rows(input_standardizer, inputs, inputs.shape[1]).to(rng.device)
    trend: HeteroscedasticGP | None = None
    if options.is_scored:
        fit = partial(run_on_rank_zero, partial(_select_trend, features, outputs, budget, rng), rng)
        trend_checkpoint = checkpoint.create_scope("trend", rng)
        output_standardizer, trend, residuals = trend_checkpoint.load_or_compute("fit", fit)
    else:
        output_standardizer = Standardizer(outputs)
        residuals = output_standardizer(outputs).float()
    model, record = _train_networks(
        features.float(), residuals, options, budget, checkpoint, rng, progress
    )
    record.warnings[:0] = data.warnings
    input_levels = find_discrete_levels(inputs[:, : sum(data.column_counts)])
    if len(data.column_counts) > 1 or data.low_fidelity_surrogates:
        # Lower fidelities inform the outputs between the levels of an input, so none is recorded.
        input_levels = torch.full_like(input_levels, math.inf)
    return Surrogate(
        model,
        trend,
        (input_standardizer, output_standardizer),
        data.column_counts,
        data.low_fidelity_surrogates,
        input_levels,
        record,
    ).to(rng.device)


def _select_trend(
    features: Tensor, outputs: Tensor, budget: Budget, rng: torch.Generator
) -> tuple[Standardizer, HeteroscedasticGP, Tensor]:
    """Return the output standardizer, the trend and the residuals of the fit with the lowest cost.

    Positive outputs whose range exceeds a factor of 3 are fitted with and without a logarithm.
    """
    has_wide_range = (outputs.amin(0) > 0) & (outputs.amax(0) > 3 * outputs.amin(0))
    standardizers = [Standardizer(outputs)]
    if has_wide_range.any():
        standardizers.append(Standardizer(outputs, has_wide_range))
    geometric_means = outputs.double().log().mean(0).exp()
    fits = []
    for index, standardizer in enumerate(standardizers):
        time_fraction = hyperparameters.TREND_TIME_FRACTION * (index + 1) / len(standardizers)
        is_past_deadline = partial(budget.has_elapsed, time_fraction * budget.seconds)
        trend, residuals, cost = fit_heteroscedastic_gp(
            features, standardizer(outputs), is_past_deadline, rng
        )
        # The mean log Jacobian of the inverse transform makes the costs comparable.
        slopes = standardizer.scale * geometric_means.where(standardizer.logarithmic, 1.0)
        log_jacobian = float(slopes[slopes > 0].log().sum()) / len(slopes)
        fits.append((cost + log_jacobian, standardizer, trend, residuals))
    return min(fits, key=lambda fit: fit[0])[1:]


def _train_networks(
    features: Tensor,
    residuals: Tensor,
    options: _Options,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None,
) -> tuple[Autoencoder, TrainingRecord]:
    """Train the generator of the ``(n, dy)`` `residuals` given the ``(n, dx)`` `features`."""
    model, discriminator = _build_networks(features.shape[1], residuals, options, rng)
    training_indices, validation_indices = split_examples(residuals)
    if options.is_scored:
        epoch_steps = hyperparameters.MAX_EPOCHS * len(training_indices) // options.batch_size
        default_steps = max(epoch_steps, hyperparameters.MIN_STEPS)
    else:
        # The last weights are returned, so no pairs need to be held out.
        training_indices = torch.arange(len(residuals))
        default_steps = hyperparameters.PAPER_STEPS
    objective = ReverseKLObjective(
        model.to(rng.device, torch.float32),
        discriminator.to(rng.device, torch.float32),
        features[training_indices],
        residuals[training_indices],
        batch_size=options.batch_size,
        entropy_weight=options.entropy_weight,
        fit_weight=options.fit_weight,
        is_scored=options.is_scored,
        learning_rate=options.learning_rate,
        critic_steps=options.critic_steps,
        generator_steps=options.generator_steps,
    )
    metric = ValidationMetric(
        model, features[validation_indices], residuals[validation_indices], sample_seed(rng)
    )
    config = TrainingConfig(
        use_ema=options.is_scored, early_stopping_steps=options.early_stopping_steps
    )
    budget = budget.limit_steps(default_steps)
    return train_model(
        objective, metric, config, budget, checkpoint=checkpoint, rng=rng, progress=progress
    )


def _build_networks(
    feature_count: int, residuals: Tensor, options: _Options, rng: torch.Generator
) -> tuple[Autoencoder, ConditionalEncoder]:
    """The generator with its encoder, and the discriminator."""
    output_count = residuals.shape[1]
    if options.is_scored:
        factor = _estimate_covariance_factor(residuals, options.latent_dim, rng)
        latent_dim = len(factor)
        dense_width = max(hyperparameters.MIN_DENSE_WIDTH, 2 * latent_dim, 2 * feature_count)
        dense_width = min(dense_width, hyperparameters.MAX_DENSE_WIDTH)
        default_width = hyperparameters.GRIDDED_WIDTH if options.is_gridded else dense_width
    else:
        factor = residuals[:0]
        latent_dim = options.latent_dim or min(output_count, hyperparameters.PAPER_MAX_LATENT_DIM)
        default_width = hyperparameters.PAPER_WIDTH
    architecture = Architecture(
        feature_count,
        output_count,
        latent_dim,
        options.width or default_width,
        options.depth,
        options.is_gridded,
        has_gaussian_base=options.is_scored,
    )
    with seed_global_rng(rng):
        return Autoencoder(architecture, factor), ConditionalEncoder(
            architecture, 1, options.depth - 1
        )


def _estimate_covariance_factor(
    residuals: Tensor, latent_dim: int | None, rng: torch.Generator
) -> Tensor:
    """``(latent_dim, dy)``: the residuals' principal directions, each multiplied by its RMS."""
    subset = subsample_evenly(residuals, 1024 + 2**23 // residuals.shape[1])
    max_rank = min(latent_dim or hyperparameters.MAX_DEFAULT_LATENT_DIM, *subset.shape)
    directions = compute_principal_directions(subset, max_rank, rng)
    variances = (subset @ directions).square().mean(0)
    target_variance = hyperparameters.EXPLAINED_VARIANCE_FRACTION * variances.sum()
    rank = latent_dim or int((variances.cumsum(0) < target_variance).sum()) + 1
    factor = (directions * variances.sqrt()).T[:rank]
    # Rescaling preserves the marginal variance of each output at any rank.
    gains = (subset.square().mean(0) / factor.square().sum(0).clamp(min=1e-12)).sqrt()
    return torch.nn.functional.pad(factor * gains, (0, 0, 0, rank - len(factor)))
