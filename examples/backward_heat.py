"""Backward heat equation: amortized inference on digits, and both routes on rectangles.

    python examples/backward_heat.py --mnist t10k-images-idx3-ubyte.gz --out results
    python examples/backward_heat.py rectangles-mcmc rectangles-amortized --out results

The digits are MNIST's, by LeCun, Cortes and Burges; see data/README.md. The model sums a sine
series exactly, so measurements need no finer grid.
"""

from functools import partial
from pathlib import Path

from experiment import DigitSplits, Experiment, parse_arguments, run_experiments

import forward_models as fm
import ganinverse as gi

SHAPE = (28, 28)
VALUE_RANGE = (0.0, 4.0)
LABELS = {"field": "Initial temperature", "measurement": "Final temperature"}
#: Total-variation weight for the digits, by noise std. Tuned by benchmarks/full_size.py.
VARIATION_WEIGHTS = {0.3: 0.06, 1.0: 0.06}


def make_experiments(quick: bool = False, mnist_path: Path | None = None) -> dict[str, Experiment]:
    digit_experiments = {
        f"digits-heat-{noise_std:g}": Experiment(
            title=f"Backward heat on a digit, with noise of std {noise_std:g}",
            route=2,
            weights_name=f"digits-heat-{noise_std:g}-sampler",
            full_model=fm.BackwardHeat(SHAPE, diffusivity=0.2, origin="upper"),
            noise_std=noise_std,
            generate_fields=DigitSplits(mnist_path, VALUE_RANGE),
            example_count=1600 if quick else 9392,
            variation_options={"weight": weight, "bounds": VALUE_RANGE},
            labels=LABELS,
        )
        for noise_std, weight in VARIATION_WEIGHTS.items()
    }
    make_rectangle_experiment = partial(
        Experiment,
        title="Backward heat on a rectangle",
        full_model=fm.BackwardHeat(SHAPE, diffusivity=0.64),
        noise_std=1.0,
        generate_fields=gi.fields.rectangles,
        example_count=1600 if quick else 24_000,
        variation_options={"weight": 0.04, "bounds": VALUE_RANGE},
        labels=LABELS,
    )
    return digit_experiments | {
        "rectangles-mcmc": make_rectangle_experiment(route=1, weights_name="rectangles-prior"),
        "rectangles-amortized": make_rectangle_experiment(
            route=2, weights_name="rectangles-sampler"
        ),
    }


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv, uses_mnist=True)
    run_experiments(make_experiments(arguments.quick, arguments.mnist), arguments)


if __name__ == "__main__":
    main()
