"""Infer a two-phase conductivity from the steady temperature, by both routes.

python examples/microstructure.py --out results                                # route 2
python examples/microstructure.py microstructure-mcmc --train 5 --out results  # route 1
"""

from dataclasses import replace
from functools import partial

import torch
from experiment import ConductionExperiment, Experiment, parse_arguments, run_experiments
from torch import Tensor

import forward_models as fm
import ganinverse as gi

MIN_CONDUCTIVITY = 1.0
MAX_CONDUCTIVITY = 100.0


class MicrostructureExperiment(ConductionExperiment):
    def generate_examples(self) -> Tensor:
        """Augment each field with its rotations, reflections and phase swap: all equally likely."""
        fields = super().generate_examples()[:, None]
        # A field's 16 copies stay contiguous, so that they fall in the same validation split.
        fields = torch.cat([fields, fields.mT], dim=1)
        for axis in (2, 3):
            fields = torch.cat([fields, fields.flip(axis)], dim=1)
        return torch.cat([fields, MIN_CONDUCTIVITY + MAX_CONDUCTIVITY - fields], dim=1).flatten(
            0, 1
        )


def make_experiments(quick: bool = False) -> dict[str, Experiment]:
    shape = (20, 20) if quick else (64, 64)
    stripe_width = 0.25 if quick else 0.1
    experiment = MicrostructureExperiment(
        title="Conduction through a microstructure",
        route=2,
        weights_name="microstructure-sampler",
        full_model=fm.HeatConduction(shape, source=1000.0),
        noise_std=0.057,  # 1% of the mean peak temperature
        generate_fields=partial(gi.fields.cahn_hilliard, shape=shape, stripe_width=stripe_width),
        example_count=96 if quick else 2400,
        grid_error_field_count=64 if quick else 256,
        training_options={"components": 32},  # for a file of about 2 MB
        variation_options={
            "weight": 0.22,
            "bounds": (MIN_CONDUCTIVITY, MAX_CONDUCTIVITY),
            "transform": "log",
        },
        labels={"field": "Conductivity", "measurement": "Temperature"},
    )
    mcmc_experiment = replace(
        experiment,
        route=1,
        weights_name="microstructure-prior",
        training_options={},
        is_optional=True,
        has_shipped_weights=False,
    )
    return {"microstructure": experiment, "microstructure-mcmc": mcmc_experiment}


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)
    run_experiments(make_experiments(arguments.quick), arguments)


if __name__ == "__main__":
    main()
