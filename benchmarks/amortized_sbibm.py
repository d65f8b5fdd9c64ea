"""Amortized inference on three sbibm tasks (Lueckmann et al., 2021), from 100,000 stored pairs.

    pip install scikit-learn
    python benchmarks/amortized_sbibm.py FOLDER --minutes 2

FOLDER has one subdirectory for each task; see data/README.md. C2ST is the five-fold accuracy with
which a classifier, of the suite's size, separates 10,000 of our draws from the reference: 0.5 is
ideal.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier

import ganinverse as gi

PAIR_COUNT = 100_000


def simulate_two_moons(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    theta = rng.uniform(-1, 1, (PAIR_COUNT, 2))
    angle = rng.uniform(-math.pi / 2, math.pi / 2, PAIR_COUNT)
    radius = rng.normal(0.1, 0.01, PAIR_COUNT)
    first = radius * np.cos(angle) + 0.25 - abs(theta.sum(1)) / math.sqrt(2)
    second = radius * np.sin(angle) + (theta[:, 1] - theta[:, 0]) / math.sqrt(2)
    return theta, np.stack([first, second], 1)


def simulate_gaussian_linear(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    theta = rng.normal(0, math.sqrt(0.1), (PAIR_COUNT, 10))
    return theta, rng.normal(theta, math.sqrt(0.1))


def simulate_slcp(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    theta = rng.uniform(-3, 3, (PAIR_COUNT, 5))
    (a, b) = rng.normal(size=(2, 4, PAIR_COUNT))
    rho = np.tanh(theta[:, 4])
    first = theta[:, 0] + theta[:, 2] ** 2 * a
    second = theta[:, 1] + theta[:, 3] ** 2 * (rho * a + np.sqrt(1 - rho**2) * b)
    return theta, np.stack([first, second]).T.reshape(PAIR_COUNT, 8)


TASKS = {
    "two_moons": simulate_two_moons,
    "gaussian_linear": simulate_gaussian_linear,
    "slcp": simulate_slcp,
}


def compute_c2st(draws: np.ndarray, reference: np.ndarray) -> float:
    values = (np.concatenate([draws, reference]) - reference.mean(0)) / reference.std(0)
    labels = np.arange(len(values)) < len(draws)
    # Early stopping keeps the classifier from overfitting, which would bias the score towards 0.5.
    classifier = MLPClassifier(
        (10 * values.shape[1],) * 2,
        max_iter=1000,
        early_stopping=True,
        n_iter_no_change=50,
        random_state=0,
    )
    return cross_val_score(
        classifier, values.astype(np.float32), labels, cv=KFold(5, shuffle=True, random_state=0)
    ).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="FOLDER", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    arguments = parser.parse_args()
    print("| Task | C2ST |\n|---|---|")
    for task, simulate_pairs in TASKS.items():
        observation, reference = (
            np.loadtxt(arguments.directory / task / file_name, delimiter=",", skiprows=1)
            for file_name in ("observation.csv", "reference_posterior_samples.csv.bz2")
        )
        theta, x = simulate_pairs(np.random.default_rng(0))
        sampler = gi.train_amortized(theta, measurements=x, minutes=arguments.minutes, seed=0)
        draws = sampler.sample(observation, draws=len(reference), seed=0).samples.numpy()
        print(f"| {task} | {compute_c2st(draws, reference):.3f} |", flush=True)


if __name__ == "__main__":
    main()
