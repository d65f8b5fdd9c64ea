import math

import pytest
import torch
from torch import nn

from ganinverse.runtime.budget import Budget
from ganinverse.storage.checkpoint import Checkpoint
from ganinverse.training.adversarial import AdversarialObjective
from ganinverse.training.loop import TrainingConfig, train_model
from ganinverse.training.objective import OptimizerConfig
from ganinverse.training.wasserstein import (
    AdversarialBatch,
    compute_adversarial_loss,
    compute_critic_loss,
)


class ShiftObjective(AdversarialObjective):
    """A linear WGAN whose generator has to learn a bias of 3. Later batches may be NaN."""

    def __init__(self, first_nan_batch=math.inf):
        self.model = nn.Linear(1, 1)
        self.critic = nn.Linear(1, 1)
        for layer in (self.model, self.critic):
            nn.init.ones_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.optimizer_configs = {
            "generator": OptimizerConfig(self.model, 0.02, (0.0, 0.99)),
            "critic": OptimizerConfig(self.critic, 0.02, (0.0, 0.99)),
        }
        self.first_nan_batch = first_nan_batch
        self.batch_count = 0

    def sample_batch(self, rng):
        self.batch_count += 1
        noise, latent = torch.randn(2, 64, 1, generator=rng)
        shift = 3 if self.batch_count < self.first_nan_batch else math.nan
        return AdversarialBatch(noise + shift, self.model(latent))

    def compute_critic_loss(self, batch, rng):
        return compute_critic_loss(self.critic, batch, rng)

    def compute_generator_loss(self, batch):
        return compute_adversarial_loss(self.critic, batch)


def run_training(objective, validation_metric, steps=200, **config):
    return train_model(
        objective,
        validation_metric,
        TrainingConfig(**config),
        Budget(steps=steps),
        checkpoint=Checkpoint(),
        rng=torch.Generator().manual_seed(0),
    )


def test_the_weights_with_the_best_validation_score_are_returned():
    model, record = run_training(ShiftObjective(), lambda model: abs(model.bias.item() - 1))
    assert 0 < record.best_step < record.steps == 200
    assert not record.diverged
    assert abs(model.bias.item() - 1) == min(record.scores.values()) < 0.2


def test_without_averaging_the_last_weights_are_returned():
    objective = ShiftObjective()
    model, record = run_training(objective, lambda model: model.bias.item(), 20, use_ema=False)
    assert record.best_step == 20
    assert model.bias.item() == objective.model.bias.item() > 0


def test_a_non_finite_loss_stops_training_and_returns_the_last_finite_weights():
    with pytest.warns(RuntimeWarning, match="stopped at step 60"):
        model, record = run_training(ShiftObjective(60), lambda model: -model.bias.item())
    assert record.best_step == record.steps == 59
    assert record.diverged
    assert 0.5 < model.bias.item() < 3


@pytest.mark.parametrize(("tolerance", "is_last_step_best"), [(0.0, False), (0.2, True)])
def test_later_weights_are_preferred_within_the_score_tolerance(tolerance, is_last_step_best):
    scores = iter([5.0, 1.0, *[1.1] * 50])
    _, record = run_training(
        ShiftObjective(), lambda _: next(scores), 40, score_tolerance=tolerance
    )
    assert (record.best_step == 40) == is_last_step_best


def test_training_stops_early_if_the_score_does_not_improve():
    _, record = run_training(ShiftObjective(), lambda _: 1.0, early_stopping_steps=20)
    assert record.best_step == 0
    assert 20 < record.steps < 50
