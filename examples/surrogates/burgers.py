"""The state of Burgers' equation at any time, from random initial states.

    python examples/surrogates/burgers.py --out DIR

Training uses 64 of 256 times. At the others, the surrogate is compared with 10,000 further paths.
Errors are RMS over space, in units of the reference's RMS std at that time.
"""

import numpy as np
import torch
from common import (
    compute_moments,
    make_panels,
    make_parser,
    plot_band,
    print_table_header,
    print_table_row,
    save_figure,
)

import forward_models as fm
import ganinverse as gi

TRAINING_TIME_COUNT = 64


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--paths", type=int, default=400, help="number of training paths")
    parser.add_argument("--reference", type=int, default=10_000, help="number of reference paths")
    parser.add_argument("--objective", choices=("scored", "paper"), default="scored")
    arguments = parser.parse_args(argv)
    model = fm.Burgers()
    # The first and the last time are always training times, so that nothing is extrapolated.
    interior_indices = 1 + np.random.default_rng(0).permutation(len(model.times) - 2)
    training_indices = np.sort(
        [0, *interior_indices[: TRAINING_TIME_COUNT - 2], len(model.times) - 1]
    )
    test_indices = np.sort(interior_indices[TRAINING_TIME_COUNT - 2 :])
    initial_states = gi.fields.pinned_paths(arguments.paths, seed=0)
    surrogate = gi.train_surrogate(
        model.times[training_indices].repeat(arguments.paths),
        model(initial_states)[:, training_indices].flatten(0, 1),
        gridded=True,
        objective=arguments.objective,
        minutes=arguments.minutes,
        seed=0,
    )

    raw_moments = torch.zeros(2, len(test_indices), len(model.x), dtype=torch.float64)
    for initial_batch in gi.fields.pinned_paths(arguments.reference, seed=1).split(500):
        states = model(initial_batch)[:, test_indices].double()
        raw_moments += torch.stack([states.sum(0), states.square().sum(0)]) / arguments.reference
    mean, std = raw_moments[0].numpy(), (raw_moments[1] - raw_moments[0] ** 2).sqrt().numpy()
    surrogate_mean, surrogate_std = np.stack(
        [
            compute_moments(surrogate.sample([t], draws=arguments.reference, seed=0))
            for t in model.times[test_indices]
        ],
        1,
    )
    draws = surrogate.sample(model.times[test_indices], draws=8, seed=0)
    print_table_header("Error at the unseen times", "Median", "Worst")
    training_mean = model(initial_states)[:, test_indices].mean(0).numpy()
    for name, difference in (
        ("Mean", surrogate_mean - mean),
        ("Std", surrogate_std - std),
        ("Mean of the training paths themselves", training_mean - mean),
    ):
        errors = np.linalg.norm(difference, axis=1) / np.linalg.norm(std, axis=1)
        print_table_row(name, np.median(errors), errors.max())

    figure, (band_axes, path_axes) = make_panels(2, 4, sharex=True)
    for column, time in enumerate((3, 12.5, 25, 49)):
        index = int((model.times[test_indices] - time).abs().argmin())
        plot_band(
            band_axes[column], model.x, mean[index], std[index], "simulated, with 2 stds", "C0"
        )
        plot_band(
            band_axes[column],
            model.x,
            surrogate_mean[index],
            surrogate_std[index],
            "surrogate",
            "C1",
        )
        band_axes[column].set(title=f"t = {model.times[test_indices[index]]:.1f}")
        path_axes[column].plot(model.x, states[:8, index].T, color="C0", linewidth=0.8)
        path_axes[column].plot(model.x, draws[:, index].T, color="C1", linewidth=0.8)
        path_axes[column].set(xlabel="x")
    band_axes[0].legend(fontsize=8)
    save_figure(figure, arguments.out, "burgers.png")


if __name__ == "__main__":
    main()
