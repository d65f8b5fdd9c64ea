import math

import numpy as np
import pytest
import torch
from scipy import fft, special

import forward_models as fm
from forward_models.burgers import cpu_solver
from ganinverse.fields import pinned_paths

TIMES = [0.0, 1e-3, 0.05, 0.3, 0.31, 2.0, 11.0, 50.0]


def solve_cole_hopf(model, states, point_count=4096):
    """u = -2 viscosity phi_x / phi, where phi obeys the heat equation between insulated ends."""
    left, right = model.domain
    interior_count = len(model.x) - 2
    k = torch.arange(point_count).double() * math.pi / (right - left)
    x = model.x - left
    midpoints = (torch.arange(point_count).double() + 0.5) * (right - left) / point_count
    sines = torch.outer(k[1 : interior_count + 1], x[1:-1]).sin()
    modes = states.double()[:, 1:-1] @ sines.T * 2 / (interior_count + 1)
    potential = (modes / k[1 : interior_count + 1]) @ torch.outer(
        k[1 : interior_count + 1], midpoints
    ).cos()
    phi = (potential / (2 * model.viscosity)).exp()
    spectrum = torch.fft.rfft(torch.cat([phi, phi.flip(1)], 1))[:, :point_count]
    cosines = (spectrum * torch.exp(-1j * k * midpoints[0])).real * torch.where(k > 0, 2, 1)
    cosines = cosines[:, None] * torch.exp(-model.viscosity * torch.outer(model.times, k**2))
    phases = torch.outer(k, x)
    return 2 * model.viscosity * ((cosines * k) @ phases.sin()) / (cosines @ phases.cos())


def build_sine(model, amplitude, mode=1):
    return amplitude * torch.linspace(0, mode * math.pi, len(model.x), dtype=torch.float64).sin()


def solve_steep_cole_hopf(model, states, point_count=4096):
    """`solve_cole_hopf` by the heat kernel, whose positive weights do not cancel for tiny phi."""
    left, right = model.domain
    viscosity = model.viscosity
    width = right - left
    x = model.x.numpy()[:, None] - left
    modes = fft.dst(states.double().numpy()[:, 1:-1], 1) / (len(x) - 1)
    k = np.arange(1, len(x) - 1) * np.pi / width
    potentials = (modes / k) @ np.cos(np.outer(k, np.arange(2 * point_count) * width / point_count))
    exact = np.empty((len(states), *model.output_shape))
    for index, time in enumerate(model.times.tolist()):
        kernel_radius = math.sqrt(2 * time * (np.ptp(potentials) + 80 * viscosity)) / width
        sources = np.arange(
            -int(kernel_radius * point_count), int((1 + kernel_radius) * point_count)
        )
        shift = x - sources * width / point_count
        for row, potential in enumerate(potentials):
            exponent = (potential[sources % (2 * point_count)] - shift**2 / (2 * time)) / (
                2 * viscosity
            )
            exact[row, index] = (special.softmax(exponent, axis=1) * shift).sum(1) / time
    return torch.from_numpy(exact)


def compute_relative_error(actual, exact):
    """The largest error, relative to the largest value of the same row at the same time."""
    return ((actual - exact).abs().amax(-1) / exact.abs().amax(-1)).max().item()


@pytest.mark.parametrize("std", [0.005**0.5, 1.0])
@pytest.mark.parametrize("times", [None, TIMES, [50.0]])
def test_pinned_paths_follow_cole_hopf(std, times):
    model = fm.Burgers(times=times)
    states = pinned_paths(8, std=std, seed=0).double()
    assert compute_relative_error(model(states), solve_cole_hopf(model, states)) < 1e-6


def test_strong_pinned_paths_follow_cole_hopf():
    model = fm.Burgers(times=[0.05, 0.5, 3.0])
    states = pinned_paths(3, std=5, seed=0).double()
    assert compute_relative_error(model(states), solve_steep_cole_hopf(model, states)) < 1e-6


def test_a_rough_state_on_another_domain_follows_cole_hopf():
    model = fm.Burgers(40, viscosity=0.1, domain=(2, 3.5), times=TIMES[:-1])
    states = torch.from_numpy(np.random.default_rng(0).uniform(0, 2, (3, 40)))
    assert torch.allclose(model.x, torch.linspace(2, 3.5, 40).double())
    assert compute_relative_error(model(states), solve_cole_hopf(model, states)) < 1e-6


@pytest.mark.parametrize(
    ("amplitude", "mode", "viscosity"),
    [(1, 1, 0.5), (10, 1, 0.5), (-10, 2, 0.5), (1, 2, 0.02), (5, 20, 0.1)],
)
def test_fronts_thinner_than_the_grid_are_accurate_at_the_nodes(amplitude, mode, viscosity):
    model = fm.Burgers(viscosity=viscosity, times=[0.05, 0.3, 2.0, 3.0])
    states = build_sine(model, amplitude, mode)[None]
    assert compute_relative_error(model(states), solve_steep_cole_hopf(model, states)) < 1e-6


def test_a_tighter_tolerance_gives_a_smaller_error():
    states = pinned_paths(3, std=1, seed=0).double()
    for tolerance in (1e-3, 1e-5, 1e-9, 1e-11):
        model = fm.Burgers(times=TIMES, tolerance=tolerance)
        assert compute_relative_error(model(states), solve_cole_hopf(model, states)) < max(
            tolerance, 1e-10
        )


