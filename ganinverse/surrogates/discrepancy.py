"""A coarse forward model plus a learned discrepancy from a fine one, and its training."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..geometry import FieldSpec
from ..linalg.low_rank import LowRankCovariance
from ..linalg.pca import compute_principal_directions
from ..problem.inverse_problem import InverseProblem
from ..problem.model_info import ModelInfo, inspect_model
from ..problem.noise import GaussianNoise
from ..runtime.budget import Budget
from ..runtime.chunking import map_rows, subsample_evenly
from ..runtime.devices import (
    Device,
    DeviceAdapter,
    get_device_name,
    resolve_device,
    use_evaluation_mode,
)
from ..runtime.messages import warn_caller
from ..runtime.rng import make_rng, sample_normal_like
from ..runtime.torch_modes import suspend_caller_modes
from ..runtime.validation import (
    Array,
    as_examples,
    describe_dropped_pairs,
    describe_unsolved_examples,
    find_finite_rows,
)
from ..storage.archive import Saveable
from ..storage.checkpoint import Checkpoint, CheckpointPath
from ..storage.recovery import make_resumable
from ..storage.schema import register_type
from ..training.simulation import solve_examples
from ..training.split import split_examples
from .standardizer import Standardizer
from .surrogate import Surrogate
from .thresholds import (
    ERROR_FIT_TIME_FRACTION,
    ERROR_MODE_COUNT,
    LATENT_PAIR_COUNT,
    MIN_FIELD_COUNT,
    PREDICTED_MODE_COUNT,
    VARIANCE_SHRINKAGE,
)
from .train import train_surrogate


@register_type("StandIn", "input_shape output_shape model", own_shape="coarse_shape")
class ResampledCoarseModel(nn.Module):
    """A coarse model with the fine one's shapes. Grids that differ are resampled bilinearly.

    Attributes:
        coarse_shape: The shape of the field that `model` takes.
    """

    transient_fields = ("_adapted_model",)
    external_fields = ("model",)

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.model = model
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.coarse_shape = inspect_model(model).input_shape or input_shape
        self.finish_loading()

    def finish_loading(self) -> None:
        self._adapted_model = DeviceAdapter(self.model)

    def solve(self, coarse_input: Tensor) -> Tensor:
        with use_evaluation_mode(self.model):
            return self._adapted_model(coarse_input).to(coarse_input)

    def forward(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The resampled prediction, and the coarse model's input and output as one row each."""
        coarse_input = _resample_grid(fields, self.coarse_shape)
        coarse_output = self.solve(coarse_input)
        if coarse_output.ndim == 1:
            coarse_output = coarse_output[:, None]
        rows = torch.cat([coarse_input.flatten(1), coarse_output.flatten(1)], dim=1)
        return _resample_grid(coarse_output, self.output_shape), rows


@register_type(
    "CorrectedModel",
    "input_shape output_shape positive rms_errors differentiable origin extent sensors "
    "gridded_output cell_centred modes error_factor error_std coarse surrogate",
    frame="standardizer",
)
class CorrectedModel(nn.Module, Saveable):
    """What `train_discrepancy` returns: a forward model, coarse(field) + the mean discrepancy.

    The mean is over fixed latents, so the model is deterministic. `InverseProblem` adds the
    covariance of the remaining error to the noise.

    Attributes:
        surrogate: Maps the coarse model's standardized input and output to the discrepancy's
            coefficients along `modes`.
        modes: ``(k, readings)``, the discrepancy's principal directions.
        error_factor, error_std: The remaining error is a @ error_factor + b error_std, for
            standard normal a and b.
        rms_errors: Against the fine model on held-out fields, before and after the correction.
    """

    modes: Tensor
    error_factor: Tensor
    error_std: Tensor

    def __init__(
        self,
        coarse: ResampledCoarseModel,
        standardizer: Standardizer,
        surrogate: Surrogate,
        modes: Tensor,
        *,
        error: LowRankCovariance,
        rms_errors: list[float],
        fine_info: ModelInfo,
    ) -> None:
        super().__init__()
        self.coarse = coarse
        self.standardizer = standardizer
        self.surrogate = surrogate
        self.input_shape = coarse.input_shape
        self.output_shape = coarse.output_shape
        self.rms_errors = rms_errors
        # A forward model declares these by name; see `inspect_model`.
        layout = fine_info.layout
        self.positive = fine_info.requires_positive_input
        self.differentiable = inspect_model(coarse.model).is_differentiable
        self.origin = layout.origin
        self.extent = layout.extent
        self.sensors = layout.sensors
        self.gridded_output = layout.gridded_output and layout.mask is None
        self.cell_centred = layout.cell_centred
        self.register_buffer("modes", modes.contiguous())
        self.register_buffer("error_factor", error.factor.unflatten(1, self.output_shape))
        self.register_buffer("error_std", error.independent_std.reshape(self.output_shape))

    @property
    def finite_differences(self) -> bool:
        return inspect_model(self.coarse.model).uses_finite_differences

    def probe(self) -> Tensor:
        """The coarse model's output for the mean example, which identifies a user's code."""
        shape = self.coarse.coarse_shape
        zero_row = torch.zeros(1, len(self.standardizer.center), device=self.modes.device)
        mean_row = self.standardizer.restore_units(zero_row)
        return self.coarse.solve(mean_row[:, : math.prod(shape)].unflatten(1, shape))

    def forward(self, fields: Tensor) -> Tensor:
        if tuple(fields.shape[1:]) != self.input_shape:
            raise ValueError(
                f"The model takes a batch of fields of shape {self.input_shape}, but got shape "
                f"{tuple(fields.shape)}. For one field, pass field[None]."
            )
        prediction, rows = self.coarse(torch.as_tensor(fields))
        coefficients = self.surrogate.compute_expectation(
            self.standardizer(rows), LATENT_PAIR_COUNT
        )
        correction = coefficients.to(self.modes) @ self.modes
        return prediction + correction.to(prediction).view_as(prediction)


