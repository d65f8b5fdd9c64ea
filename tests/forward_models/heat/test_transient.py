import numpy as np
import pytest
import torch

import forward_models as fm


def compute_diffusivity(x, y):
    return 0.2 + 0.1 * np.sin(x) * np.cos(y / 2)


def sample_noise(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def test_converges_in_space_to_an_exact_mode_of_a_varying_diffusivity():
    # With diffusivity (1 + x)^2, sin(pi log2(1 + x)) / sqrt(1 + x) is a mode in x; one in y would
    # not separate, so the domain is so tall that its middle is one-dimensional.
    errors = []
    for node_count in (17, 33, 65):
        x = np.linspace(0, 1, node_count)
        mode = np.sin(np.pi * np.log2(1 + x)) / np.sqrt(1 + x)
        model = fm.TransientHeat(
            (21, node_count),
            diffusivity=lambda x, y: (1 + x) ** 2,
            time=0.05,
            length=(1, 40),
            steps=200,
        )
        exact = mode * np.exp(-0.05 * (0.25 + (np.pi / np.log(2)) ** 2))
        errors.append(np.abs(model(np.tile(mode, (1, 21, 1)))[0, 10].numpy() - exact).max())
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 2, atol=0.1)


def test_agrees_with_the_sine_series_for_a_constant_diffusivity():
    fields = sample_noise(2, 49, 65)
    expected = fm.BackwardHeat((49, 65), diffusivity=0.64)(fields)
    actual = fm.TransientHeat((49, 65), diffusivity=0.64)(fields)
    assert (actual - expected).norm() < 0.005 * expected.norm()


def test_converges_at_second_order_in_time_on_a_rough_state():
    *coarse, fine = (
        fm.TransientHeat((20, 27), diffusivity=compute_diffusivity, steps=steps)(
            sample_noise(1, 20, 27)
        )
        for steps in (16, 32, 64, 2048)
    )
    errors = [(state - fine).abs().max() for state in coarse]
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 2, atol=0.1)


@pytest.mark.parametrize("time", [1e-4, 1e-2, 1.0, 30.0])
def test_an_impulse_diffuses_without_oscillation(time):
    impulse = torch.zeros(1, 41, 41, dtype=torch.float64)
    impulse[0, 20, 20] = 1
    final = fm.TransientHeat((41, 41), diffusivity=0.2, time=time)(impulse)[0]
    assert final.min() >= -1e-12 * final.max()
    assert (final[20, 20:].diff() <= 1e-12 * final.max()).all()


def test_adjoint_identity_and_second_derivatives():
    model = fm.TransientHeat((7, 10), diffusivity=10 ** sample_noise(7, 10), time=0.3)
    x = sample_noise(9, 7, 10, seed=1).requires_grad_()
    y = sample_noise(9, 7, 10, seed=2)
    product = (model(x) * y).sum()
    (adjoint,) = torch.autograd.grad(product, x)
    assert (x * adjoint).sum().item() == pytest.approx(product.item(), rel=1e-12)
    assert torch.autograd.gradgradcheck(lambda x: model(x) ** 2, x[:1], y[:1].requires_grad_())


def test_boundary_nodes_are_ignored_and_only_the_invalid_row_is_nan():
    model = fm.TransientHeat((8, 9), diffusivity=compute_diffusivity)
    fields = sample_noise(3, 8, 9)
    expected = model(fields)
    fields[0, 0] = 100
    fields[1, 3, 3] = torch.inf
    final = model(fields)
    assert torch.equal(final[::2], expected[::2])
    assert final[1].isnan().all()
    assert not final[0, [0, -1]].any()


def test_upper_origin_flips_the_arrays():
    lower, upper = (
        fm.TransientHeat((8, 9), diffusivity=compute_diffusivity, origin=origin)
        for origin in ("lower", "upper")
    )
    torch.testing.assert_close(
        upper(sample_noise(1, 8, 9).flip(1)).flip(1), lower(sample_noise(1, 8, 9))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"diffusivity": lambda x, y: x}, "above zero everywhere"),
        ({"diffusivity": np.ones((9, 8))}, r"\(8, 9\).*\(9, 8\)"),
        ({"diffusivity": np.pad([[1e20]], [(4, 3), (4, 4)], constant_values=1)}, "contrast"),
        ({"steps": 10**9}, "steps"),
        ({"time": 0}, "time"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fm.TransientHeat((8, 9), **{"diffusivity": 1.0, **options})
