"""The order of critic and generator updates, which all adversarial objectives share."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .objective import Objective


class AdversarialObjective[Model: nn.Module, Batch](Objective[Model]):
    """An objective with the optimizers "critic" and "generator".

    Attributes:
        critic_steps, generator_steps: The updates of each in one step. Each update has a new batch,
            except that the generator's first update reuses the critic's last batch.
    """

    critic_steps: int = 1
    generator_steps: int = 1

    @abstractmethod
    def sample_batch(self, rng: torch.Generator) -> Batch:
        """Sample training examples and run the generator."""

    @abstractmethod
    def compute_critic_loss(self, batch: Batch, rng: torch.Generator) -> Tensor: ...

    @abstractmethod
    def compute_generator_loss(self, batch: Batch) -> Tensor: ...

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, Tensor]]:
        for _ in range(self.critic_steps - 1):
            with torch.no_grad():
                batch = self.sample_batch(rng)
            yield "critic", self.compute_critic_loss(batch, rng)
        batch = self.sample_batch(rng)
        if self.critic_steps > 0:
            yield "critic", self.compute_critic_loss(batch, rng)
        yield "generator", self.compute_generator_loss(batch)
        for _ in range(self.generator_steps - 1):
            yield "generator", self.compute_generator_loss(self.sample_batch(rng))
