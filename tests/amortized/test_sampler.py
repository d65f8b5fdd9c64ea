import math
import warnings

import numpy as np
import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.networks.unet import ConditionalInstanceNorm

pytestmark = pytest.mark.filterwarnings("ignore:.*spread has collapsed")
SMALL_NETWORK = {"width": 8, "batch_size": 16, "seed": 0}


def make_heat_problem(shape=(14, 14), std=0.3):
    return gi.InverseProblem(fm.BackwardHeat(shape, diffusivity=0.3), gi.GaussianNoise(std=std))


@pytest.fixture(scope="module")
def rectangles():
    fields = gi.fields.rectangles(2000, (14, 14), seed=0)
    problem = make_heat_problem()
    # A smaller network's spread is too narrow to be trusted.
    options = {"width": 16, "batch_size": 32, "steps": 250, "seed": 0}
    return gi.train_amortized(fields, problem=problem, gaps=0.4, **options), problem


def make_linear_pairs(n, std=0.1):
    rng = np.random.default_rng(0)
    matrix = np.array([[1.0, 0.5], [0.0, 0.1], [1.0, 0.6]])
    theta = rng.normal(size=(n, 2))
    return matrix, theta, rng.normal(theta @ matrix.T, std)


def test_a_linear_gaussian_problem_gets_its_mean_and_std_in_any_units():
    matrix, theta, x = make_linear_pairs(5000)
    units = np.array([1e-6, 1e5])
    offset = 1e6
    sampler = gi.train_amortized(theta * units, measurements=x + offset, steps=200, seed=0)
    covariance = np.linalg.inv(np.eye(2) + matrix.T @ matrix / 0.1**2)
    y = matrix @ [0.5, -0.3]
    std = np.sqrt(covariance.diagonal())
    posterior = sampler.sample(y + offset, draws=5000, seed=0)
    draws = posterior.samples.numpy() / units
    assert (abs(draws.mean(0) - covariance @ matrix.T @ y / 0.1**2) < 0.2 * std).all()
    np.testing.assert_allclose(draws.std(0), std, rtol=0.12)
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(covariance[0, 1] / std.prod(), abs=0.03)
    assert posterior.diagnostics.trusted


@pytest.mark.slow
def test_two_moons_has_both_crescents_with_equal_mass():
    rng = np.random.default_rng(0)
    theta = rng.uniform(-1, 1, (50_000, 2))
    angle = rng.uniform(-math.pi / 2, math.pi / 2, 50_000)
    radius = rng.normal(0.1, 0.01, 50_000)

    def compute_center(theta):
        return np.stack(
            [0.25 - abs(theta.sum(1)) / 2**0.5, (theta[:, 1] - theta[:, 0]) / 2**0.5], 1
        )

    x = compute_center(theta) + (radius * [np.cos(angle), np.sin(angle)]).T
    y = np.array([-0.3, 0.1])
    draws = (
        gi.train_amortized(theta, measurements=x, steps=2000, seed=0)
        .sample(y, draws=4000, seed=0)
        .samples.numpy()
    )
    assert (draws.sum(1) > 0).mean() == pytest.approx(0.5, abs=0.07)
    assert (abs(np.linalg.norm(y - compute_center(draws), axis=1) - 0.1) < 0.03).mean() > 0.9


@pytest.mark.slow
def test_rectangles_against_the_enumerated_posterior():
    all_fields = gi.fields.all_rectangles().double()
    problem = gi.InverseProblem(
        fm.BackwardHeat((28, 28), diffusivity=0.64), gi.GaussianNoise(std=1.0)
    )
    sampler = gi.train_amortized(
        gi.fields.rectangles(8000, seed=0), problem=problem, steps=1200, seed=0
    )
    measurements = problem.simulate(gi.fields.rectangles(32, seed=1), seed=1)
    weights = (
        -0.5
        * torch.cdist(measurements.flatten(1).double(), problem.model(all_fields).flatten(1)) ** 2
    ).softmax(1)
    mean = weights @ all_fields.flatten(1)
    std = (weights @ all_fields.flatten(1) ** 2 - mean**2).clamp(min=0).sqrt()
    posteriors = sampler.sample(measurements, seed=0)
    assert (
        torch.stack([posterior.mean.flatten() for posterior in posteriors]) - mean
    ).norm() < 0.08 * mean.norm()
    assert (
        torch.stack([posterior.std.flatten() for posterior in posteriors]) - std
    ).norm() < 0.25 * std.norm()


