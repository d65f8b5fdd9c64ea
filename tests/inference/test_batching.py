import numpy as np
import pytest
import torch

import ganinverse as gi
from ganinverse.inference.batching import run_batched
from ganinverse.inference.log_density import LatentPosterior

PRIOR = gi.GaussianPrior(np.zeros(2), 1.0)
POSITIONS = torch.tensor([[0.5, -1.0]], dtype=torch.float64)


def make_density(problem, reading):
    return LatentPosterior(problem, PRIOR, torch.full((2,), reading)).create_log_density()


def test_runs_of_unequal_length_share_calls_and_get_their_own_gradients():
    row_counts = []
    problem = gi.InverseProblem(lambda x: row_counts.append(len(x)) or x, gi.GaussianNoise(std=1.0))

    async def evaluate_repeatedly(reading, repeat_count):
        density = make_density(problem, reading)
        return [(await density.evaluate(POSITIONS)).gradient for _ in range(repeat_count)]

    cases = [(1.0, 3), (2.0, 0), (-4.0, 2)]
    results = run_batched([evaluate_repeatedly(*case) for case in cases])
    assert row_counts == [2, 2, 1]
    for (reading, repeat_count), gradients in zip(cases, results, strict=True):
        torch.testing.assert_close(gradients, [reading - 2 * POSITIONS] * repeat_count)


def test_an_error_in_the_model_closes_every_run():
    def raise_error(fields):
        raise ArithmeticError("singular matrix")

    problem = gi.InverseProblem(raise_error, gi.GaussianNoise(std=1.0))
    coroutines = [make_density(problem, 0.0).evaluate(POSITIONS) for _ in range(2)]
    with pytest.raises(ArithmeticError, match="singular"):
        run_batched(coroutines)
    assert all(coroutine.cr_frame is None for coroutine in coroutines)
