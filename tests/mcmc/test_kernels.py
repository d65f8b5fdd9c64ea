import json
import math

import numpy as np
import pytest
import torch

from ganinverse import mcmc

both_kernels = pytest.mark.parametrize("kernel", ["hmc", "nuts"])


def sample_starts(chains, dimension, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(chains, dimension, generator=rng, dtype=torch.float64)


def make_gaussian_density(covariance):
    precision = torch.linalg.inv(torch.as_tensor(covariance, dtype=torch.float64))
    return lambda x: -0.5 * ((x @ precision) * x).sum(1)


def compute_normal_log_density(x):
    return -0.5 * x.square().sum(1)


def assert_means(values, expected, reference_error=0.0):
    """Each quantity's mean is within 4 Monte Carlo errors, and that error is small."""
    error = mcmc.diagnose(values).mcse
    assert (error < 0.06 * values.std((0, 1))).all()
    deviation = (values.mean((0, 1)) - torch.as_tensor(expected)).abs()
    assert (deviation < 4 * (error**2 + reference_error**2).sqrt()).all(), deviation / error


@both_kernels
def test_stds_and_correlation_of_a_gaussian(kernel):
    run = mcmc.sample(
        make_gaussian_density([[1, 1], [1, 4]]),
        sample_starts(32, 2),
        draws=250,
        warmup=80,
        seed=0,
        kernel=kernel,
    )
    x, y = run.values.unbind(2)
    assert_means(torch.stack([x, y, x * x, y * y, x * y], 2), [0, 0, 1, 4, 1])
    assert run.diagnostics.converged


@both_kernels
def test_coarse_steps_are_corrected(kernel):
    # Without the accept step, leapfrog at this step size inflates the variance by far more.
    run = mcmc.sample(
        compute_normal_log_density,
        sample_starts(64, 1),
        draws=300,
        warmup=60,
        seed=1,
        kernel=kernel,
        target_acceptance=0.6,
    )
    assert run.step_size.median() > 1
    assert_means(run.values.square(), [1.0])


@both_kernels
def test_a_correlation_of_0_99999_with_default_settings(kernel):
    rho = 0.99999
    run = mcmc.sample(
        make_gaussian_density([[1, rho], [rho, 1]]), sample_starts(8, 2), seed=0, kernel=kernel
    )
    x, y = run.values.unbind(2)
    assert_means(torch.stack([x, x * x, (x - y) ** 2 / (2 - 2 * rho)], 2), [0, 1, 1])
    assert run.diagnostics.converged


@both_kernels
def test_a_large_constant_changes_nothing(kernel):
    run = mcmc.sample(
        lambda x: compute_normal_log_density(x) + 1e7,
        sample_starts(32, 1).float(),
        draws=200,
        warmup=50,
        seed=0,
        kernel=kernel,
    )
    assert_means(torch.cat([run.values, run.values**2], 2).double(), [0, 1])
    assert run.diagnostics.converged


def test_a_density_rounded_too_coarsely_is_not_converged():
    run = mcmc.sample(
        lambda x: compute_normal_log_density(x.float()) + 1e7,
        sample_starts(16, 1),
        draws=100,
        warmup=30,
        seed=0,
    )
    assert not run.diagnostics.converged
    assert "float64" in run.diagnostics.warnings[0]


@both_kernels
def test_a_start_at_the_mode_with_a_long_warm_up(kernel):
    run = mcmc.sample(
        compute_normal_log_density,
        torch.zeros(16, 1),
        draws=300,
        warmup=1000,
        seed=0,
        kernel=kernel,
    )
    assert ((run.step_size > 0.1) & (run.step_size < 3)).all()
    assert_means(run.values.double().square(), [1.0])


@both_kernels
@pytest.mark.slow
def test_nan_rejects_one_step_and_the_other_chains_continue(kernel):
    def compute_truncated_density(x):
        return torch.where(x[:, 0] < 1, compute_normal_log_density(x), math.nan)

    run = mcmc.sample(
        compute_truncated_density,
        -sample_starts(32, 1).abs(),
        draws=400,
        warmup=80,
        seed=0,
        kernel=kernel,
    )
    assert run.failures > 0
    assert run.values.max() < 1
    assert any("rejected" in warning for warning in run.diagnostics.warnings)
    assert_means(run.values, [-0.2876])


@both_kernels
def test_a_seed_repeats_the_run_and_preserves_the_global_generator(kernel):
    state = torch.get_rng_state()
    first, second, other = (
        mcmc.sample(
            compute_normal_log_density,
            torch.zeros(3, 2),
            draws=10,
            warmup=20,
            seed=seed,
            kernel=kernel,
        ).values
        for seed in (5, 5, 6)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, other)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("density", "initial", "cause"),
    [
        (compute_normal_log_density, torch.zeros(3), "chains, d"),
        (lambda x: -x.square().sum(), torch.zeros(3, 2), "one value for each chain"),
        (lambda x: compute_normal_log_density(x).detach(), torch.zeros(3, 2), "no gradient"),
        (lambda x: x.log().sum(1), -torch.ones(3, 2), "chain 0"),
    ],
)
def test_bad_input_names_its_cause(density, initial, cause):
    with pytest.raises(ValueError, match=cause):
        mcmc.sample(density, initial)


