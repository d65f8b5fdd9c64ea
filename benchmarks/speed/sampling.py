"""MCMC with its default settings, against NumPyro and Pyro on the same posteriors."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from enumerable import make_rectangle_problem
from torch import Tensor

import ganinverse as gi

from . import meshes, problems
from .trial import Run, Trial, get_or_create_file

MODE_COUNT = 6
CONDUCTION_NOISE_STD = 0.018


def compute_min_ess(values: np.ndarray) -> float:
    """The smallest bulk ESS of ``(chain, draw, latent)``; 0 if R-hat is above 1.05."""
    diagnostics = gi.mcmc.diagnose(values)
    return float(diagnostics.ess.min()) if diagnostics.rhat.max() <= 1.05 else 0.0


def _make_sampling_run(problem, prior, y, **options) -> Run:
    seeds = itertools.count()
    return lambda: gi.sample_posterior(problem, prior, y, seed=next(seeds), **options).latent


def _make_pyro_peer(problem, prior, y, draw_count: int) -> Callable[[], Run]:
    return partial(
        _make_sampling_run,
        problem,
        prior,
        y,
        backend="pyro",
        chains=2,
        warmup=150,
        draws=draw_count,
    )


def _make_numpyro_peers(
    name: str, arguments: tuple, sample_initial: Callable, draw_count: int, **metrics: bool
) -> dict:
    """One NumPyro peer for each of `metrics`, whose values say whether the metric is dense.

    `name` is the function of `numpyro_peer` that makes the residual from `arguments`. It is a
    string because that module needs JAX.
    """

    def build_peer(has_dense_metric: bool) -> Run:
        from . import numpyro_peer

        residual = getattr(numpyro_peer, name)(*arguments)
        return numpyro_peer.build_nuts_run(
            residual, sample_initial(residual), draw_count, has_dense_metric=has_dense_metric
        )

    return {
        f"NumPyro, {metric}": partial(build_peer, has_dense_metric)
        for metric, has_dense_metric in metrics.items()
    }


def _sample_initial_latent(problem, prior, y, residual) -> np.ndarray:
    """A posterior draw of the latent, at which the peer's `residual` is checked against ours."""
    latent = _make_sampling_run(problem, prior, y)()[0, -1]
    errors = problem.predict(prior(latent[None]))[0] - torch.as_tensor(y)
    scores = problem.noise.normal_scores(errors, 0 * errors).flatten()
    np.testing.assert_allclose(residual(latent.numpy()), scores, atol=1e-3)
    return latent.numpy()


def prepare_log_density(reading_count: int) -> Trial:
    case = problems.MildlyNonlinearProblem(reading_count)
    seeds = itertools.count()
    generator_weights, model_weights, y = map(
        torch.from_numpy, (case.generator_weights, case.model_weights, case.y)
    )

    def compute_log_density(z: Tensor) -> Tensor:
        residual = ((z @ generator_weights).tanh() @ model_weights - y) / case.noise_std
        return -0.5 * (residual.square().sum(1) + z.square().sum(1))

    initial = np.random.default_rng(0).normal(case.truth, 0.1, (16, case.latent_dim))
    sample_initial = partial(_sample_initial_latent, case.problem, case.prior, case.y)
    return Trial(
        lambda: gi.mcmc.sample(compute_log_density, initial, seed=next(seeds)).values,
        _make_numpyro_peers("make_mild_residual", (case,), sample_initial, 4000, diagonal=False),
        amount=compute_min_ess,
    )


def prepare_mildly_nonlinear(reading_count: int) -> Trial:
    case = problems.MildlyNonlinearProblem(reading_count)
    problem_arguments = (case.problem, case.prior, case.y)
    sample_initial = partial(_sample_initial_latent, *problem_arguments)
    peers = _make_numpyro_peers(
        "make_mild_residual", (case,), sample_initial, 4000, diagonal=False, dense=True
    )
    return Trial(
        _make_sampling_run(*problem_arguments),
        peers | {"Pyro": _make_pyro_peer(*problem_arguments, 300)},
        amount=compute_min_ess,
    )


def prepare_convolutional(_: int) -> Trial:
    """A generator trained on rectangles and taken as exact, with backward heat, in float32."""
    case = make_rectangle_problem()
    trained_prior = gi.load(get_or_create_file(_write_rectangles_prior, "rectangles"))
    y = case.simulate_measurements()[0]
    problem_arguments = (case.problem, gi.LatentPrior(trained_prior, trained_prior.latent_dim), y)
    sample_initial = partial(_sample_initial_latent, *problem_arguments)
    arguments = (case.problem, trained_prior, y)
    peers = _make_numpyro_peers(
        "make_convolutional_residual", arguments, sample_initial, 600, diagonal=False, dense=True
    )
    return Trial(
        _make_sampling_run(*problem_arguments),
        peers | {"Pyro": _make_pyro_peer(*problem_arguments, 200)},
        amount=compute_min_ess,
    )