def test_a_collapsed_spread_is_flagged():
    fields = gi.fields.rectangles(400, (14, 14), seed=0)
    with pytest.warns(RuntimeWarning, match="spread has collapsed"):
        sampler = gi.train_amortized(fields, problem=make_heat_problem(), steps=1, **SMALL_NETWORK)
    with pytest.warns(gi.UntrustedWarning, match="spread has collapsed"):
        assert not sampler.sample(
            make_heat_problem().simulate(fields[0], seed=0)
        ).diagnostics.trusted


def test_held_out_fields_are_recovered_with_calibrated_error_bars(rectangles):
    sampler, problem = rectangles
    fields = gi.fields.rectangles(60, (14, 14), seed=5)
    calibration = gi.calibrate(sampler, problem, fields, draws=50, seed=0)
    assert calibration.rms_error < 0.6 * fields.var(0).mean().sqrt()
    assert 0.75 < calibration.spread_ratio < 1.3
    assert calibration.trusted > 0.95


def test_the_trained_network_improves_on_its_linear_estimate(rectangles):
    sampler, problem = rectangles
    fields = gi.fields.rectangles(60, (14, 14), seed=5)
    measurements = problem.simulate(fields, seed=0).to(sampler.device)
    conditioner = sampler.conditioner
    with torch.no_grad():
        condition = conditioner(measurements)
        rng = torch.Generator(sampler.device).manual_seed(0)
        network_mean = conditioner.generate_fields(sampler.generator, condition, 8, rng).mean(1)
    network_error, linear_error = (
        (conditioner.scaling.restore_units(estimate).cpu().clamp(0, 4) - fields).norm()
        for estimate in (network_mean, condition.estimate)
    )
    assert network_error < 0.6 * linear_error


def test_an_out_of_distribution_measurement_is_flagged(rectangles):
    sampler, problem = rectangles
    radius = torch.hypot(*torch.meshgrid(*[torch.linspace(-1, 1, 14)] * 2, indexing="ij"))
    ring = 4.0 * ((radius > 0.5) & (radius < 0.8))
    in_distribution = problem.simulate(gi.fields.rectangles(1, (14, 14), seed=3)[0], seed=0)
    with pytest.warns(gi.UntrustedWarning, match="2 of 3.*outside the training distribution"):
        posteriors = sampler.sample(
            torch.stack([in_distribution, problem.simulate(ring, seed=0), 3 * in_distribution]),
            draws=20,
            seed=0,
        )
    assert [posterior.diagnostics.trusted for posterior in posteriors] == [True, False, False]


def test_gaps_widen_the_posterior_and_too_many_are_refused(rectangles, tmp_path):
    sampler, problem = rectangles
    fields = gi.fields.rectangles(20, (14, 14), seed=3)
    complete = problem.simulate(fields, seed=0)
    incomplete = complete.clone()
    incomplete[:, :, :5] = math.nan
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        complete_posteriors, incomplete_posteriors = (
            sampler.sample(y, draws=100, seed=0) for y in (complete, incomplete)
        )
    assert sum(posterior.diagnostics.trusted for posterior in incomplete_posteriors) >= 18
    assert sum(posterior.std[:, :6].norm() for posterior in incomplete_posteriors) > sum(
        posterior.std[:, :6].norm() for posterior in complete_posteriors
    )
    assert (
        0.7
        < gi.calibrate(sampler, None, fields, measurements=incomplete, seed=0).spread_ratio
        < 1.3
    )
    assert (
        "70 of 196" in gi.write_report(incomplete_posteriors[0], tmp_path / "gaps.html").read_text()
    )
    incomplete[:, :, :8] = math.nan
    with pytest.raises(ValueError, match=r"at most 40% missing.*gaps=0\.6"):
        sampler.sample(incomplete)


def test_many_draws_are_streamed_and_repeatable(rectangles, monkeypatch):
    sampler, problem = rectangles
    y = problem.simulate(gi.fields.rectangles(1, (14, 14), seed=3)[0], seed=0)
    stored = sampler.sample(y, draws=1500, seed=1)
    monkeypatch.setattr("ganinverse.amortized.sampler.MAX_STORED_VALUES", 100)
    streamed = sampler.sample(y, draws=1500, seed=1)
    assert torch.equal(streamed.mean, stored.mean)
    torch.testing.assert_close(streamed.interval(0.5), stored.interval(0.5), atol=0.03, rtol=0)
    assert torch.equal(streamed.samples, stored.samples)
    assert not torch.is_autocast_enabled("cpu")


def test_locality_matches_the_gain_matrix_of_a_linear_posterior():
    matrix, theta, x = make_linear_pairs(5000)
    sampler = gi.train_amortized(theta, measurements=x, steps=100, seed=0)
    gain = np.linalg.solve(0.1**2 * np.eye(2) + matrix.T @ matrix, matrix.T)
    np.testing.assert_allclose(
        gi.locality(sampler, x[:100], [0, 1], seed=0), abs(gain), rtol=0.25, atol=0.1
    )


