"""Surrogates against scikit-learn's Gaussian process, on data for which that is well specified."""

from functools import partial
from pathlib import Path

import numpy as np

import forward_models as fm
import ganinverse as gi

from .trial import Run, Trial, get_or_create_file

PAIR_COUNT = 1000
DRAW_COUNT = 100


def _simulate_pairs(pair_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, (pair_count, 2))
    return x, rng.normal(np.sin(2 * x[:, :1]) * np.cos(x[:, 1:]), 0.1)


def _fit_gaussian_process(x: np.ndarray, y: np.ndarray):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)


def prepare_training(pair_count: int) -> Trial:
    """Each side trains until convergence, and predicts the mean at 100 new inputs."""
    (x, y) = _simulate_pairs(pair_count)
    test_inputs = _simulate_pairs(100, seed=1)[0]

    def build_scikit_learn_peer() -> Run:
        _fit_gaussian_process(x[:20], y[:20])  # Its imports are not timed.
        return lambda: _fit_gaussian_process(x, y).predict(test_inputs)

    return Trial(
        lambda: gi.train_surrogate(x, y, seed=0).mean(test_inputs, seed=0),
        {"scikit-learn GP": build_scikit_learn_peer},
        tolerance=0.1,
    )


def prepare_draws(input_count: int) -> Trial:
    test_inputs = _simulate_pairs(input_count, seed=1)[0]
    surrogate = gi.load(get_or_create_file(_write_surrogate, "surrogate.safetensors"))

    def build_scikit_learn_peer() -> Run:
        process = _fit_gaussian_process(*_simulate_pairs(PAIR_COUNT))
        rng = np.random.default_rng(0)
        return lambda: rng.normal(
            *process.predict(test_inputs, return_std=True), (DRAW_COUNT, input_count)
        )

    run = partial(surrogate.sample, test_inputs, draws=DRAW_COUNT, seed=0)
    return Trial(run, {"scikit-learn GP": build_scikit_learn_peer})


def _write_surrogate(path: Path) -> None:
    gi.train_surrogate(*_simulate_pairs(PAIR_COUNT), steps=10, seed=0).save(path)


def prepare_discrepancy(field_count: int) -> Trial:
    fields = gi.fields.gaussian_random_fields(field_count, (33, 33), std=0.4, seed=0).exp()
    models = {"coarse": fm.HeatConduction((9, 9)), "fine": fm.HeatConduction((33, 33))}
    return Trial(partial(gi.train_discrepancy, fields, steps=20, seed=0, **models))
