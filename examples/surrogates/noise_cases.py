"""Regression under three noise models, compared with a Gaussian process and a Bayesian network.

    pip install scikit-learn
    python examples/surrogates/noise_cases.py --out DIR

Each method is trained on 200 pairs, and scored on 2,000 test pairs.
"""

import warnings

import numpy as np
import pyro
import torch
from common import make_panels, make_parser, print_table_header, print_table_row, save_figure
from pyro import distributions
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_sample
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import ganinverse as gi

CASES = ("homoscedastic", "heteroscedastic", "non-additive")
DRAW_COUNT = 400


def simulate_outputs(case, x, rng):
    def evaluate_curve(x, phase=0.0):
        distance = abs(x - 0.03) + 0.03
        return np.log(10 * distance) * np.sin(np.pi * distance + phase)

    if case == "homoscedastic":
        return rng.normal(evaluate_curve(x), 0.05 * evaluate_curve(np.linspace(-2, 2, 1001)).std())
    noise = rng.normal(0, 0.5, len(x)) / np.exp(2 * (abs(x - 0.03) + 0.03))
    return evaluate_curve(x, 2 * noise * (case == "non-additive")) + noise


def fit_surrogate(x, y, step_count):
    surrogate = gi.train_surrogate(x, y, seed=0)
    return lambda new_x: surrogate.sample(new_x, draws=DRAW_COUNT, seed=0)[..., 0].numpy()


def fit_gaussian_process(x, y, step_count):
    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    process = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=3, random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        process.fit(x[:, None], y)
    rng = np.random.default_rng(0)
    return lambda new_x: rng.normal(
        *process.predict(new_x[:, None], return_std=True), (DRAW_COUNT, len(new_x))
    )


def fit_bayesian_network(x, y, step_count):
    """Three hidden layers of 100 units, by Pyro's mean-field variational inference."""

    def sample_network(inputs, outputs=None):
        values = torch.as_tensor(inputs, dtype=torch.float32)[:, None]
        for index, size in enumerate((100, 100, 100, 1)):
            shape = (values.shape[1] + 1, size)
            weight_prior = distributions.Normal(0, 1).expand(shape).to_event(2)
            weights = pyro.sample(f"layer {index}", weight_prior) * 2 / shape[0] ** 0.5
            values = (values.tanh() if index else values) @ weights[1:] + weights[0]
        noise = pyro.param("log noise", torch.tensor(-3.0)).exp()
        pyro.sample("y", distributions.Normal(values[:, 0], noise).to_event(1), obs=outputs)

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    guide = AutoNormal(sample_network, init_loc_fn=init_to_sample, init_scale=1e-3)
    optimizer = pyro.optim.ClippedAdam(
        {"lr": 5e-3, "lrd": 0.1 ** (1 / step_count), "clip_norm": 1e9}
    )
    svi = SVI(sample_network, guide, optimizer, TraceMeanField_ELBO())
    for _ in range(step_count):
        svi.step(x, torch.as_tensor(y, dtype=torch.float32))
    predictive = Predictive(sample_network, guide=guide, num_samples=DRAW_COUNT, return_sites=["y"])
    return lambda new_x: predictive(new_x)["y"].reshape(DRAW_COUNT, -1).numpy()


def compute_crps(draws, truths):
    """The mean CRPS, E|X - y| - E|X - X'| / 2, of ``(draw, n)`` draws against n truths."""
    return float(abs(draws - truths).mean() - abs(draws - np.roll(draws, 1, 0)).mean() / 2)


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="for the Bayesian network")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data")
    arguments = parser.parse_args(argv)
    methods = {
        "Surrogate": fit_surrogate,
        "Gaussian process": fit_gaussian_process,
        "Bayesian network": fit_bayesian_network,
    }
    rng = np.random.default_rng(arguments.seed)
    grid = np.linspace(-2, 2, 200)
    figure, axes_grid = make_panels(3, 3, sharex=True, sharey=True)
    print_table_header("Noise", "Method", "Coverage of 90% intervals", "CRPS")
    for case, axes_row in zip(CASES, axes_grid, strict=True):
        x = rng.uniform(-2, 2, 200)
        test_x = rng.uniform(-2, 2, 2000)
        y = simulate_outputs(case, x, rng)
        truths = simulate_outputs(case, test_x, rng)
        for (name, fit_method), axes in zip(methods.items(), axes_row, strict=True):
            sample = fit_method(x, y, arguments.steps)
            draws = sample(test_x)
            low, high = np.quantile(draws, [0.05, 0.95], axis=0)
            print_table_row(
                case, name, np.mean((low < truths) & (truths < high)), compute_crps(draws, truths)
            )
            low, median, high = np.quantile(sample(grid), [0.05, 0.5, 0.95], axis=0)
            axes.fill_between(grid, low, high, alpha=0.35, linewidth=0, label="90% interval")
            axes.plot(grid, median, linewidth=1, label="median")
            axes.plot(x, y, "k.", markersize=2, label="examples")
            axes.set(title=f"{name}, {case}")
    axes_grid[0, 0].legend()
    save_figure(figure, arguments.out, "noise_cases.png")


if __name__ == "__main__":
    main()