def test_locality_peaks_near_its_pixel_and_is_drawn(rectangles):
    sampler, problem = rectangles
    measurements = problem.simulate(gi.fields.rectangles(20, (14, 14), seed=3), seed=0)
    pixels = [(3, 7), (7, 10)]
    maps = gi.locality(sampler, measurements, pixels, latents=2, seed=0)
    for pixel, values in zip(pixels, maps, strict=True):
        assert math.dist(pixel, divmod(int(values.argmax()), 14)) < 3
    assert len(gi.plot_locality(sampler, maps, pixels).axes) == 2
    with pytest.raises(ValueError, match="indices into a field"):
        gi.locality(sampler, measurements, [(3, 14)])


def make_model_and_noise(name):
    shape = (13, 18)
    points = np.random.default_rng(0).random((70, 2))
    gaussian = gi.GaussianNoise(std=0.01)
    radon = fm.Radon(shape, angles_deg=np.arange(6) * 30.0)
    heat = fm.BackwardHeat(shape, diffusivity=0.1)
    return {
        "sinogram": lambda: (radon, gaussian),
        "counts": lambda: (radon, gi.PoissonNoise(1e4, attenuation=0.05)),
        "sensors": lambda: (fm.HeatConduction(shape, sensors=points), gi.GaussianNoise(std=0.001)),
        "linear sensors": lambda: (fm.Sensors(heat, 6 * points), gi.StudentTNoise(0.01)),
        "mask": lambda: (fm.Masked(heat, np.indices(shape).sum(0) % 3 > 0), gaussian),
        "load cases": lambda: (
            fm.HeatConduction(shape, source=[10.0, lambda x, y: 20 * x]),
            gaussian,
        ),
        "function": lambda: (lambda x: x[:, ::2, ::2].sqrt(), gi.UnknownLevel(gaussian, within=3)),
    }[name]()


@pytest.mark.parametrize(
    "name", ["sinogram", "counts", "sensors", "linear sensors", "mask", "load cases", "function"]
)
def test_the_conditioner_extracts_the_field_from_measurements_off_the_grid(name):
    """The accuracy is the linear estimator's, so the network needs no training."""
    fields = gi.fields.inclusions(700, (13, 18), radius=0.3, margin=0.2, seed=0)
    problem = gi.InverseProblem(*make_model_and_noise(name), input_shape=(13, 18))
    sampler = gi.train_amortized(
        fields[20:],
        problem=problem,
        steps=3,
        gaps=0.2 * (name in ("mask", "counts")),
        **SMALL_NETWORK,
    )
    calibration = gi.calibrate(sampler, problem, fields[:20], draws=4, seed=0)
    assert calibration.rms_error < 0.75 * fields.var(0).mean().sqrt()
    assert (
        gi.locality(sampler, problem.simulate(fields[0], seed=0), [(6, 9)], latents=1)
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("objective", ["scored", "plain"])
def test_steps_and_a_seed_repeat_training_and_preserve_the_global_rng(objective):
    fields = gi.fields.rectangles(100, (14, 14), seed=0)
    rng_state = torch.get_rng_state()
    first, second = (
        gi.train_amortized(
            fields, problem=make_heat_problem(), steps=3, objective=objective, **SMALL_NETWORK
        )
        for _ in range(2)
    )
    y = make_heat_problem().simulate(fields[0], seed=0)
    draws = first.sample(y, draws=5, seed=0).samples
    assert torch.equal(draws, second.sample(y, draws=5, seed=0).samples)
    assert not torch.equal(draws, second.sample(y, draws=5, seed=1).samples)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert (draws[:, 0] == 0).all()
    assert 0 <= draws.min() < draws.max() <= 4
    torch.testing.assert_close(
        second.double().sample(y, draws=50, seed=0).mean.float(), draws.mean(0), atol=0.5, rtol=0
    )


def test_each_example_is_solved_once():
    batch_sizes = []

    def predict_squares(fields):
        batch_sizes.append(len(fields))
        return fields.square()

    problem = gi.InverseProblem(predict_squares, gi.GaussianNoise(std=0.1))
    gi.train_amortized(make_linear_pairs(200)[1], problem=problem, steps=20, **SMALL_NETWORK)
    assert sum(batch_sizes) == 200 + 20  # and one draw for each held-out pair


@pytest.mark.parametrize("stored", [True, False])
def test_training_and_calibration_drop_the_same_non_finite_pairs_with_a_warning(stored):
    _, theta, x = make_linear_pairs(200)
    theta[3, 0] = x[99, 0] = np.nan
    theta[50, 1] = np.inf
    x[150, 2] = -np.inf
    theta[[99, 150], 0] = -9
    problem = gi.InverseProblem(
        lambda t: (t + 8).log(), gi.GaussianNoise(std=0.01), input_shape=(2,)
    )
    source = {"measurements": x} if stored else {"problem": problem}
    with pytest.warns(RuntimeWarning, match="4 of 200 pairs"):
        sampler = gi.train_amortized(theta, **source, steps=3, **SMALL_NETWORK)
    with pytest.warns(RuntimeWarning, match="4 of 200 pairs"):
        calibration = gi.calibrate(
            sampler,
            source.get("problem"),
            theta,
            measurements=source.get("measurements"),
            draws=4,
            seed=0,
        )
    assert calibration.cases == 196
    assert math.isfinite(calibration.rms_error)
    assert list(calibration.warnings) == sampler.record.warnings


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either problem="),
        ({"problem": make_heat_problem(), "measurements": np.ones((50, 3))}, "not both"),
        ({"measurements": np.eye(49)}, r"50 fields.*\(49, 49\)"),
        ({"measurements": np.ones((50, 3))}, "same measurement"),
        ({"measurements": np.full((50, 3), np.nan)}, "0 remain"),
        ({"problem": make_heat_problem((14, 15))}, r"\(14, 15\).*\(14, 14\)"),
        (
            {"problem": gi.InverseProblem(fm.HeatConduction((14, 14)), gi.GaussianNoise(std=1))},
            "positive",
        ),
        ({"problem": make_heat_problem(), "gaps": 30}, "gaps"),
        ({"problem": make_heat_problem(), "objective": "energy"}, "'scored', 'plain'"),
    ],
)
def test_invalid_input_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        gi.train_amortized(gi.fields.rectangles(50, (14, 14), seed=0), steps=1, **options)


