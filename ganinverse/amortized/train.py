"""`train_amortized`: validate the options, and train a conditional generator."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from ..geometry import FieldSpec
from ..networks.critics import build_critic
from ..networks.mlp import ResidualMLP
from ..networks.unet import UNet
from ..problem.inverse_problem import InverseProblem
from ..refinement.likelihood import can_refine, catch_model_error
from ..runtime.budget import Budget
from ..runtime.devices import Device, get_device_name, resolve_device
from ..runtime.limits import check_batch_values
from ..runtime.messages import warn_caller
from ..runtime.rng import make_rng, seed_global_rng
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import (
    Array,
    as_tensor,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_probability,
)
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.collectives import run_on_rank_zero
from ..storage.recovery import make_resumable
from ..training.loop import TrainingConfig, train_model
from ..training.options import resolve_integer, resolve_learning_rate
from . import thresholds
from .conditioner import Conditioner, Generator
from .data import TrainingData, prepare_training_data
from .gan import ConditionalWassersteinObjective
from .hyperparameters import DEFAULTS_BY_OBJECTIVE, FINAL_CHECK_VALIDATIONS
from .proper_score import ProperScore
from .sampler import AmortizedSampler
from .update_validation import fit_update_inflation
from .validation import MAX_VALIDATION_SOLVE_COUNT, ValidationSet


@make_resumable
@suspend_caller_modes()
def train_amortized(
    fields: Array,
    *,
    problem: InverseProblem | None = None,
    measurements: Array = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    gaps: float = 0.0,
    objective: Literal["scored", "plain", "regression"] = "scored",
    critic_weight: float | None = None,
    width: int | None = None,
    components: int = thresholds.MAX_RANK,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    checkpoint: CheckpointPath = None,
    device: Device = None,
    progress: bool | None = None,
) -> AmortizedSampler:
    """Train a conditional WGAN that samples the posterior of a field for any measurement.

    A tenth of the pairs is held out. It selects the weights, checks the posterior's standard
    deviation, and sets the thresholds past which a measurement is out of distribution. Pairs that
    hold NaN or infinity are dropped, with a warning.

    Args:
        fields: ``(n, H, W)``, or ``(n, d)`` for vectors, in physical units.
        problem: Its model is solved once for each field, and its noise is sampled at every step.
        measurements: Instead of `problem`, one stored measurement for each field, of any shape.
        minutes: The time limit of the whole call, solves included. With neither this nor `steps`,
            it is 5.
        steps: Generator updates. Unlike `minutes`, this gives the same result for the same `seed`.
        gaps: Train for measurements in which up to this fraction of the readings is missing (NaN).
        objective: "plain" is the conditional WGAN alone: no proper score, no weight averaging, and
            the last weights. Its variance is often wrong. "regression" trains the U-Net for squared
            error, as a reference for the mean. It has no variance, so its posteriors are untrusted.
        critic_weight: The weight of the critic's term in the generator's loss, beside the proper
            scores.
        width: Channels at the U-Net's finest level; a vector's layers have 4 times as many.
        components: The maximum number of principal components of the measurement in the network's
            input, which never has more than 512. Fewer make a smaller file.
        batch_size: Pairs in each update.
        learning_rate: The generator's.
        checkpoint: A file to which the run is saved periodically. The same call resumes from it.
        device: By default the GPU if there is one.
        progress: Show a progress bar; by default only on a terminal.
    """
    budget = Budget.from_training_limits(minutes, steps)
    device = resolve_device(device)
    options = _validate_options(
        objective=objective,
        gaps=gaps,
        components=components,
        critic_weight=critic_weight,
        width=width,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )
    if not isinstance(problem, InverseProblem | None):
        raise ValueError(f"problem must be an InverseProblem, not a {type(problem).__name__}.")
    fields = as_tensor(fields, "fields")
    check_batch_values(batch_size or 1, math.prod(fields.shape[1:]))
    measurements = None if measurements is None else as_tensor(measurements, "measurements")
    inputs = {
        "fields": fields,
        "problem": problem,
        "measurements": measurements,
        "sampler's settings": [minutes, steps, asdict(options), get_device_name(device)],
    }
    opened_checkpoint = Checkpoint.open_file(checkpoint, seed, inputs)
    budget.include_resumed_time(opened_checkpoint)
    rng = make_rng(opened_checkpoint.seed, "train amortized", device)
    data = prepare_training_data(
        fields,
        problem,
        measurements,
        options.gaps,
        options.components,
        budget,
        opened_checkpoint,
        rng,
    )
    return _train_sampler(data, options, budget, opened_checkpoint, rng, progress)


@dataclass(frozen=True)
class _Options:
    """The validated arguments of `train_amortized`.

    Attributes:
        overrides: The fields of `Hyperparameters` that the caller has set.
    """

    objective: str
    gaps: float
    components: int
    overrides: dict[str, Any]


def _validate_options(
    *,
    objective: str,
    gaps: float,
    components: int,
    critic_weight: float | None,
    width: int | None,
    batch_size: int | None,
    learning_rate: float | None,
) -> _Options:
    validate_choice(objective, "objective", tuple(DEFAULTS_BY_OBJECTIVE))
    if objective != "scored" and critic_weight is not None:
        raise ValueError(f"objective={objective!r} has one loss only. Leave out critic_weight.")
    overrides = {
        "width": resolve_integer(width, "width", None),
        "batch_size": resolve_integer(batch_size, "batch_size", None),
        "learning_rate": resolve_learning_rate(learning_rate, None),
        # Zero is valid, and disables the critic.
        "critic_weight": critic_weight and validate_positive(critic_weight, "critic_weight"),
    }
    return _Options(
        objective=objective,
        gaps=validate_probability(gaps, "gaps") if gaps else 0.0,
        components=validate_integer(components, "components"),
        overrides={name: value for name, value in overrides.items() if value is not None},
    )


def _train_sampler(
    data: TrainingData,
    options: _Options,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None,
) -> AmortizedSampler:
    """Train the generator on `data`, and check it on the validation set."""
    conditioner = data.conditioner
    field_spec = _get_network_field_spec(conditioner)
    is_regression = options.objective == "regression"
    if is_regression and not field_spec.is_grid:
        raise ValueError("objective='regression' takes (n, H, W) fields of at least 6x9 pixels.")
    defaults = DEFAULTS_BY_OBJECTIVE[options.objective](field_spec, rng.device)
    hyperparameters = replace(defaults, **options.overrides)

    validation_set = ValidationSet(data, rng)
    score = ProperScore.from_data(data, rng)
    outlier_detector = validation_set.fit_outlier_detector(rng)
    generator, critic = _build_networks(conditioner, field_spec, hyperparameters.width, rng)
    if is_regression:
        assert isinstance(generator, UNet)
        generator.disable_latent()
    objective = ConditionalWassersteinObjective(generator, critic, data, score, hyperparameters)
    validation_loss = score.compute_squared_error if is_regression else score
    final_solve_seconds = data.solve_seconds * min(
        MAX_VALIDATION_SOLVE_COUNT, len(data.validation_indices)
    )
    problem = data.pairs.problem
    may_update = problem is not None and can_refine(problem) and not is_regression
    generator, record = train_model(
        objective,
        lambda model: validation_set.compute_score(model, validation_loss),
        TrainingConfig(use_ema=hyperparameters.use_ema),
        budget.reserve_time(
            final_solve_seconds, may_update * thresholds.UPDATE_VALIDATION_TIME_FRACTION
        ),
        checkpoint=checkpoint.create_scope("amortized", objective),
        rng=rng,
        progress=progress,
        reserved_validations=FINAL_CHECK_VALIDATIONS,
    )
    record.warnings[:0] = data.warnings
    validation_result = validation_set.check_generator(generator)
    case_count = min(
        record.steps // thresholds.STEPS_PER_UPDATE_VALIDATION_CASE,
        thresholds.MAX_UPDATE_VALIDATION_CASES,
    )
    if (
        may_update
        and case_count >= thresholds.MIN_UPDATE_VALIDATION_CASES
        and validation_set.needs_update(validation_result)
    ):
        fit_inflation = partial(
            fit_update_inflation, generator, validation_set, case_count, budget, rng
        )
        inflation = catch_model_error(partial(run_on_rank_zero, fit_inflation, rng))
        if isinstance(inflation, float):
            validation_result = replace(validation_result, update_inflation=inflation)
    for message in validation_result.failed_checks:
        warn_caller(message)
    return AmortizedSampler(
        generator,
        conditioner,
        outlier_detector,
        problem=problem,
        output_shape=tuple(data.pairs.outputs.shape[1:]),
        gaps=options.gaps,
        baseline=data.baseline.to(rng.device),
        record=record,
        held_out=validation_result,
        example_directions=data.example_directions.to(rng.device),
    )


def _get_network_field_spec(conditioner: Conditioner) -> FieldSpec:
    """The field as the networks see it: a grid that is too small for a U-Net is flattened."""
    shape = conditioner.shape
    return FieldSpec.from_shape(shape if conditioner.is_convolutional else (math.prod(shape),))


def _build_networks(
    conditioner: Conditioner, field_spec: FieldSpec, width: int, rng: torch.Generator
) -> tuple[Generator, nn.Module]:
    """The generator, and a critic of half its `width` that takes a field and its condition."""
    embedding_dim = conditioner.estimator.embedding_size
    generator: Generator
    with seed_global_rng(rng):
        if field_spec.is_grid:
            condition_channels = conditioner.map_scales.shape[1]
            generator = UNet(field_spec.shape, condition_channels, embedding_dim, width)
        else:
            condition_channels = embedding_dim
            generator = ResidualMLP(field_spec.value_count, embedding_dim, width)
        critic = build_critic(field_spec, math.ceil(width / 2), condition_channels)
    return generator.to(rng.device, torch.float32), critic.to(rng.device, torch.float32)
