"""The appendix's sensitivity studies of the published objective, compared with the default.

    python examples/surrogates/sensitivity.py --out DIR seeds entropy architecture updates

The metric is the mean over [0, 1] of KL(surrogate || exact), between Gaussians with the two
marginals' moments. Training uses 100 paths at 100 inputs. `seeds` gives medians of five runs, also
on a heteroscedastic process in pascals and millimetres; each entry of the other tables is one run.
"""

import numpy as np
from common import (
    HIGH_FIDELITY_VARIANCE,
    compute_gaussian_kl,
    compute_high_fidelity_mean,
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

GRID = np.linspace(0, 1, 100)
STUDIES = ("seeds", "entropy", "architecture", "updates")


def evaluate_appendix_process(seed, **settings):
    """Train on the appendix's process; return the reverse KL and the surrogate's moments."""
    values = compute_high_fidelity_mean(GRID) + sample_paths(
        GRID, 100, HIGH_FIDELITY_VARIANCE, np.random.default_rng(seed)
    )
    surrogate = gi.train_surrogate(np.tile(GRID, 100), values.ravel(), seed=seed, **settings)
    surrogate_moments = compute_moments(surrogate.sample(GRID, draws=4000, seed=0))
    return compute_gaussian_kl(
        *surrogate_moments, compute_high_fidelity_mean(GRID), HIGH_FIDELITY_VARIANCE**0.5
    ), surrogate_moments


def evaluate_heteroscedastic_process(seed, **settings):
    """Train on a heteroscedastic process in physical units; return the reverse KL."""

    def compute_exact_moments(position_mm):
        return 1e5 + 4e3 * np.tanh((position_mm - 300) / 40), 30 + 600 * (position_mm / 500) ** 2

    rng = np.random.default_rng(seed)
    test_x = 500 * GRID
    x = rng.uniform(0, 500, 10_000)
    surrogate = gi.train_surrogate(x, rng.normal(*compute_exact_moments(x)), seed=seed, **settings)
    return compute_gaussian_kl(
        *compute_moments(surrogate.sample(test_x, draws=4000, seed=0)),
        *compute_exact_moments(test_x),
    )


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument(
        "--steps", type=int, default=2000, help="training steps of the published objective"
    )
    parser.add_argument(
        "--minutes", type=float, default=2, help="training time of the default objective"
    )
    arguments = parser.parse_args(argv)
    paper_settings = {"objective": "paper", "batch_size": 500, "steps": arguments.steps}
    default_settings = {"minutes": arguments.minutes}

    if "seeds" in arguments.studies:
        print_table_header("Objective", "Process", "Median", "Worst")
        processes = {
            "appendix": lambda seed, **settings: evaluate_appendix_process(seed, **settings)[0],
            "heteroscedastic": evaluate_heteroscedastic_process,
        }
        for objective, process, settings in (
            ("Default", "appendix", default_settings),
            ("Default", "heteroscedastic", default_settings),
            ("Published, lambda 1.5", "appendix", paper_settings),
            ("Published, lambda 1", "appendix", paper_settings | {"entropy_weight": 1}),
        ):
            divergences = [processes[process](seed, **settings) for seed in range(5)]
            print_table_row(objective, process, np.median(divergences), max(divergences))
    if "entropy" in arguments.studies:
        print_table_header("Lambda", "Reverse KL")
        figure, axes_grid = make_panels(2, 3, sharex=True, sharey=True)
        for entropy_weight, axes in zip(
            (1.0, 1.2, 1.5, 1.8, 2.0, 5.0), axes_grid.flat, strict=True
        ):
            divergence, surrogate_moments = evaluate_appendix_process(
                0, entropy_weight=entropy_weight, **paper_settings
            )
            print_table_row(entropy_weight, divergence)
            plot_band(
                axes,
                GRID,
                compute_high_fidelity_mean(GRID),
                HIGH_FIDELITY_VARIANCE**0.5,
                "exact, with 2 stds",
                "C0",
            )
            plot_band(axes, GRID, *surrogate_moments, "surrogate", "C1")
            axes.set(title=f"lambda = {entropy_weight:g}: KL {divergence:.2g}")
        axes_grid[0, 0].legend()
        save_figure(figure, arguments.out, "sensitivity.png")
    for study, (row_parameter, rows), (column_parameter, columns) in (
        ("architecture", ("depth", (2, 3, 4)), ("width", (20, 50, 100))),
        ("updates", ("generator_steps", (1, 3, 5)), ("critic_steps", (1, 3, 5))),
    ):
        if study in arguments.studies:
            print_table_header(
                row_parameter, *(f"{column_parameter} {column}" for column in columns)
            )
            for row in rows:
                cell_settings = (
                    paper_settings | {row_parameter: row, column_parameter: column}
                    for column in columns
                )
                print_table_row(
                    row,
                    *(evaluate_appendix_process(0, **settings)[0] for settings in cell_settings),
                )


if __name__ == "__main__":
    main()
