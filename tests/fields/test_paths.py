import numpy as np
import pytest
import torch

from ganinverse.fields import pinned_paths


def test_shape_ends_and_seeding():
    state = torch.get_rng_state()
    paths = pinned_paths(3, seed=1)
    assert (paths.shape, paths.dtype) == ((3, 128), torch.float32)
    assert (paths[:, [0, -1]] == 0).all()
    assert pinned_paths(0, 3).shape == (0, 3)
    assert torch.equal(paths, pinned_paths(3, seed=1))
    assert not torch.equal(paths, pinned_paths(3, seed=2))
    assert not torch.equal(pinned_paths(3), pinned_paths(3))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "options", [{}, {"domain": (1, 2), "std": 3, "length": 0.7}, {"length": 300}, {"length": 0.01}]
)
def test_the_moments_are_those_of_the_conditioned_process(options):
    path_count = 40_000
    node_count = 33
    paths = pinned_paths(path_count, node_count, seed=0, **options).double().numpy()[:, 1:-1]
    x = np.linspace(*options.get("domain", (-7, 3)), node_count) / options.get("length", 1)
    kernel = options.get("std", 0.005**0.5) ** 2 * np.exp(-0.5 * (x[:, None] - x) ** 2)
    end_rows = kernel[[0, -1]]
    expected = (kernel - end_rows.T @ np.linalg.solve(end_rows[:, [0, -1]], end_rows))[1:-1, 1:-1]
    variance = expected.diagonal()
    assert (abs(paths.mean(0)) < 4.5 * np.sqrt(variance / path_count)).all()
    standard_error = np.sqrt((np.outer(variance, variance) + expected**2) / path_count)
    assert (abs(paths.T @ paths / path_count - expected) < 4.5 * standard_error).all()


@pytest.mark.parametrize(
    "overrides",
    [
        {"n": -1},
        {"n": 2.5},
        {"n": 10**9},
        {"nodes": 2},
        {"nodes": 10**6},
        {"domain": (3, -7)},
        {"domain": 10},
        {"std": -1},
        {"length": 0},
        {"seed": -1},
    ],
)
def test_invalid_options_are_refused(overrides):
    with pytest.raises(ValueError, match=rf"\b{next(iter(overrides))}(=| must| is)"):
        pinned_paths(**{"n": 2, **overrides})
