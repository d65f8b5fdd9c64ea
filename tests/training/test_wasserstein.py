import pytest
import torch
from torch import nn

from ganinverse.training.wasserstein import (
    AdversarialBatch,
    compute_critic_loss,
    compute_gradient_penalty,
)

REAL, FAKE = torch.randn(2, 8, 28, 28, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


def test_the_penalty_is_the_squared_distance_of_the_gradient_norm_from_one(rng):
    assert compute_gradient_penalty(lambda x: x.sum((1, 2)) / 28, REAL, FAKE, rng) < 1e-10
    penalty = compute_gradient_penalty(lambda x: x.sum((1, 2)) / 14, REAL, FAKE, rng)
    assert penalty == pytest.approx(1, rel=1e-4)


def test_the_penalty_includes_the_gradient_in_the_condition(rng):
    def score_pair(fields, conditions):
        return (0.6 * fields + 0.8 * conditions).sum((1, 2)) / 28

    assert compute_gradient_penalty(score_pair, REAL, FAKE, rng, REAL) < 1e-10


def test_a_critic_whose_last_layer_is_zero_has_finite_gradients(rng):
    critic = nn.Sequential(nn.Flatten(), nn.Linear(784, 4), nn.Tanh(), nn.Linear(4, 1))
    nn.init.zeros_(critic[-1].weight)
    compute_critic_loss(critic, AdversarialBatch(REAL, FAKE), rng).backward()
    assert all(weight.grad.isfinite().all() for weight in critic.parameters())
