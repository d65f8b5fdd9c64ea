"""The prior that ``train_prior(objective="diffusion")`` returns."""

from itertools import pairwise

import torch
from torch import Tensor

from ...networks.scaling import FieldScaling
from ...storage.schema import register_type
from ...training.record import TrainingRecord
from ..gaussian import GaussianPrior
from ..learned import LearnedPrior
from .denoiser import Denoiser
from .error import DenoisingError
from .hyperparameters import FLOW_STEP_COUNT


@register_type(
    "DiffusionPrior",
    "denoiser error baseline record latent_dim shape example_directions class_values",
)
class DiffusionPrior(LearnedPrior):
    """A denoising diffusion model, whose fields stay within the examples' bounds.

    `sample_posterior` guides its reverse process by the model's gradient. Called on a latent, it
    solves the probability-flow ODE, so it also serves wherever a generator does, at a higher cost.

    Attributes:
        baseline, record, example_directions: As for a `TrainedPrior`.
        class_values: The examples' distinct values if there are at most 8, and otherwise empty.
            `sample` and guided posteriors then take only those.
    """

    class_values: Tensor

    def __init__(
        self,
        denoiser: Denoiser,
        error: DenoisingError,
        *,
        baseline: GaussianPrior,
        record: TrainingRecord,
        example_directions: Tensor,
        class_values: Tensor,
    ) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.error = error
        self.baseline = baseline
        self.record = record
        self.shape = tuple(denoiser.mean.shape)
        self.latent_dim = denoiser.mean.numel()
        self.register_buffer("example_directions", example_directions)
        self.register_buffer("class_values", class_values)

    @property
    def scaling(self) -> FieldScaling:  # type: ignore[override]
        return self.denoiser.scaling

    def decode(self, latent: Tensor) -> Tensor:
        """Integrate by the second-order multistep method of Lu et al. (2022), DPM-Solver++."""
        levels = self.error.create_schedule(FLOW_STEP_COUNT)
        white_noise = latent.to(levels.dtype).unflatten(1, self.shape)
        noisy_fields = self.denoiser.create_noisy_fields(white_noise, levels[0])
        estimate = self.denoiser(noisy_fields, levels[:1])
        slope = torch.zeros_like(estimate)
        for level, next_level in pairwise(levels):
            log_step = (level / next_level).log()
            noisy_fields = (estimate + slope * log_step / 2).lerp(noisy_fields, next_level / level)
            next_estimate = self.denoiser(noisy_fields, next_level[None])
            slope = (next_estimate - estimate) / log_step
            estimate = next_estimate
        return self.scaling.restore_units(estimate)

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        return self.round_to_classes(super().sample(n, seed=seed))

    def round_to_classes(self, fields: Tensor) -> Tensor:
        """Each entry's nearest class value, or `fields` if the examples are not categorical."""
        if not len(values := self.class_values.to(fields)):
            return fields
        return values[torch.bucketize(fields.contiguous(), (values[1:] + values[:-1]) / 2)]

    def describe(self) -> str:
        return f"Diffusion model, {self.record.describe()}"
