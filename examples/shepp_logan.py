"""Reconstruct a head phantom from a parallel-beam CT scan at three noise levels, by both routes.

python examples/shepp_logan.py --out results             # route 2, at each level
python examples/shepp_logan.py ct-10-mcmc --out results  # route 1, some minutes for each level
"""

from dataclasses import replace
from functools import partial

import torch
from experiment import Experiment, parse_arguments, run_experiments
from torch import Tensor

import forward_models as fm
import ganinverse as gi

#: Total-variation weight, by noise variance. Tuned by benchmarks/full_size.py.
VARIATION_WEIGHTS = {1: 6.0, 10: 2.5, 50: 1.4}


def make_radon_model(resolution: int, view_count: int) -> fm.Radon:
    return fm.Radon(
        (resolution, resolution),
        angles_deg=torch.arange(view_count) * 180 / view_count,
        detectors=resolution,
    )


class TomographyExperiment(Experiment):
    def simulate_readings(self, field_count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Simulate the same phantoms with pixels and detector bins of half the size."""
        view_count, resolution = self.full_model.output_shape
        fine_sinograms = make_radon_model(2 * resolution, view_count)(
            self.generate_fields(field_count, shape=(2 * resolution, 2 * resolution), seed=seed)
        )
        # Average pairs of bins, and convert the lengths from fine to coarse pixels.
        return self.generate_fields(field_count, seed=seed), fine_sinograms.unflatten(
            2, (resolution, 2)
        ).mean(3) / 2

    def compute_direct_estimates(self, y: Tensor) -> dict[str, Tensor]:
        window = "ramp" if self.noise_std <= 1 else "hann"
        return {"Filtered back-projection": self.full_model.fbp(y, window=window)}


def make_experiments(quick: bool = False) -> dict[str, Experiment]:
    resolution = 24 if quick else 128
    model = make_radon_model(resolution, resolution)
    amortized_experiments = {
        f"ct-{variance}": TomographyExperiment(
            title=f"CT of a head phantom, with noise of variance {variance}",
            route=2,
            weights_name=f"ct-{variance}-sampler",
            full_model=model,
            noise_std=variance**0.5,
            generate_fields=partial(gi.fields.shepp_logan, shape=(resolution, resolution)),
            example_count=1600 if quick else 12_000,
            grid_error_field_count=64,
            training_options={"components": 8, "width": 24},  # for files of about 3 MB
            variation_options={"weight": weight, "bounds": (0.0, 1.0)},
            labels={"field": "Density", "measurement": "Line integral"},
        )
        for variance, weight in VARIATION_WEIGHTS.items()
    }
    prior_options = {"objective": "variational", "latent_dim": 100, "batch_size": 16}
    to_mcmc_experiment = partial(
        replace,
        route=1,
        weights_name="shepp-logan-prior",
        training_options=prior_options,
        is_optional=True,
    )
    return amortized_experiments | {
        f"{name}-mcmc": to_mcmc_experiment(experiment)
        for name, experiment in amortized_experiments.items()
    }


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(__doc__, argv)
    run_experiments(make_experiments(arguments.quick), arguments)


if __name__ == "__main__":
    main()