def _write_rectangles_prior(path: Path) -> None:
    gi.train_prior(make_rectangle_problem().sample_examples(), steps=1500, seed=0).save(path)


def _make_cosine_problem(mesh: meshes.Mesh) -> tuple[gi.InverseProblem, gi.LatentPrior, Tensor]:
    """The logarithm of the conductivity has 36 modes, and the noise is about 2% of the peak."""
    wavenumbers = torch.arange(MODE_COUNT, dtype=torch.float64)[:, None]
    waves = (math.pi * wavenumbers * torch.linspace(0, 1, mesh.side)).cos() / (1 + wavenumbers)
    modes = 0.4 * torch.einsum("ai,bj->abij", waves, waves).flatten(0, 1).flatten(1)
    prior = gi.LatentPrior(lambda z: (z @ modes).exp().unflatten(1, (mesh.side, -1)), MODE_COUNT**2)
    problem = gi.InverseProblem(
        mesh.make_conduction_model(), gi.GaussianNoise(std=CONDUCTION_NOISE_STD)
    )
    truth = prior(torch.randn(MODE_COUNT**2, generator=torch.Generator().manual_seed(0)).double())
    return problem, prior, problem.simulate(truth, seed=0)


def prepare_conduction(node_count: int) -> Trial:
    return Trial(
        _make_sampling_run(*_make_cosine_problem(meshes.make_grid(node_count))),
        amount=compute_min_ess,
    )


def prepare_dolfinx_comparison(node_count: int) -> Trial:
    """Pyro drives dolfinx, with a dense metric and starts from the posterior."""
    mesh = meshes.make_grid(node_count)
    problem, prior, y = _make_cosine_problem(mesh)
    run = _make_sampling_run(problem, prior, y)

    def build_pyro_peer() -> Run:
        from ganinverse.inference.pyro_backend import sample_with_pyro

        from .dolfinx_peer import DolfinxSolver

        peer = DolfinxSolver(mesh)
        peer.measurement = y.flatten().numpy()[peer.node_order]
        peer.measurement[peer.boundary_dofs] = 0

        def compute_log_density(latent: Tensor) -> Tensor:
            fields = prior(latent).flatten(1)[:, peer.node_order]
            values, gradients = map(torch.from_numpy, peer(fields.detach().numpy()))
            # This has dolfinx's value, and under autograd its gradient.
            misfit = values + ((fields - fields.detach()) * gradients).sum(1)
            return -misfit / CONDUCTION_NOISE_STD**2 - 0.5 * latent.square().sum(1)

        def compute_reference_density(latent: Tensor) -> Tensor:
            misfit = (problem.predict(prior(latent)) - y).square().sum() / 2
            return -misfit / CONDUCTION_NOISE_STD**2 - 0.5 * latent.square().sum()

        point = torch.full((1, MODE_COUNT**2), 0.1, dtype=torch.float64, requires_grad=True)
        gradient_pair = (
            torch.autograd.grad(function(point).sum(), point)
            for function in (compute_log_density, compute_reference_density)
        )
        torch.testing.assert_close(*gradient_pair, rtol=1e-4, atol=1e-3)
        starts = run()[:2, -1]
        options = {"draws": 200, "warmup": 150, "target_acceptance": 0.8, "max_steps": 127}
        return lambda: (
            sample_with_pyro(compute_log_density, starts, seed=0, progress=False, **options).values
        )

    return Trial(run, {"Pyro with dolfinx": build_pyro_peer}, amount=compute_min_ess)


def prepare_trained_prior(gradient_budget: int) -> Trial:
    """The default path, with the generator's error, stopped at a budget."""
    problem = problems.make_inclusion_problem(1)[1]
    y = problems.simulate_measurements(1)[0]
    return Trial(
        _make_sampling_run(problem, problems.load_trained_prior(), y, budget=gradient_budget)
    )


def prepare_streamed_statistics(draw_count: int) -> Trial:
    """At ten times the size the draws are too many to store, and are regenerated for each pass."""
    modes = gi.fields.gaussian_random_fields(16, (128, 128), seed=0).flatten(1)
    prior = gi.LatentPrior(lambda z: (z.float() @ modes).view(-1, 128, 128), 16)
    problem = gi.InverseProblem(lambda x: x[:, ::32, ::32], gi.GaussianNoise(std=1.0))
    sample = partial(gi.sample_posterior, problem, prior, torch.zeros(4, 4), chains=16, seed=0)
    return Trial(lambda: sample(draws=draw_count // 16).interval(0.9))
