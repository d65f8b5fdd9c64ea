"""The amortized objective: a conditional WGAN-GP whose generator also minimizes proper scores."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..training.adversarial import AdversarialObjective
from ..training.objective import OptimizerConfig
from ..training.wasserstein import AdversarialBatch, compute_adversarial_loss, compute_critic_loss
from .conditioner import Condition, Generator
from .data import TrainingData
from .hyperparameters import MIN_CRITIC_BATCH_SIZE, RATE_ESTIMATION_STEPS, Hyperparameters
from .proper_score import ProperScore


class ConditionalBatch(NamedTuple):
    """``(n, draw_count, *shape)`` draws, their targets, and the critic's subset of both."""

    draws: Tensor
    targets: Tensor
    critic_batch: AdversarialBatch


class ConditionalWassersteinObjective(AdversarialObjective[Generator, ConditionalBatch]):
    """The generator minimizes score(X, x) - critic_weight E D(X, y), for its draws X given y.

    With one draw for each pair there is no score, and the loss is -E D(X, y). Training may start
    with a regression phase, which minimizes the squared error with the latent at zero.

    Attributes:
        regression_step_count: The steps of the regression phase so far, or None once it has ended.
            `get_state` and `set_state` let a checkpoint track it.
    """

    def __init__(
        self,
        generator: Generator,
        critic: nn.Module,
        data: TrainingData,
        score: ProperScore,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.model = generator
        self.critic = critic
        self.data = data
        self.conditioner = data.conditioner
        self.score = score
        self.hyperparameters = hyperparameters
        self.critic_steps = hyperparameters.critic_steps if hyperparameters.critic_weight else 0
        self.regression_step_count: int | None = 0
        learning_rate = hyperparameters.learning_rate
        betas = hyperparameters.betas
        self.optimizer_configs = {
            "generator": OptimizerConfig(generator, learning_rate, betas, hyperparameters.use_muon),
            "critic": OptimizerConfig(
                critic, hyperparameters.critic_learning_rate or learning_rate, betas
            ),
        }

    def get_state(self) -> int | None:
        return self.regression_step_count

    def set_state(self, state: int | None) -> None:
        self.regression_step_count = state

    def select_phase(self, progress: float) -> bool:
        """Whether this step belongs to the regression phase, which never resumes once it ends."""
        step_count = self.regression_step_count
        if step_count is None:
            return False
        hyperparameters = self.hyperparameters
        epoch_count = step_count * hyperparameters.batch_size / len(self.data.training_indices)
        # At the rate so far, step_count * (1 - progress) / progress steps remain.
        has_enough_steps = (
            step_count < RATE_ESTIMATION_STEPS
            or step_count * (1 - progress) >= hyperparameters.min_generative_steps * progress
        )
        is_regression = (
            has_enough_steps
            and progress < hyperparameters.regression_fraction
            and epoch_count < hyperparameters.regression_epochs
        )
        self.regression_step_count = step_count + 1 if is_regression else None
        return is_regression

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        if self.regression_step_count is None:
            yield from super().compute_losses(rng)
        else:
            targets, condition = self._sample_pairs(rng)
            predictions = self.conditioner.generate_fields(self.model, condition, 1, None)
            yield "generator", self.score.compute_squared_error(predictions, targets)

    def sample_batch(self, rng: torch.Generator) -> ConditionalBatch:
        conditioner = self.conditioner
        targets, condition = self._sample_pairs(rng)
        draws = conditioner.generate_fields(
            self.model, condition, self.hyperparameters.draw_count, rng
        )
        critic_batch_size = math.ceil(self.hyperparameters.critic_fraction * len(targets))
        subset = slice(max(MIN_CRITIC_BATCH_SIZE, critic_batch_size))
        real, fake = targets[subset], draws[subset, 0]
        condition = condition.select_rows(subset)
        if conditioner.is_convolutional:
            return ConditionalBatch(
                draws, targets, AdversarialBatch(real, fake, (condition.feature_maps,))
            )
        # A vector's posterior may be far narrower than its prior, so the critic gets residuals.
        real, fake = (
            ((fields - condition.estimate) / conditioner.error).flatten(1)
            for fields in (real, fake)
        )
        return ConditionalBatch(
            draws, targets, AdversarialBatch(real, fake, (condition.embedding,))
        )

    def compute_critic_loss(self, batch: ConditionalBatch, rng: torch.Generator) -> Tensor:
        penalty_fraction = self.hyperparameters.penalty_fraction
        return compute_critic_loss(self.critic, batch.critic_batch, rng, penalty_fraction)

    def compute_generator_loss(self, batch: ConditionalBatch) -> Tensor:
        if self.hyperparameters.draw_count == 1:
            return compute_adversarial_loss(self.critic, batch.critic_batch)
        score = self.score(batch.draws, batch.targets)
        critic_weight = self.hyperparameters.critic_weight
        if not critic_weight:
            return score
        # Divided by this scale, the critic's gradient has the norm of the energy score's.
        error_scale = self.conditioner.error if self.conditioner.is_convolutional else 1.0
        scale = batch.targets[0].numel() ** 0.5 * error_scale
        adversarial_loss = compute_adversarial_loss(self.critic, batch.critic_batch)
        return score + critic_weight * adversarial_loss / scale

    def _sample_pairs(self, rng: torch.Generator) -> tuple[Tensor, Condition]:
        """A batch of standardized training fields, and the condition from new measurements."""
        training_indices = self.data.training_indices
        batch_shape = (self.hyperparameters.batch_size,)
        positions = torch.randint(
            len(training_indices), batch_shape, generator=rng, device=rng.device
        )
        indices = training_indices[positions]
        with torch.no_grad():
            condition = self.conditioner(self.data.pairs.sample_measurements(indices, rng))
        return self.data.pairs.fields[indices], condition
