"""Every entry point on a device other than the CPU: the fake one, and CUDA where there is one."""

import warnings

import pytest
import torch

import forward_models as fm
import ganinverse as gi
from ganinverse.inference.initialization import InferenceContext
from ganinverse.mcmc import hmc, linear_gaussian
from ganinverse.mcmc.base import KernelParameters
from ganinverse.mcmc.coroutines import run_coroutine
from ganinverse.mcmc.metric import Metric
from ganinverse.priors.generator_error.resampling import DeterministicGridSample, resample_fields
from ganinverse.runtime.devices import disable_reduced_precision
from ganinverse.runtime.rng import make_rng
from ganinverse.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (10, 12)
MODELS = {
    "conduction": lambda: fm.HeatConduction(SHAPE),
    "heat": lambda: fm.BackwardHeat(SHAPE, diffusivity=0.2),
    "radon": lambda: fm.Radon(SHAPE, angles_deg=[0, 45, 90, 135]),
}


def make_examples(count=120):
    return gi.fields.inclusions(count, SHAPE, seed=0)


def make_problem(name, noise=None):
    return gi.InverseProblem(MODELS[name](), noise or gi.GaussianNoise(std=0.3))


def is_finite_on_cpu(posterior):
    tensors = posterior.mean, posterior.std, posterior.samples, *posterior.interval(0.9)
    return all(tensor.device.type == "cpu" and tensor.isfinite().all() for tensor in tensors)


@pytest.fixture(scope="module")
def prior():
    with warnings.catch_warnings(action="ignore"):
        return gi.train_prior(make_examples(), steps=5, seed=0, width=4, latent_dim=4, device="cpu")


def test_the_fake_device_finds_a_tensor_on_the_cpu(fake_gpu):
    on_device = torch.ones(3).to(fake_gpu.device)
    assert (on_device * torch.tensor(2.0)).device == fake_gpu.device
    assert on_device.cpu().device.type == "cpu"
    with pytest.raises(RuntimeError, match="on the CPU"):
        on_device + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        on_device.normal_(generator=make_rng(0, "host"))
    with pytest.raises(TypeError, match="numpy"):
        on_device.numpy()