def test_a_network_without_gap_training_refuses_gaps_and_wrong_shapes():
    _, theta, x = make_linear_pairs(100)
    sampler = gi.train_amortized(theta, measurements=x, steps=1, **SMALL_NETWORK)
    with pytest.raises(ValueError, match=r"none missing.*gaps=0\.4"):
        sampler.sample([0.0, np.nan, 0.0])
    with pytest.raises(ValueError, match=r"\(3,\).*\(3, 1\)"):
        sampler.sample(np.zeros((3, 1)))


def test_conditional_instance_norm_is_torchs_norm_scaled_and_shifted():
    rng = torch.Generator().manual_seed(0)
    norm = ConditionalInstanceNorm(3)
    features = torch.randn(2, 3, 4, 5, generator=rng)
    style = torch.randn(2, norm.affine.in_features, generator=rng)
    scale, shift = norm.affine(style)[..., None, None].chunk(2, 1)
    torch.testing.assert_close(
        norm(features, style), torch.nn.functional.instance_norm(features) * (1 + scale) + shift
    )


def test_a_users_attributes_are_not_taken_for_a_forward_models(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Identity()
            self.sensors = torch.tensor([40, 70, 90])
            self.extent = 3.0

        def forward(self, fields):
            return self.linear(fields.log().flatten(1))[:, self.sensors]

    fields = gi.fields.inclusions(100, (12, 12), seed=0)
    problem = gi.InverseProblem(Model(), gi.GaussianNoise(std=0.1), input_shape=(12, 12))
    sampler = gi.train_amortized(fields, problem=problem, steps=2, **SMALL_NETWORK)
    posterior = sampler.sample(problem.simulate(fields[0], seed=0), draws=10, seed=0)
    assert posterior.mean.isfinite().all()
    assert gi.write_report(posterior, tmp_path / "r.html").stat().st_size > 0


@pytest.mark.filterwarnings("ignore::ganinverse.UntrustedWarning")
@pytest.mark.parametrize("shape", [(3,), (10, 10)])
def test_both_routes_work_with_float64_as_the_default_dtype(shape):
    torch.set_default_dtype(torch.float64)
    try:
        fields = torch.rand(100, *shape, generator=torch.Generator().manual_seed(0))
        problem = gi.InverseProblem(torch.sin, gi.GaussianNoise(std=0.1))
        prior = gi.train_prior(fields, steps=2, seed=0)
        sampler = gi.train_amortized(fields, problem=problem, steps=3, gaps=0.2, **SMALL_NETWORK)
        first = gi.sample_posterior(
            problem, prior, fields[0].sin(), seed=0, draws=4, warmup=4, max_steps=3
        )
        second = sampler.sample(fields[0].sin(), draws=4, seed=0)
    finally:
        torch.set_default_dtype(torch.float32)
    for posterior in (first, second):
        assert posterior.mean.dtype == torch.float64
        assert (posterior.mean - fields[0]).abs().mean() < 0.2
