"""The losses of a Wasserstein GAN with a gradient penalty (WGAN-GP), conditional or not."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.rng import sample_uniform_like

#: The weight of the gradient penalty in the published WGAN-GP.
PENALTY_WEIGHT = 10.0
#: The penalty needs second derivatives, so by default it is estimated on this fraction of a batch.
PENALTY_FRACTION = 0.5


class AdversarialBatch(NamedTuple):
    """The critic's inputs.

    Attributes:
        real, fake: Standardized examples and generated fields, of equal shape.
        conditions: The critic's further arguments, with one row for each pair.
        penalty: A further term of the generator's loss.
    """

    real: Tensor
    fake: Tensor
    conditions: tuple[Tensor, ...] = ()
    penalty: Tensor | None = None


def compute_adversarial_loss(critic: nn.Module, batch: AdversarialBatch) -> Tensor:
    """The generator's loss -E D(fake), for the critic D."""
    return -critic(batch.fake, *batch.conditions).float().mean()


def compute_critic_loss(
    critic: nn.Module,
    batch: AdversarialBatch,
    rng: torch.Generator,
    penalty_fraction: float = PENALTY_FRACTION,
) -> Tensor:
    """E D(fake) - E D(real) + PENALTY_WEIGHT E (|grad D| - 1)^2, for the critic D.

    The last term is estimated on the first `penalty_fraction` of the batch.
    """
    real, fake = batch.real, batch.fake.detach()
    repeated_conditions = (torch.cat([condition, condition]) for condition in batch.conditions)
    scores = critic(torch.cat([real, fake]), *repeated_conditions)
    real_scores, fake_scores = scores.float().chunk(2)
    subset = slice(max(1, int(penalty_fraction * len(real))))
    conditions = [condition[subset] for condition in batch.conditions]
    penalty = compute_gradient_penalty(critic, real[subset], fake[subset], rng, *conditions)
    return fake_scores.mean() - real_scores.mean() + PENALTY_WEIGHT * penalty


def compute_gradient_penalty(
    critic: Callable[..., Tensor],
    real: Tensor,
    fake: Tensor,
    rng: torch.Generator,
    *conditions: Tensor,
) -> Tensor:
    """E (|grad D| - 1)^2 at one uniform point on the segment between each real and fake sample.

    Only the fields are interpolated, but the gradient is also taken with respect to `conditions`.
    """
    weights = sample_uniform_like(real.flatten(1)[:, 0], rng).reshape(-1, *[1] * (real.ndim - 1))
    inputs = [
        tensor.detach().requires_grad_() for tensor in (real.lerp(fake, weights), *conditions)
    ]
    gradients = torch.autograd.grad(critic(*inputs).sum(), inputs, create_graph=True)
    flat_gradients = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1)
    # Unlike the square root of a sum of squares, `vector_norm` has a finite derivative at zero.
    return (torch.linalg.vector_norm(flat_gradients, dim=1) - 1).square().mean()
