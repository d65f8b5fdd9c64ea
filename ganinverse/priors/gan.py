"""The WGAN-GP objective of a prior."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..networks.scaling import FieldScaling
from ..networks.texture import TextureGenerator
from ..training.adversarial import AdversarialObjective
from ..training.objective import OptimizerConfig
from ..training.wasserstein import AdversarialBatch, compute_adversarial_loss, compute_critic_loss
from . import hyperparameters


class WassersteinObjective(AdversarialObjective[nn.Module, AdversarialBatch]):
    """The generator G minimizes -E D(G(z)), against a critic D with the WGAN-GP loss.

    For vectors, its loss also has the energy distance 2 E ||G(z) - x|| - E ||G(z) - G(z')||, with
    the weight `VECTOR_ENERGY_WEIGHT`.

    Args:
        sample_examples: Returns a batch of standardized training examples x.
        learning_rate: The generator's.
    """

    def __init__(
        self,
        generator: nn.Module,
        critic: nn.Module,
        scaling: FieldScaling,
        sample_examples: Callable[[torch.Generator], Tensor],
        *,
        latent_dim: int,
        learning_rate: float,
        critic_steps: int,
    ) -> None:
        self.model = generator
        self.critic = critic
        self.scaling = scaling
        self.sample_examples = sample_examples
        self.latent_dim = latent_dim
        self.critic_steps = critic_steps
        critic_learning_rate = hyperparameters.CRITIC_LEARNING_RATE_FACTOR * learning_rate
        self.optimizer_configs = {
            "generator": OptimizerConfig(generator, learning_rate, hyperparameters.GAN_BETAS),
            "critic": OptimizerConfig(critic, critic_learning_rate, hyperparameters.GAN_BETAS),
        }

    def sample_batch(self, rng: torch.Generator) -> AdversarialBatch:
        real = self.sample_examples(rng)
        latent = real.new_empty(len(real), self.latent_dim).normal_(generator=rng)
        outputs = self.model(latent).float()
        penalty = None
        if isinstance(self.model, TextureGenerator):
            penalty = self.model.compute_nonlinearity_penalty(latent, outputs)
        return AdversarialBatch(real, self.scaling.apply_bounds(outputs), penalty=penalty)

    def compute_critic_loss(self, batch: AdversarialBatch, rng: torch.Generator) -> Tensor:
        return compute_critic_loss(self.critic, batch, rng)

    def compute_generator_loss(self, batch: AdversarialBatch) -> Tensor:
        loss = compute_adversarial_loss(self.critic, batch)
        if batch.penalty is not None:
            loss = loss + batch.penalty
        if self.scaling.field_spec.is_grid or len(batch.fake) < 2:
            return loss
        distance = 2 * torch.cdist(batch.fake, batch.real).mean() - torch.pdist(batch.fake).mean()
        return loss + hyperparameters.VECTOR_ENERGY_WEIGHT * distance
