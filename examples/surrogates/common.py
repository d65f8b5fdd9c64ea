"""The Gaussian processes of Yang and Perdikaris (2019), and helpers for tables and figures."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

#: About their means, high = RHO * low + an independent process. These are the variances of the
#: low-fidelity process and of that independent process.
LOW_FIDELITY_VARIANCE = 0.1
HIGH_FIDELITY_VARIANCE = 0.5
RHO = 0.8
LENGTH_SCALE = 0.5


def compute_high_fidelity_mean(x):
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def compute_low_fidelity_mean(x):
    return 0.5 * compute_high_fidelity_mean(x) + 10 * (x - 0.5) - 5


def sample_paths(x, path_count, variance, rng):
    """``(path_count, len(x))`` draws of a zero-mean GP with a squared-exponential kernel."""
    kernel = variance * np.exp(-0.5 * ((x[:, None] - x) / LENGTH_SCALE) ** 2)
    return rng.multivariate_normal(0 * x, kernel, path_count, method="eigh", check_valid="ignore")


def compute_gaussian_kl(mean, std, other_mean, other_std):
    """KL(N(mean, std^2) || N(other_mean, other_std^2)), averaged over the inputs."""
    squares = (std**2 + (mean - other_mean) ** 2) / other_std**2
    return float(np.mean(np.log(other_std / std) + squares / 2 - 0.5))


def compute_moments(draws):
    """The mean and the std over the first axis of `draws`."""
    values = np.asarray(draws, dtype=float).squeeze()
    return values.mean(0), values.std(0)


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="directory for the figure")
    return parser


def print_table_header(*column_names):
    print("\n| " + " | ".join(column_names) + " |\n" + "|---" * len(column_names) + "|")


def print_table_row(*cells):
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def make_panels(row_count, column_count, **subplot_options):
    figure = Figure(figsize=(3.8 * column_count, 3 * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, **subplot_options)


def plot_band(axes, x, mean, std, label, color):
    """Plot `mean` with a band of two standard deviations."""
    axes.plot(x, mean, color=color, label=label)
    axes.fill_between(x, mean - 2 * std, mean + 2 * std, color=color, alpha=0.25, linewidth=0)


def save_figure(figure, directory, file_name):
    directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(directory / file_name, dpi=130)
