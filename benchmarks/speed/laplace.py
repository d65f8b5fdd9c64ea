"""The Laplace approximation with 1,000 draws, against the textbook methods in SciPy.

The peers are given exact Jacobians. They search for no further modes, and run no checks.
"""

import numpy as np
import torch
from scipy import linalg, optimize

import ganinverse as gi

from .problems import SHAPE, MildlyNonlinearProblem
from .trial import Trial

DRAW_COUNT = 1000
NOISE_STD = 0.1
# Each side's mean and std carry the Monte Carlo error of its draws.
TOLERANCE = 0.1


def _make_laplace_run(problem, prior, y):
    def compute_moments() -> tuple[torch.Tensor, torch.Tensor]:
        posterior = gi.laplace_posterior(problem, prior, y, draws=DRAW_COUNT, seed=0)
        return posterior.mean, posterior.std

    return compute_moments


def _sample_latents(mode: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Gaussian draws about `mode`, where `factor` is the precision's upper Cholesky factor."""
    noise = np.random.default_rng(0).standard_normal((len(mode), DRAW_COUNT))
    return mode + linalg.solve_triangular(factor, noise).T


def prepare_linear(reading_count: int) -> Trial:
    """A 32x32 field with an exponential covariance, and random projections of it."""
    rng = np.random.default_rng(0)
    points = np.indices(SHAPE).reshape(2, -1).T
    covariance = np.exp(-np.linalg.norm(points[:, None] - points, axis=2) / 8)
    matrix = rng.normal(size=(len(points), reading_count)) / len(points) ** 0.5
    prior_factor = np.linalg.cholesky(covariance)
    weights = torch.from_numpy(matrix)
    y = rng.normal(prior_factor @ rng.normal(size=len(points)) @ matrix, NOISE_STD)

    def solve_with_scipy() -> tuple[np.ndarray, np.ndarray]:
        jacobian = matrix.T @ prior_factor / NOISE_STD
        factor = linalg.cholesky(jacobian.T @ jacobian + np.eye(len(points)))
        mode = linalg.cho_solve((factor, False), jacobian.T @ y / NOISE_STD)
        fields = _sample_latents(mode, factor) @ prior_factor.T
        return fields.mean(0), fields.std(0)

    def project_fields(fields: torch.Tensor) -> torch.Tensor:
        return fields.flatten(1) @ weights

    project_fields.linear = True  # The peer also assumes linearity.
    problem = gi.InverseProblem(project_fields, gi.GaussianNoise(std=NOISE_STD))
    laplace_run = _make_laplace_run(problem, gi.GaussianPrior(np.zeros(SHAPE), covariance), y)
    return Trial(laplace_run, {"SciPy, closed form": lambda: solve_with_scipy}, TOLERANCE)


def prepare_mildly_nonlinear(reading_count: int) -> Trial:
    case = MildlyNonlinearProblem(reading_count)

    def compute_residual(z: np.ndarray) -> np.ndarray:
        return np.r_[
            (np.tanh(z @ case.generator_weights) @ case.model_weights - case.y) / case.noise_std, z
        ]

    def compute_jacobian(z: np.ndarray) -> np.ndarray:
        slopes = case.generator_weights / np.cosh(z @ case.generator_weights) ** 2
        return np.r_[(slopes @ case.model_weights).T / case.noise_std, np.eye(len(z))]

    def solve_with_scipy() -> tuple[np.ndarray, np.ndarray]:
        fit = optimize.least_squares(
            compute_residual, np.zeros(case.latent_dim), compute_jacobian, method="lm"
        )
        fields = np.tanh(
            _sample_latents(fit.x, linalg.cholesky(fit.jac.T @ fit.jac)) @ case.generator_weights
        )
        return fields.mean(0), fields.std(0)

    peers = {"SciPy `least_squares`": lambda: solve_with_scipy}
    return Trial(_make_laplace_run(case.problem, case.prior, case.y), peers, TOLERANCE)