def make_eight_schools_model(data):
    y, sigma = (torch.tensor(data[name], dtype=torch.float64) for name in ("y", "sigma"))

    def transform_parameters(x):
        mu, tau = x[..., 8:9], x[..., 9:].exp()
        return torch.cat([mu + tau * x[..., :8], mu, tau], -1)

    def compute_log_density(x):
        theta, mu, tau = transform_parameters(x).split([8, 1, 1], 1)
        prior = (
            compute_normal_log_density(x[:, :8])
            + compute_normal_log_density(mu / 5)
            - (tau[:, 0] / 5).square().log1p()
        )
        return prior + x[:, 9] + compute_normal_log_density((y - theta) / sigma)

    return (
        compute_log_density,
        transform_parameters,
        [*(f"theta[{i}]" for i in range(1, 9)), "mu", "tau"],
    )


def make_kidiq_model(data):
    score, iq = (torch.tensor(data[name], dtype=torch.float64) for name in ("kid_score", "mom_iq"))

    def compute_log_density(x):
        sigma = x[:, 2:].exp()
        prior = x[:, 2] - (sigma[:, 0] / 2.5).square().log1p()
        return (
            prior
            - len(iq) * x[:, 2]
            + compute_normal_log_density((score - x[:, :1] - x[:, 1:2] * iq) / sigma)
        )

    return (
        compute_log_density,
        lambda x: torch.cat([x[..., :2], x[..., 2:].exp()], -1),
        ["beta[1]", "beta[2]", "sigma"],
    )


@pytest.mark.slow
@both_kernels
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("eight_schools-eight_schools_noncentered", make_eight_schools_model),
        ("kidiq-kidscore_momiq", make_kidiq_model),
    ],
)
def test_posteriordb_references(reference_data, name, model, kernel):
    directory = reference_data / "posteriordb" / name
    density, transform_parameters, names = model(json.loads((directory / "data.json").read_text()))
    with np.load(directory / "reference_draws.npz") as file:
        columns = [list(file["names"]).index(name) for name in names]
        reference = torch.from_numpy(file["draws"][..., columns]).double()
    run = mcmc.sample(density, sample_starts(16, len(names)), seed=0, kernel=kernel)
    assert run.diagnostics.converged

    def compute_moments(values):
        return torch.cat([values, (values - reference.mean((0, 1))).square()], 2)

    expected = compute_moments(reference)
    assert_means(
        compute_moments(transform_parameters(run.values)),
        expected.mean((0, 1)),
        mcmc.diagnose(expected).mcse,
    )
