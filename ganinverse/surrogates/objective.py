"""The reverse KL objective of Yang and Perdikaris (2019), and its validation metric."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..runtime.chunking import split_chunks, subsample_evenly
from ..runtime.rng import make_rng
from ..training.adversarial import AdversarialObjective
from ..training.objective import OptimizerConfig
from ..training.scoring_rules import compute_crps, compute_energy_score
from . import hyperparameters
from .networks import Autoencoder


class SurrogateBatch(NamedTuple):
    """Training pairs, and the generator's draws for them.

    Attributes:
        features, real: ``(n, dx)`` standardized inputs, and their ``(n, dy)`` outputs.
        latent, fake: ``(n, draws, latent_dim)`` latents, and their ``(n, draws, dy)`` outputs.
    """

    features: Tensor
    real: Tensor
    latent: Tensor
    fake: Tensor


class ReverseKLObjective(AdversarialObjective[Autoencoder, SurrogateBatch]):
    """The generator and the encoder minimize E T + (lambda - 1) E (z - z')^2 + beta E (y' - y)^2.

    T is the discriminator's logit that a pair is generated, which estimates the log density ratio.
    y' is the output that is generated from z, and z' its encoding, whose error bounds the entropy.

    Args:
        features, outputs: The ``(n, dx)`` and ``(n, dy)`` standardized training pairs.
        entropy_weight, fit_weight: lambda and beta.
        is_scored: Multiply the first two terms by `ADVERSARIAL_WEIGHT`, add `compute_proper_score`,
            and update the generator with Muon.
    """

    def __init__(
        self,
        model: Autoencoder,
        discriminator: nn.Module,
        features: Tensor,
        outputs: Tensor,
        *,
        batch_size: int,
        entropy_weight: float,
        fit_weight: float,
        is_scored: bool,
        learning_rate: float,
        critic_steps: int = 1,
        generator_steps: int = 1,
    ) -> None:
        self.model = model
        self.discriminator = discriminator
        self.features = features
        self.outputs = outputs
        self.batch_size = batch_size
        self.entropy_weight = entropy_weight
        self.fit_weight = fit_weight
        self.is_scored = is_scored
        self.critic_steps = critic_steps
        self.generator_steps = generator_steps
        betas = hyperparameters.ADAM_BETAS
        self.optimizer_configs = {
            "generator": OptimizerConfig(model, learning_rate, betas, use_muon=is_scored),
            "critic": OptimizerConfig(discriminator, learning_rate, betas),
        }

    def sample_batch(self, rng: torch.Generator) -> SurrogateBatch:
        indices = torch.randint(
            len(self.outputs), (self.batch_size,), generator=rng, device=rng.device
        )
        features = self.features[indices]
        draw_count = hyperparameters.SCORED_DRAW_COUNT if self.is_scored else 1
        latent, fake = _sample_outputs(self.model, features, draw_count, rng)
        return SurrogateBatch(features, self.outputs[indices], latent, fake)

    def compute_critic_loss(self, batch: SurrogateBatch, rng: torch.Generator) -> Tensor:
        """The discriminator's binary cross-entropy."""
        outputs = torch.cat([batch.fake[:, 0].detach(), batch.real])
        fake_logits, real_logits = self.discriminator(batch.features.repeat(2, 1), outputs).chunk(2)
        return softplus(-fake_logits).mean() + softplus(real_logits).mean()

    def compute_generator_loss(self, batch: SurrogateBatch) -> Tensor:
        fake = batch.fake[:, 0]
        encoding_weight = self.entropy_weight - 1
        # At lambda = 1 the encoder is still trained, but its loss does not reach the generator.
        encoding = self.model.encode(batch.features, fake if encoding_weight else fake.detach())
        loss = self.discriminator(batch.features, fake).mean()
        loss = loss + (encoding_weight or 1) * (encoding - batch.latent[:, 0]).square().mean()
        if self.is_scored:
            score = compute_proper_score(batch.fake, batch.real, self.model.inverse)
            loss = score + hyperparameters.ADVERSARIAL_WEIGHT * loss
        if self.fit_weight:
            loss = loss + self.fit_weight * (fake - batch.real).square().mean()
        return loss


class ValidationMetric:
    """The change of the proper score from that of `initial_model`, plus its standard error.

    Without the standard error, a small validation set would select overfitted weights by chance.

    Args:
        features, outputs: The ``(n, dx)`` and ``(n, dy)`` standardized validation pairs.
        seed: The seed of the latents, which are the same in each call.
    """

    def __init__(
        self, initial_model: Autoencoder, features: Tensor, outputs: Tensor, seed: int
    ) -> None:
        self.features = features
        self.outputs = outputs
        self.seed = seed
        indices = subsample_evenly(torch.arange(len(features)), 64 + 2**17 // outputs.shape[1])
        self.groups = indices.tensor_split(
            min(len(indices), hyperparameters.VALIDATION_GROUP_COUNT)
        )
        self.initial_scores = self._score_groups(initial_model)

    def __call__(self, model: Autoencoder) -> float:
        changes = self._score_groups(model) - self.initial_scores
        return float(changes.mean() + changes.std() / len(changes) ** 0.5)

    @torch.no_grad()
    def _score_groups(self, model: Autoencoder) -> Tensor:
        rng = make_rng(self.seed, "validation", self.features.device)
        draw_count = hyperparameters.VALIDATION_DRAW_COUNT
        scores = self.features.new_zeros(len(self.groups))
        for group_index, group in enumerate(self.groups):
            for chunk in split_chunks(group, 4 * draw_count * self.outputs.shape[1]):
                _, draws = _sample_outputs(model, self.features[chunk], draw_count, rng)
                score = compute_proper_score(draws, self.outputs[chunk], model.inverse)
                scores[group_index] += score * len(chunk) / len(group)
        return scores


def compute_proper_score(draws: Tensor, targets: Tensor, whitening_matrix: Tensor) -> Tensor:
    """The mean of the outputs' CRPS, their energy score, and the CRPS of the whitened outputs.

    The last is sensitive to directions of low variance, such as oscillations in a smooth output.
    With one output or an empty `whitening_matrix`, the result is the CRPS alone.

    Args:
        draws, targets: ``(n, draws, dy)`` and ``(n, dy)``.
        whitening_matrix: ``(dy, k)``.
    """
    score = compute_crps(draws, targets)
    if targets.shape[1] == 1 or whitening_matrix.shape[1] == 0:
        return score
    score = score + compute_energy_score(draws, targets)
    return (score + compute_crps(draws @ whitening_matrix, targets @ whitening_matrix)) / 3


def _sample_outputs(
    model: Autoencoder, features: Tensor, draw_count: int, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """``(n, draw_count, latent_dim)`` standard normal latents, and the outputs for them."""
    latent = features.new_empty(len(features), draw_count, model.sizes.latent_dim)
    return latent, model.generate_outputs(features, latent.normal_(generator=rng))
