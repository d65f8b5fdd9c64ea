"""Learn a high-fidelity process from four sensors, with and without a low-fidelity process.

    python examples/surrogates/multi_fidelity.py --out DIR

Both are recorded in 50 realisations at x = 0, 0.4, 0.6 and 1. The guide is a surrogate of the
low-fidelity process alone, trained on 2,000 further values at uniformly random x in [0, 1].
"""

import warnings

import numpy as np
from common import (
    HIGH_FIDELITY_VARIANCE,
    LOW_FIDELITY_VARIANCE,
    RHO,
    compute_gaussian_kl,
    compute_high_fidelity_mean,
    compute_low_fidelity_mean,
    compute_moments,
    make_panels,
    make_parser,
    plot_band,
    print_table_header,
    print_table_row,
    sample_paths,
    save_figure,
)

import ganinverse as gi

SENSORS = np.array([0, 0.4, 0.6, 1])
REALIZATION_COUNT = 50
DRAW_COUNT = 500


def simulate_processes(x, path_count, rng):
    """Flat arrays of the inputs, the low-fidelity outputs and the high-fidelity outputs."""
    low = sample_paths(x, path_count, LOW_FIDELITY_VARIANCE, rng)
    high = (
        compute_high_fidelity_mean(x)
        + RHO * low
        + sample_paths(x, path_count, HIGH_FIDELITY_VARIANCE, rng)
    )
    return np.tile(x, path_count), (compute_low_fidelity_mean(x) + low).ravel(), high.ravel()


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the data")
    arguments = parser.parse_args(argv)
    rng = np.random.default_rng(arguments.seed)
    grid = np.linspace(0, 1, 101)
    x, low, high = simulate_processes(SENSORS, REALIZATION_COUNT, rng)
    guide_x = rng.uniform(size=2000)
    low_fidelity_surrogate = gi.train_surrogate(
        guide_x, rng.normal(compute_low_fidelity_mean(guide_x), LOW_FIDELITY_VARIANCE**0.5), seed=0
    )
    surrogates = {
        "Single fidelity": gi.train_surrogate(x, high, seed=0),
        "Multi-fidelity": gi.train_surrogate(x, high, lower=[low], seed=0),
        "Multi-fidelity, with a guide": gi.train_surrogate(
            x, high, lower=[low, low_fidelity_surrogate], seed=0
        ),
    }

    # This warning is expected: the single-fidelity surrogate has no data between the sensors.
    warnings.filterwarnings("ignore", ".*between the few values")
    new_x, new_low, _ = simulate_processes(grid, DRAW_COUNT, rng)
    exact_moments = (
        compute_high_fidelity_mean(grid),
        (RHO**2 * LOW_FIDELITY_VARIANCE + HIGH_FIDELITY_VARIANCE) ** 0.5,
    )
    figure, axes_row = make_panels(1, 3, sharey=True)
    print_table_header(
        "Surrogate", "Reverse KL", "Forward KL", f"Slope in the low fidelity ({RHO})"
    )
    for (name, surrogate), axes in zip(surrogates.items(), axes_row, strict=True):
        lower = [new_low] * (name != "Single fidelity")
        draws = (
            surrogate.sample(new_x, lower=lower, draws=1, seed=0).reshape(DRAW_COUNT, -1).numpy()
        )
        surrogate_moments = compute_moments(draws)
        low_deviations = (new_low - compute_low_fidelity_mean(new_x)).reshape(DRAW_COUNT, -1)
        slope = float(
            ((draws - surrogate_moments[0]) * low_deviations).mean() / low_deviations.var()
        )
        print_table_row(
            name,
            compute_gaussian_kl(*surrogate_moments, *exact_moments),
            compute_gaussian_kl(*exact_moments, *surrogate_moments),
            slope,
        )
        plot_band(axes, grid, *exact_moments, "exact, with 2 stds", "C0")
        plot_band(axes, grid, *surrogate_moments, "surrogate", "C1")
        axes.plot(x, high, "k.", markersize=2, label="examples")
        axes.set(title=name, xlabel="x")
    axes_row[0].legend()
    save_figure(figure, arguments.out, "multi_fidelity.png")


if __name__ == "__main__":
    main()