class _SolvedExamples(NamedTuple):
    """The examples that both models solved.

    Attributes:
        coarse_rows: ``(n, columns)``, the coarse model's input and output.
        discrepancies: ``(n, readings)``, the fine prediction minus the coarse one.
    """

    coarse_model: ResampledCoarseModel
    fields: Tensor
    coarse_rows: Tensor
    discrepancies: Tensor
    warnings: list[str]


@suspend_caller_modes()
@make_resumable
def train_discrepancy(
    fields: Array,
    *,
    coarse: Callable[[Tensor], Tensor],
    fine: Callable[[Tensor], Tensor],
    minutes: float | None = None,
    steps: int | None = None,
    seed: int | None = None,
    checkpoint: CheckpointPath = None,
    device: Device = None,
    progress: bool | None = None,
) -> CorrectedModel:
    """A forward model with about the cost of `coarse`, and a model of its error against `fine`.

    Args:
        fields: Examples, as `fine` takes them. Each is solved once by both models.
        coarse, fine: Forward models of one system. Their 2-d grids may differ in size.
        minutes: Bounds the whole call, solves included. With neither this nor `steps`, it is 5.
        checkpoint: A file to which progress is saved. The same call resumes from it.
    """
    budget = Budget.from_training_limits(minutes, steps)
    device = resolve_device(device)
    examples = as_examples(fields, MIN_FIELD_COUNT)
    # The noise is unused; the problems only validate and call the models.
    fine_problem = InverseProblem(fine, GaussianNoise(std=1.0), input_shape=examples.shape[1:])
    run_inputs = {
        "fields": examples,
        "fine": fine_problem,
        "coarse": InverseProblem(coarse, fine_problem.noise),
        "settings": [minutes, steps, get_device_name(device)],
    }
    opened_checkpoint = Checkpoint.open_file(checkpoint, seed, run_inputs)
    budget.include_resumed_time(opened_checkpoint)
    rng = make_rng(opened_checkpoint.seed, "discrepancy")
    solved = _solve_both_models(fine_problem, coarse, examples, budget, opened_checkpoint, device)
    training_indices, validation_indices = split_examples(solved.fields)
    rows = solved.coarse_rows
    discrepancies = solved.discrepancies

    # A conductivity acts through its logarithm; a temperature or a density does not.
    is_field_column = torch.arange(rows.shape[1]) < math.prod(solved.coarse_model.coarse_shape)
    is_logarithmic = is_field_column & fine_problem.model_info.requires_positive_input
    standardizer = Standardizer(rows, is_logarithmic).fit_projection(rows, rng)
    features = map_rows(standardizer, rows, rows.shape[1])
    modes = _compute_modes(discrepancies[training_indices], PREDICTED_MODE_COUNT, rng)
    training_budget = budget.reserve_time(budget.get_elapsed_seconds(), ERROR_FIT_TIME_FRACTION)
    surrogate = train_surrogate(
        features[training_indices],
        discrepancies[training_indices] @ modes.T,
        minutes=training_budget.seconds / 60 if training_budget.seconds < math.inf else None,
        steps=steps,
        seed=opened_checkpoint.seed,
        checkpoint=opened_checkpoint.create_scope("surrogate"),
        device=device,
        progress=progress,
    ).cpu()

    subset = subsample_evenly(training_indices, 2048)
    with torch.no_grad():
        sampled_errors = _sample_errors(
            surrogate, modes, features[subset], discrepancies[subset], rng
        )
        coefficients = surrogate.compute_expectation(
            features[validation_indices], LATENT_PAIR_COUNT
        )
    errors_before = discrepancies[validation_indices]
    errors_after = errors_before - coefficients @ modes
    model = CorrectedModel(
        solved.coarse_model,
        standardizer,
        surrogate,
        modes,
        error=_fit_error_covariance(sampled_errors.double(), errors_after.double(), rng),
        rms_errors=[
            float(errors.square().mean().sqrt()) for errors in (errors_before, errors_after)
        ],
        fine_info=fine_problem.model_info,
    )
    surrogate.record.warnings[:0] = solved.warnings
    surrogate.record.seconds = budget.get_elapsed_seconds()
    return model.to(device)