@pytest.mark.parametrize("objective", ["wasserstein", "variational"])
def test_a_prior_trains_and_is_saved(gpu, tmp_path, objective):
    sizes = {"steps": 6, "width": 4, "latent_dim": 4}
    trained = gi.train_prior(make_examples(), seed=0, objective=objective, device=gpu, **sizes)
    assert {tensor.device for tensor in trained.state_dict().values()} == {gpu}
    loaded = gi.load(trained.save(tmp_path / "prior"), device="cpu")
    torch.testing.assert_close(
        loaded.sample(3, seed=1), trained.sample(3, seed=1), rtol=0.01, atol=0.01
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("heat", {"chains": 4, "draws": 5, "warmup": 12, "max_steps": 3}),
        ("conduction", {"chains": 4, "draws": 4, "warmup": 2, "max_steps": 3, "kernel": "nuts"}),
        pytest.param(
            "radon",
            {"tempering": True, "budget": 3000, "generator_error": "sampled"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_latent_mcmc_samples(gpu, prior, model, options, tmp_path):
    problem = make_problem(model)
    y = problem.simulate(make_examples()[0], seed=0, device=gpu)
    y.view(-1)[5] = torch.nan if model == "heat" else y.view(-1)[5]
    posterior = gi.sample_posterior(problem, prior, y, seed=0, device=gpu, **options)
    assert is_finite_on_cpu(posterior) and posterior.latent.device.type == "cpu"
    assert torch.equal(gi.load(posterior.save(tmp_path / "posterior")).mean, posterior.mean)


@pytest.mark.parametrize("sample", [gi.sample_posterior, gi.laplace_posterior])
def test_a_linear_gaussian_posterior_is_the_closed_form(gpu, sample):
    matrix = torch.tensor([[1.0, 0.5, 0.0], [0.0, 1.0, -2.0]], dtype=torch.float64)
    problem = gi.InverseProblem(lambda x: x @ matrix.T, gi.GaussianNoise(std=0.5))
    y = torch.tensor([0.7, -1.0], dtype=torch.float64)
    posterior = sample(
        problem, gi.GaussianPrior(torch.zeros(3).double(), 1.0), y, seed=0, device=gpu
    )
    covariance = torch.linalg.inv(torch.eye(3) + 4 * matrix.T @ matrix)
    std = covariance.diagonal().sqrt()
    assert ((posterior.mean - covariance @ matrix.T @ y * 4).abs() < 0.13 * std).all()
    torch.testing.assert_close(posterior.std, std, rtol=0.1, atol=0)


@pytest.mark.parametrize(
    "noise",
    [
        gi.UnknownLevel(gi.GaussianNoise(std=0.3)),
        gi.StudentTNoise(0.3),
        gi.PoissonNoise(100.0, attenuation=0.1, dark=1.0),
    ],
    ids=lambda noise: type(noise).__name__,
)
def test_other_noises(gpu, noise):
    problem = make_problem("heat", noise)
    y = problem.simulate(make_examples()[0], seed=0, device=gpu)
    gaussian = gi.GaussianPrior.fit(make_examples(8))
    assert is_finite_on_cpu(gi.laplace_posterior(problem, gaussian, y, draws=8, seed=0, device=gpu))
    sampler = gi.train_amortized(
        make_examples(), problem=problem, steps=5, width=4, seed=0, device=gpu
    )
    assert is_finite_on_cpu(sampler.sample(y, draws=8, seed=0))


def test_refinement_fits_a_feature_that_no_example_has(gpu):
    problem = make_problem("radon", gi.GaussianNoise(std=0.1))
    options = {"steps": 150, "width": 8, "batch_size": 16, "seed": 0, "device": "cpu"}
    sampler = gi.train_amortized(make_examples(400), problem=problem, **options)
    field = make_examples()[0]
    field[4:6, 4:6] = 30.0
    posterior = sampler.sample(problem.simulate(field, seed=0), draws=8, seed=0, device=gpu)
    assert "update and the sparse departure" in posterior.settings["sampler"]
    assert posterior.mean[4:6, 4:6].mean() > 15


@pytest.mark.parametrize(("model", "gaps"), [("conduction", 0.0), ("radon", 0.2)])
def test_amortized_inference_trains_resumes_samples_and_calibrates(gpu, model, gaps, tmp_path):
    problem = make_problem(model)
    options = {"steps": 16, "width": 16, "seed": 0, "gaps": gaps}
    sampler, resumed = (
        gi.train_amortized(
            make_examples(), problem=problem, checkpoint=tmp_path / "run", device=gpu, **options
        )
        for _ in range(2)
    )
    y = problem.simulate(make_examples()[0], seed=0, device=gpu)
    posterior = sampler.sample(y, draws=8, seed=0)
    assert is_finite_on_cpu(posterior)
    assert torch.equal(resumed.sample(y, draws=8, seed=0).samples, posterior.samples)
    assert is_finite_on_cpu(sampler.sample(y, draws=8, seed=0, device="cpu"))
    calibration = gi.calibrate(sampler, problem, make_examples(4), draws=8, seed=0, device=gpu)
    assert calibration.rms_error > 0 and calibration.baseline.rms_error > 0


def test_a_model_in_numpy_is_given_tensors_on_the_host(gpu):
    problem = gi.InverseProblem(lambda x: 2 * x.numpy(), gi.GaussianNoise(1e-9), input_shape=(2,))
    torch.testing.assert_close(
        problem.simulate([1.0, 2.0], device=gpu).float(), torch.tensor([2.0, 4])
    )


def test_sensors_are_placed_as_on_the_cpu(gpu):
    on_device, on_cpu = (
        gi.place_sensors(
            make_problem("conduction"), make_examples(), 3, seed=0, device=device
        ).chosen
        for device in (gpu, "cpu")
    )
    assert torch.equal(on_device, on_cpu)


def test_vectors_and_surrogates(gpu):
    x = torch.randn(200, 3, generator=make_rng(0, "test"))
    y = x[:, :2] + 0.1 * x[:, 2:].square()
    sampler = gi.train_amortized(x, measurements=y, steps=6, seed=0, device=gpu)
    assert is_finite_on_cpu(sampler.sample(y[0], draws=8, seed=0))
    assert gi.train_prior(x, steps=6, seed=0, device=gpu).sample(2, seed=0).shape == (2, 3)
    surrogate = gi.train_surrogate(x[:, :2], y, steps=6, seed=0, device=gpu)
    draws = surrogate.sample(x[:5, :2], draws=8, seed=0)
    assert draws.device.type == "cpu" and (draws.mean(0) - y[:5]).abs().max() < 0.6


def test_a_corrected_model(gpu):
    coarse, fine = fm.HeatConduction((5, 6)), fm.HeatConduction(SHAPE)
    model = gi.train_discrepancy(
        make_examples(), coarse=coarse, fine=fine, steps=6, seed=0, device=gpu
    )
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.1))
    y = fine(make_examples(1))[0]
    gaussian = gi.GaussianPrior.fit(make_examples(8), transform="log")
    assert is_finite_on_cpu(gi.laplace_posterior(problem, gaussian, y, draws=8, seed=0, device=gpu))


@pytest.mark.parametrize("model", MODELS)
def test_the_host_waits_no_more_often_in_a_long_trajectory(fake_gpu, prior, model):
    problem = make_problem(model)
    device = fake_gpu.device
    y = problem.simulate(make_examples()[0], seed=0, device="cpu")
    context, _, _ = InferenceContext.from_arguments(problem, prior, y, True, device)
    posterior, starts, _ = run_coroutine(context.find_starts(y, 4, 0.0, make_rng(0, "starts")))
    density = posterior.create_log_density()
    state = run_coroutine(density.evaluate(starts))
    metric = Metric.from_diagonal(torch.ones_like(starts[0]))
    wait_counts = []
    for max_steps in (1, 6):
        initial_wait_count = fake_gpu.sync_count
        initial_evaluation_count = density.evaluation_count
        parameters = KernelParameters(metric, 1e-3 + 0 * starts[:, 0], 1e9, max_steps)
        run_coroutine(hmc.step(density, state, parameters, make_rng(2, "moves", device)))
        wait_counts.append(fake_gpu.sync_count - initial_wait_count)
    assert density.evaluation_count - initial_evaluation_count > 4
    assert wait_counts[0] == wait_counts[1]


def test_the_host_never_waits_within_a_training_step(fake_gpu, monkeypatch):
    run_step, waits = Trainer._run_updates, []

    def run_and_count_waits(self, rate):
        before, result = fake_gpu.sync_count, run_step(self, rate)
        waits.append(fake_gpu.sync_count - before)
        return result

    monkeypatch.setattr(Trainer, "_run_updates", run_and_count_waits)
    options = {"steps": 14, "seed": 0, "device": fake_gpu.device, "width": 16, "batch_size": 8}
    gi.train_prior(make_examples(), **options)
    gi.train_prior(make_examples(), objective="variational", **options)
    gi.train_amortized(make_examples(), problem=make_problem("radon"), gaps=0.1, **options)
    assert len(waits) == 42 and not any(waits)


def test_the_resampled_gradient_in_fixed_order_is_torchs():
    rng = make_rng(0, "test")
    fields, cotangent = torch.randn(2, 3, 5, 7, generator=rng)
    coordinates = 0.7 * torch.randn(3, 5, 7, 2, generator=rng)
    leaves = fields.requires_grad_(), coordinates.requires_grad_()
    actual, expected = (
        torch.autograd.grad(function(*leaves), leaves, cotangent)
        for function in (DeterministicGridSample.apply, resample_fields)
    )
    torch.testing.assert_close(actual, expected)


def test_the_users_reduced_precision_does_not_reach_the_density_and_is_restored():
    dtypes = set()
    matrix = torch.eye(2)

    def compute_log_density(x):
        dtypes.add((x.float() @ matrix).dtype)
        return -x.square().sum(1)

    with torch.autocast("cpu", torch.bfloat16):
        gi.mcmc.sample(
            compute_log_density, torch.zeros(2, 2), draws=2, warmup=0, seed=0, device="cpu"
        )
        assert (matrix @ matrix).dtype == torch.bfloat16
    assert dtypes == {torch.float32}
    with disable_reduced_precision():
        assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cudnn.deterministic


def test_heavy_tailed_readings_are_warped_on_the_device(gpu):
    fields = make_examples(200).log()
    measurements = (3 * fields + torch.randn(fields.shape, generator=make_rng(0, "noise"))).exp()
    sampler = gi.train_amortized(
        fields, measurements=measurements, steps=1, width=2, batch_size=4, seed=0, device=gpu
    )
    assert sampler.conditioner.estimator.warp.scale.device == gpu
    assert sampler.sample(measurements[0], draws=2, seed=0).std.isfinite().all()


@pytest.mark.parametrize("max_jacobian_values", [0, 10**6])
def test_linear_gaussian_solvers_agree_with_the_cpu(gpu, monkeypatch, max_jacobian_values):
    problem = gi.InverseProblem(MODELS["radon"](), gi.GaussianNoise(std=1.0))
    prior = gi.GaussianPrior(torch.ones(SHAPE), 1.0)
    y = problem.simulate(make_examples(1)[0], seed=0)
    expected = gi.laplace_posterior(problem, prior, y, draws=2, seed=0, device="cpu").map
    monkeypatch.setattr(linear_gaussian, "MAX_JACOBIAN_VALUES", max_jacobian_values)
    actual = gi.laplace_posterior(problem, prior, y, draws=2, seed=0, device=gpu).map
    assert (actual - expected).norm() < 0.05
