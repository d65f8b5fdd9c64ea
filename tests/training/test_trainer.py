import pytest
import torch
from torch import nn

from ganinverse.training.adversarial import AdversarialObjective
from ganinverse.training.objective import Objective, OptimizerConfig
from ganinverse.training.trainer import Trainer


class SequentialObjective(Objective):
    """Each loss is the sum of three scalar weights, which are recorded when it is computed."""

    def __init__(self):
        self.model = nn.ModuleDict({name: nn.ParameterList([torch.zeros(1)]) for name in "abc"})
        self.optimizer_configs = {
            name: OptimizerConfig(module, learning_rate=index + 1.0)
            for index, (name, module) in enumerate(self.model.items())
        }
        self.observed_weights = []

    def compute_losses(self, rng):
        for name in "caa":
            weights = torch.cat(list(self.model.parameters()))
            self.observed_weights.append(weights.tolist())
            yield name, weights.sum()


def test_each_loss_updates_only_its_optimizer_before_the_next_loss_is_computed():
    objective = SequentialObjective()
    trainer = Trainer(objective, torch.Generator(), use_bfloat16=False)
    assert trainer.step(progress=0.0, learning_rate_factor=0.5)
    # For a constant gradient, Adam's step equals its learning rate.
    expected = [[0, 0, 0], [0, 0, -1.5], [-0.5, 0, -1.5]]
    assert objective.observed_weights == [pytest.approx(row, abs=1e-4) for row in expected]


class CountingObjective(AdversarialObjective):
    """In place of a loss, each update yields its batch's index and whether that has gradients."""

    batch_count = 0

    def sample_batch(self, rng):
        self.batch_count += 1
        return self.batch_count, torch.is_grad_enabled()

    def compute_critic_loss(self, batch, rng):
        return batch

    def compute_generator_loss(self, batch):
        return batch


def test_the_generator_reuses_the_last_batch_of_the_critic():
    objective = CountingObjective()
    objective.critic_steps = objective.generator_steps = 2
    assert list(objective.compute_losses(torch.Generator())) == [
        ("critic", (1, False)),
        ("critic", (2, True)),
        ("generator", (2, True)),
        ("generator", (3, True)),
    ]