def _solve_both_models(
    fine_problem: InverseProblem,
    coarse: Callable[[Tensor], Tensor],
    examples: Tensor,
    budget: Budget,
    checkpoint: Checkpoint,
    device: torch.device,
) -> _SolvedExamples:
    field_spec = FieldSpec.from_batch(examples)
    fine_problem.check_positivity(float(examples.min()), "The examples")
    fine_outputs, is_solved = solve_examples(
        fine_problem, examples, find_finite_rows(examples), budget, checkpoint, device
    )
    examples = examples[is_solved]
    fine_outputs = fine_outputs[is_solved]
    coarse_model = ResampledCoarseModel(coarse, field_spec.shape, tuple(fine_outputs.shape[1:]))
    reading_count = fine_outputs[0].numel()

    def solve_coarse(chunk: Tensor) -> Tensor:
        prediction, rows = coarse_model(chunk.to(device))
        return torch.cat([prediction.flatten(1), rows], dim=1)

    results = map_rows(solve_coarse, examples, field_spec.value_count + reading_count)
    predictions, rows = results.tensor_split([reading_count], dim=1)
    checkpoint.verify_outputs("coarse model", lambda: predictions[:1])
    discrepancies = fine_outputs.flatten(1) - predictions
    is_usable = find_finite_rows(discrepancies) & find_finite_rows(rows)
    usable_count = int(is_usable.sum())
    warnings = describe_unsolved_examples(len(examples), len(is_solved), "Increase minutes.")
    warnings += describe_dropped_pairs(usable_count, len(is_usable))
    if usable_count < MIN_FIELD_COUNT:
        raise ValueError(
            f"At least {MIN_FIELD_COUNT} fields must be solved by both models, but {usable_count} "
            f"of {len(is_solved)} were. Check the fields' range, or raise minutes."
        )
    checkpoint.restart_if_changed("usable pairs", is_usable)
    for warning in warnings:
        warn_caller(warning)
    discrepancies = discrepancies[is_usable]
    if not discrepancies.any():
        raise ValueError("The two models agree on every example, so there is nothing to learn.")
    return _SolvedExamples(
        coarse_model, examples[is_usable], rows[is_usable], discrepancies, warnings
    )


def _compute_modes(rows: Tensor, max_count: int, rng: torch.Generator) -> Tensor:
    """``(k, d)`` principal directions of the uncentered `rows`, except those of rounding error."""
    rows = subsample_evenly(rows, 4096)
    rank = min(max_count, len(rows) // 2, rows.shape[1])
    directions = compute_principal_directions(rows, rank, rng)
    singular_values = (rows @ directions).norm(dim=0)
    return directions[:, singular_values > 1e-5 * singular_values.max()].T


def _sample_errors(
    surrogate: Surrogate,
    modes: Tensor,
    features: Tensor,
    discrepancies: Tensor,
    rng: torch.Generator,
) -> Tensor:
    """For each row, the discrepancy outside `modes`, plus a centered surrogate draw along them."""
    latent = sample_normal_like(features.new_empty(1, len(features), surrogate.latent_dim), rng)
    deviations = surrogate(features, latent)[0] - surrogate.compute_expectation(
        features, LATENT_PAIR_COUNT
    )
    return discrepancies + (deviations - discrepancies @ modes.T) @ modes


def _fit_error_covariance(
    sampled_errors: Tensor, validation_errors: Tensor, rng: torch.Generator
) -> LowRankCovariance:
    """Along each principal direction of `sampled_errors`, the larger variance of the two sets."""
    directions = _compute_modes(sampled_errors, ERROR_MODE_COUNT, rng).T
    sampled_variances = (sampled_errors @ directions).square().mean(0)
    validation_variances = (validation_errors @ directions).square().mean(0)
    return LowRankCovariance.from_directions(
        directions,
        validation_errors,
        component_std=sampled_variances.maximum(validation_variances).sqrt(),
        shrinkage=VARIANCE_SHRINKAGE,
    )


def _resample_grid(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A batch of fields or outputs as ``(n, *shape)``, interpolated along its last two axes."""
    source_shape = tuple(values.shape[1:])
    if source_shape == shape:
        return values
    if len(source_shape) != len(shape) or len(shape) < 2 or source_shape[:-2] != shape[:-2]:
        raise ValueError(
            f"The coarse and the fine model have the shapes {source_shape} and {shape}. They must "
            "take the same field and give the same readings, or differ only in the size of a 2-d "
            "grid."
        )
    planes = interpolate(
        values.reshape(len(values), -1, *source_shape[-2:]),
        shape[-2:],
        mode="bilinear",
        align_corners=True,
        antialias=shape[-1] < source_shape[-1] or shape[-2] < source_shape[-2],
    )
    return planes.reshape(len(values), *shape)
