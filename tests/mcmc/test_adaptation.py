import math

import pytest
import torch

from ganinverse.mcmc.adaptation import extend_trajectories
from ganinverse.mcmc.base import KernelParameters
from ganinverse.mcmc.metric import Metric


@pytest.mark.parametrize(("std", "expected_length"), [(1.0, 1.0), (6.0, 3 * math.pi)])
def test_trajectories_extend_to_the_widest_direction_within_chains(std, expected_length):
    positions = torch.randn(8, 400, 30, generator=torch.Generator().manual_seed(0)).double()
    positions[..., 0] *= std
    positions[::2, :, 1] += 100  # A second mode, which longer trajectories would not reach.
    metric = Metric.from_diagonal(torch.full((30,), 2.0).double())
    parameters = KernelParameters(metric, torch.full((8,), 0.1), 1.0, 127)
    extended = extend_trajectories(parameters, 2 * positions)
    assert extended.trajectory_length == pytest.approx(expected_length, rel=0.1)
