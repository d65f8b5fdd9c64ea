"""The posterior of Aristoff and Bangerth (2023), against its published means.

    python benchmarks/aristoff_bangerth.py FOLDER

FOLDER holds sensors_xy.txt, z_hat.txt and posterior_mean.csv; see data/README.md. Sampling has its
default settings. The check of the fit fails, correctly: their measurement has no noise, and their
field lies far below the prior's median.
"""

import argparse
from pathlib import Path

import numpy as np

import forward_models as fm
import ganinverse as gi

WELL_DETERMINED_INDICES = [
    2,
    3,
    4,
    5,
    9,
    10,
    16,
    17,
    23,
    24,
    31,
    32,
    39,
    40,
    47,
    55,
    58,
    59,
    60,
    61,
    62,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="FOLDER", type=Path)
    parser.add_argument("--minutes", type=float)
    arguments = parser.parse_args()
    directory = arguments.directory
    sensors = np.loadtxt(directory / "sensors_xy.txt")
    model = fm.HeatConduction((33, 33), coefficient_shape=(8, 8), sensors=sensors)
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=0.05))
    # Their prior is a density in the coefficient, which makes its logarithm N(4, 2^2).
    prior = gi.GaussianPrior(np.full((8, 8), 4.0), 4.0, transform="log")
    y = np.loadtxt(directory / "z_hat.txt")
    posterior = gi.sample_posterior(problem, prior, y, seed=0, minutes=arguments.minutes)
    quantity = posterior.quantity(lambda field: field.flatten()[WELL_DETERMINED_INDICES])
    published = np.loadtxt(directory / "posterior_mean.csv", delimiter=",", skiprows=1)[
        WELL_DETERMINED_INDICES
    ]
    mean = quantity.mean.numpy()
    mcse = quantity.mcse.numpy()
    z_scores = (mean - published[:, 1]) / np.hypot(mcse, published[:, 2] / 2)
    print(f"Converged: {posterior.diagnostics.converged}, in {posterior.settings['seconds']} s")
    print(f"Largest Monte Carlo error: {(mcse / mean).max():.1%}")
    print(f"Largest difference: {np.abs(mean / published[:, 1] - 1).max():.1%}")
    print(
        f"Standard errors: largest {np.abs(z_scores).max():.1f}, "
        f"RMS {np.mean(z_scores**2) ** 0.5:.1f}"
    )


if __name__ == "__main__":
    main()
