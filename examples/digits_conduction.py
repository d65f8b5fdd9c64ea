"""Infer a digit-shaped conductivity from full or masked temperatures, by latent-space MCMC.

    python examples/digits_conduction.py --mnist t10k-images-idx3-ubyte.gz --out results

The digits are MNIST's, by LeCun, Cortes and Burges; see data/README.md.
"""

from dataclasses import replace
from pathlib import Path

import torch
from experiment import (
    ConductionExperiment,
    DigitSplits,
    Experiment,
    parse_arguments,
    run_experiments,
)

import forward_models as fm

SHAPE = (28, 28)
VALUE_RANGE = (1.0, 10.0)


def make_experiments(quick: bool = False, mnist_path: Path | None = None) -> dict[str, Experiment]:
    unmasked = ConductionExperiment(
        title="Conduction through a digit",
        route=1,
        weights_name="digits-conduction-prior",
        full_model=fm.HeatConduction(SHAPE, source=10.0, origin="upper"),
        noise_std=0.0052,  # 1% of the mean peak temperature
        generate_fields=DigitSplits(mnist_path, VALUE_RANGE),
        example_count=800 if quick else 9392,
        grid_error_field_count=200,
        training_options={"latent_dim": 100},
        variation_options={"weight": 0.5, "bounds": VALUE_RANGE, "transform": "log"},
        labels={"field": "Conductivity", "measurement": "Temperature"},
    )
    is_measured = torch.ones(SHAPE, dtype=torch.bool)
    is_measured[9:19, 9:19] = False
    title = f"{unmasked.title}, with its middle unmeasured"
    # The chains mix slowly in the masked region: some runs need twice the default budget.
    masked = replace(unmasked, title=title, mask=is_measured, budget=2_000_000)
    return {"digits-conduction": unmasked, "digits-masked": masked}


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv, uses_mnist=True)
    run_experiments(make_experiments(arguments.quick, arguments.mnist), arguments)


if __name__ == "__main__":
    main()