@pytest.mark.parametrize(
    ("amplitude", "limit"),
    [(10, {"max_modes": 126}), (10, {"max_steps": 30}), (1e4, {"max_modes": 256}), (1e200, {})],
)
def test_a_row_beyond_the_limits_is_nan_and_does_not_affect_others(amplitude, limit):
    model = fm.Burgers(times=[0.0, 2.0], **limit)
    states = torch.stack([build_sine(model, amplitude), build_sine(model, 0.1)]).requires_grad_()
    readings = model(states)
    (gradient,) = torch.autograd.grad(readings.sum(), states, retain_graph=True)
    assert readings[0].isnan().all() and gradient[0].isnan().all()
    assert torch.equal(readings[1], model(states[1:])[0]) and gradient[1].isfinite().all()
    assert (torch.autograd.grad(readings[1].sum(), states)[0][0] == 0).all()


def test_the_step_is_of_fourth_order():
    model = fm.Burgers(34, viscosity=1, domain=(0, math.pi), times=[0.5])
    exact = fft.dst(solve_cole_hopf(model, build_sine(model, 2)[None])[0, 0, 1:-1].numpy(), 1) / 33
    errors = []
    for step_count in (32, 64, 128):
        state = 2 * np.eye(32)[0]
        coefficients = cpu_solver._compute_coefficients(0.5 / step_count, 32)
        for _ in range(step_count):
            cpu_solver._compute_step(state.copy(), 32, coefficients, np.empty((7, 32)), state)
        errors.append(abs(state - exact).max())
    assert -np.diff(np.log2(errors)) == pytest.approx([4, 4], abs=0.15)


@pytest.mark.parametrize("step", [1e-14, 1e-6, 0.01, 0.99, 1.0])
def test_the_coefficients_do_not_cancel(step):
    z = -step * np.arange(1, 6) ** 2
    s, weights = special.roots_sh_legendre(40)
    polynomials = [(1 - s) * (1 - 2 * s), 2 * s * (1 - s), s * (2 * s - 1)]
    exact = step * (np.array(polynomials) * weights) @ np.exp(np.outer(1 - s, z))
    np.testing.assert_allclose(cpu_solver._compute_coefficients(step, 5)[3:], exact, rtol=1e-11)


def test_energy_falls_at_the_viscous_rate():
    model = fm.Burgers(times=np.linspace(0.5, 1.5, 401))
    readings = model(pinned_paths(4, std=1.5, seed=0).double()).numpy()
    squares = fft.dst(readings[..., 1:-1], 1) ** 2
    energy = squares.sum(-1)
    dissipation = squares @ (np.arange(1, 127) * np.pi / 10) ** 2
    assert (np.diff(energy) < 0).all()
    rate = (energy[:, :-2] - energy[:, 2:]) / (2 / 400)
    np.testing.assert_allclose(rate, 2 * model.viscosity * dissipation[:, 1:-1], rtol=1e-4)


@pytest.mark.parametrize("std", [0.0, 0.005**0.5, 2.0])
def test_the_gradient_matches_finite_differences_and_cole_hopf(std):
    model = fm.Burgers(times=TIMES)
    states = pinned_paths(2, std=std, seed=0).double().requires_grad_()
    assert fm.check_gradient(model, states[0]) < 1e-7
    weights = torch.from_numpy(np.random.default_rng(0).normal(size=(2, *model.output_shape)))
    (actual,) = torch.autograd.grad(model(states), states, weights)
    (exact,) = torch.autograd.grad(solve_cole_hopf(model, states), states, weights)
    assert compute_relative_error(actual, exact) < 1e-5


def test_the_ends_are_ignored_and_time_zero_is_the_input():
    states = pinned_paths(2, seed=0).double()
    modified_states = states.clone()
    modified_states[:, 0] = 5
    modified_states[:, -1] = math.nan
    torch.testing.assert_close(
        fm.Burgers(times=[0])(modified_states)[:, 0], states, rtol=0, atol=1e-14
    )
    assert (fm.Burgers()(modified_states)[..., [0, -1]] == 0).all()


def test_extreme_but_solvable_cases():
    model = fm.Burgers(3, times=[1e-300, 1.0, 1e12])
    states = torch.tensor([[0, 1e-9, 0], [0, 1e-200, 0], [0, 1, 0]], dtype=torch.float64)
    decay = model(states)[..., 1] / states[:, 1:2]
    assert decay[:2, 1].tolist() == pytest.approx([math.exp(-0.5 * (math.pi / 10) ** 2)] * 2)
    assert decay[:, 0].tolist() == pytest.approx([1] * 3)
    assert decay[:, 2].abs().max() < 1e-12


@pytest.mark.parametrize(
    "overrides",
    [
        {"nodes": 2},
        {"nodes": 10**6},
        {"viscosity": 0},
        {"times": 5.0},
        {"times": []},
        {"times": [-1, 0]},
        {"times": [0, 2, 2]},
        {"times": [0, math.inf]},
        {"times": np.arange(10**6)},
        {"domain": (3, -7)},
        {"domain": 10},
        {"tolerance": 0.1},
        {"max_modes": 64},
        {"max_steps": 0},
    ],
)
def test_invalid_options_are_named_in_the_error(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        fm.Burgers(**overrides)


def test_too_large_a_batch_is_refused():
    with pytest.raises(ValueError, match="at most 32,768 at a time"):
        fm.Burgers()(torch.zeros(128).expand(10**6, 128))
