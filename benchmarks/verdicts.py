"""How often the shipped samplers' posteriors are trusted, in and out of distribution.

    python benchmarks/verdicts.py --mnist t10k-images-idx3-ubyte.gz [--cases 200] [NAME ...]

A case counts as wrong if the RMS error of its mean is more than twice its RMS std.
"""

import argparse
import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import ganinverse as gi

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import backward_heat
import inclusions
import microstructure
import shepp_logan
from experiment import WEIGHTS_DIRECTORY, Experiment

#: No limit of the checks was chosen on fields with this seed. Digits have only the seeds 0 to 2.
SEED = 1000
DIGIT_SEED = 0
UNUSUAL_DISCS = {
    "disc of 50": {"conductivity": 50.0},
    "disc of 0.5": {"conductivity": 0.5},
    "background of 0.9": {"background": 0.9},
    "two discs": {"discs": 2, "radius": (0.1, 0.2), "margin": 0.2},
}
LESION_RADIUS = 5
LESION_CONTRAST = 0.3

#: True fields and their measurements.
type Cases = tuple[Tensor, Tensor]


def get_experiments(mnist_path: Path | None) -> dict[str, Experiment]:
    experiments = inclusions.make_experiments() | shepp_logan.make_experiments()
    experiments |= (
        backward_heat.make_experiments(mnist_path=mnist_path) | microstructure.make_experiments()
    )
    return {name: experiment for name, experiment in experiments.items() if experiment.route == 2}


def simulate_cases(experiment: Experiment, case_count: int, **generator_options: object) -> Cases:
    """Cases of `experiment`, whose field generator takes `generator_options` as keywords."""
    seed = DIGIT_SEED if "digit" in experiment.weights_name else SEED
    modified_experiment = replace(
        experiment, generate_fields=partial(experiment.generate_fields, **generator_options)
    )
    fields, readings = modified_experiment.simulate_readings(case_count, seed)
    return fields, experiment.simulate_measurements(readings, SEED)


def simulate_lesions(
    experiment: Experiment, case_count: int, contrast: float = LESION_CONTRAST
) -> tuple[Cases, Tensor]:
    """Phantoms with a lesion inside the skull, and each lesion's (row, column)."""
    fields, readings = experiment.simulate_readings(case_count, SEED)
    centers = torch.randint(40, 88, (case_count, 2), generator=torch.Generator().manual_seed(SEED))
    pixels = torch.cartesian_prod(*map(torch.arange, fields.shape[1:]))
    distances = torch.cdist(centers.float(), pixels.float()).view_as(fields)
    lesions = contrast * (distances <= LESION_RADIUS)
    measurements = experiment.simulate_measurements(readings + experiment.full_model(lesions), SEED)
    return (fields + lesions, measurements), centers


def simulate_unusual(
    name: str, experiment: Experiment, case_count: int
) -> Iterator[tuple[str, Cases]]:
    if name == "inclusions":
        for label, generator_options in UNUSUAL_DISCS.items():
            yield label, simulate_cases(experiment, case_count, **generator_options)
    if name == "microstructure":
        fields, measurements = simulate_cases(experiment, case_count)
        noise = measurements - experiment.full_model(fields)
        high_contrast_fields = 1 + (fields - 1) * 199 / 99
        yield "readings x1.8", (fields, 1.8 * measurements)
        yield "noise x3", (fields, measurements + 2 * noise)
        yield (
            "phases 1 and 200",
            (high_contrast_fields, experiment.full_model(high_contrast_fields) + noise),
        )


def sample_posteriors(
    experiment: Experiment, measurements: Tensor, *, refine: bool = True
) -> list[gi.Posterior]:
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        return gi.load(experiment.get_weights_path(WEIGHTS_DIRECTORY)).sample(
            measurements, draws=32, refine=refine, seed=0
        )


def count_located(posteriors: list[gi.Posterior], centers: Tensor) -> int:
    """How many local tests fail, with their peak inside the lesion."""
    local_residuals = (posterior.diagnostics.fit.local_residual for posterior in posteriors)
    return sum(
        math.dist(local_residual.peak_index, center) <= LESION_RADIUS
        and float(local_residual.statistics[local_residual.peak_index]) > local_residual.limit
        for local_residual, center in zip(local_residuals, centers.tolist(), strict=True)
    )


def print_row(name: str, label: str, fields: Tensor, posteriors: list[gi.Posterior]) -> None:
    is_trusted = torch.tensor([posterior.diagnostics.trusted for posterior in posteriors])
    pairs = zip(posteriors, fields, strict=True)
    is_wrong = torch.stack(
        [(posterior.mean - field).norm() > 2 * posterior.std.norm() for posterior, field in pairs]
    )
    counts = len(fields), int(is_trusted.sum()), int((is_trusted & is_wrong).sum())
    print("|", " | ".join(map(str, (name, label, *counts))), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--cases", type=int, default=200, help="a quarter as many are unusual")
    arguments = parser.parse_args()
    experiments = get_experiments(arguments.mnist)
    unusual_count = arguments.cases // 4
    print("| Sampler | Fields | Cases | Trusted | Trusted and wrong |\n|---|---|--:|--:|--:|")
    for name in arguments.names or experiments:
        experiment = experiments[name]
        ordinary = "ordinary", simulate_cases(experiment, arguments.cases)
        for label, cases in (ordinary, *simulate_unusual(name, experiment, unusual_count)):
            print_row(name, label, cases[0], sample_posteriors(experiment, cases[1]))
        if name.startswith("ct-"):
            (fields, measurements), centers = simulate_lesions(experiment, unusual_count)
            posteriors = sample_posteriors(experiment, measurements)
            label = f"lesion, {count_located(posteriors, centers)} located"
            print_row(name, label, fields, posteriors)


if __name__ == "__main__":
    main()
