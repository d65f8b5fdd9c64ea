"""Train a diffusion prior by denoising score matching."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...linalg.pca import compute_leading_directions
from ...networks.denoising import build_denoising_network
from ...runtime.budget import Budget
from ...runtime.chunking import get_capacity_factor, split_chunks
from ...runtime.devices import disable_reduced_precision
from ...runtime.rng import make_rng, seed_global_rng
from ...storage.checkpoint import Checkpoint
from ...storage.collectives import run_on_rank_zero
from ...training.loop import TrainingConfig, train_model
from ...training.objective import Objective, OptimizerConfig
from ..data import TrainingData
from ..gaussian import GaussianPrior
from ..options import TrainingOptions
from . import hyperparameters
from .denoiser import Denoiser
from .error import DenoisingError
from .prior import DiffusionPrior

#: The time to measure the error at one level, as a multiple of that of one validation.
VALIDATIONS_PER_LEVEL = 1.5


class DenoisingObjective(Objective[Denoiser]):
    """The denoiser's mean squared error over that of its Wiener filter.

    The logarithm of the noise level has a triangular distribution over its range.

    Args:
        sample_examples: Returns a batch of standardized training examples.
    """

    def __init__(
        self,
        model: Denoiser,
        sample_examples: Callable[[torch.Generator], Tensor],
        learning_rate: float,
    ) -> None:
        self.model = model
        self.sample_examples = sample_examples
        self.optimizer_configs = {"denoiser": OptimizerConfig(model, learning_rate, use_muon=True)}

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        yield "denoiser", _compute_losses(self.model, self.sample_examples(rng), rng).mean()


def fit_diffusion_prior(
    examples: Tensor,
    options: TrainingOptions,
    budget: Budget,
    checkpoint: Checkpoint,
    rng: torch.Generator,
    progress: bool | None,
) -> DiffusionPrior:
    """Train the denoiser, and measure its error on the validation examples."""
    device = rng.device
    value_count = examples[0].numel()
    data = TrainingData.from_examples(examples, device, open_tails=True)
    example_directions = compute_leading_directions(examples, rng).to(device)
    baseline = GaussianPrior.fit_baseline(examples, rng).to(device)
    with seed_global_rng(rng):
        network = build_denoising_network(data.scaling.field_spec, options.width)
    fit_count = hyperparameters.MIN_FIT_COUNT + hyperparameters.FIT_VALUES // value_count
    objective = DenoisingObjective(
        Denoiser(
            network.to(device, torch.float32), data.scaling, data.subsample_training_set(fit_count)
        ),
        partial(data.sample_batch, options.batch_size),
        options.learning_rate,
    )
    validation_examples = _select_validation_examples(data)
    denoiser, record = train_model(
        objective,
        partial(_compute_validation_loss, examples=validation_examples),
        TrainingConfig(),
        budget,
        checkpoint=checkpoint,
        rng=rng,
        progress=progress,
        reserved_validations=VALIDATIONS_PER_LEVEL * hyperparameters.LEVEL_COUNT,
    )
    class_values = _find_class_values(examples)
    measure_error = partial(
        DenoisingError, denoiser, validation_examples, rng, is_categorical=len(class_values) > 0
    )
    with disable_reduced_precision():
        error = run_on_rank_zero(measure_error)
    record.seconds = budget.get_elapsed_seconds()
    return DiffusionPrior(
        denoiser,
        error.to(device),
        baseline=baseline,
        record=record,
        example_directions=example_directions,
        class_values=class_values.to(device),
    )


def _compute_losses(denoiser: Denoiser, examples: Tensor, rng: torch.Generator) -> Tensor:
    """``(n,)``, the loss of each example at a random noise level."""
    fractions = examples.new_empty(2, len(examples)).uniform_(generator=rng).mean(0)
    levels = denoiser.compute_levels(fractions)
    errors = denoiser.denoise_noisy_copies(examples, levels, rng) - examples
    return (errors / denoiser.compute_filter_error(levels)).square().flatten(1).mean(1)


def _compute_validation_loss(denoiser: Denoiser, examples: Tensor) -> float:
    """The levels and the noise are the same in each call."""
    rng = make_rng(0, "validation noise", examples.device)
    chunks = split_chunks(examples, examples[0].numel())
    return float(torch.cat([_compute_losses(denoiser, chunk, rng) for chunk in chunks]).mean())


def _select_validation_examples(data: TrainingData) -> Tensor:
    """A small validation set is repeated, since each copy gets other noise."""
    max_values = get_capacity_factor(data.examples.device) * hyperparameters.VALIDATION_VALUES
    row_count = min(
        max(max_values // data.examples[0].numel(), hyperparameters.MIN_VALIDATION_COUNT),
        hyperparameters.MAX_VALIDATION_COUNT,
    )
    examples = data.subsample_validation_set(row_count)
    return examples.repeat_interleave(row_count // len(examples), dim=0)


def _find_class_values(examples: Tensor) -> Tensor:
    """The distinct values in ascending order, or none if there are more than `MAX_CLASS_COUNT`."""
    values = examples.new_empty(0)
    for chunk in split_chunks(examples, examples[0].numel()):
        values = torch.cat([values, chunk[~torch.isin(chunk, values)]]).unique()
        if len(values) > hyperparameters.MAX_CLASS_COUNT:
            return examples.new_empty(0)
    return values
