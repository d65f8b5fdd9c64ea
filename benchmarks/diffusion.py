"""Posteriors of a diffusion prior on held-out fields, with default settings.

    python benchmarks/diffusion.py berea-ct berea-conduction --berea berea.npz
    python benchmarks/diffusion.py microstructure --budget 100000
    python benchmarks/diffusion.py rectangles-amortized --train 3

One prior of 32x32 sandstone patches, with conductivities of 1 and 10, serves both Berea problems.
CT has 8 views, with a noise std of 0.3 of the contrast. Conduction reads every node to 1% of the
mean peak temperature. The held-out patches come from distant slices.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import verdicts
from torch import Tensor

import forward_models as fm
import ganinverse as gi
from ganinverse.calibration.metrics import CalibrationCase, summarize_cases

PROBLEMS = ("berea-ct", "berea-conduction", "microstructure", "rectangles-amortized")
BEREA_SHAPE = (32, 32)
BEREA_VALUES = (1.0, 10.0)
#: No constant of the sampler was chosen on patches with this seed.
BEREA_SEED = 1000


def load_problem(
    name: str, berea_path: Path | None, case_count: int
) -> tuple[gi.InverseProblem, Tensor, Tensor]:
    """The problem, its held-out fields and their measurements."""
    if not name.startswith("berea"):
        experiment = verdicts.get_experiments(None)[name]
        return experiment.problem, *verdicts.simulate_cases(experiment, case_count)
    fields = sample_berea_patches(berea_path, slice(320, None), 200, BEREA_SEED)
    if name == "berea-ct":
        model = fm.Radon(BEREA_SHAPE, angles_deg=torch.arange(8) * 22.5)
        noise_std = 0.3 * (BEREA_VALUES[1] - BEREA_VALUES[0])
    else:
        model = fm.HeatConduction(BEREA_SHAPE)
        noise_std = 0.01 * float(model(fields).amax((1, 2)).mean())
    problem = gi.InverseProblem(model, gi.GaussianNoise(std=noise_std))
    return problem, fields[:case_count], problem.simulate(fields[:case_count], seed=BEREA_SEED)


def sample_berea_patches(path: Path | None, slices: slice, patch_count: int, seed: int) -> Tensor:
    image = np.load(path)["volume"][slices]
    return gi.fields.patches(patch_count, BEREA_SHAPE, image=image, values=BEREA_VALUES, seed=seed)


def load_or_train_prior(name: str, arguments: argparse.Namespace) -> gi.DiffusionPrior:
    material = name.split("-", maxsplit=1)[0]
    path = arguments.weights / f"{material}-diffusion.safetensors"
    if not path.exists():
        if material == "berea":
            examples = sample_berea_patches(arguments.berea, slice(240), 20_000, seed=2)
        else:
            examples = verdicts.get_experiments(None)[name].generate_examples()
        gi.train_prior(examples, objective="diffusion", minutes=arguments.train, seed=0).save(path)
    return gi.load(path)


def print_row(
    name: str,
    prior: gi.DiffusionPrior,
    problem: gi.InverseProblem,
    fields: Tensor,
    measurements: Tensor,
    budget: int | None,
) -> None:
    """`calibrate` does not return the posteriors, whose misfits and times the row needs."""
    posteriors = []
    durations = []
    for index, measurement in enumerate(measurements):
        start_time = time.perf_counter()
        posteriors.append(
            gi.sample_posterior(problem, prior, measurement, draws=64, budget=budget, seed=index)
        )
        durations.append(time.perf_counter() - start_time)
    cases = [
        CalibrationCase(field, item.samples, item.diagnostics.trusted, item.diagnostics.converged)
        for field, item in zip(fields, posteriors, strict=True)
    ]
    rng = torch.Generator().manual_seed(0)
    calibration = summarize_cases(cases, prior.get_example_directions(rng), fields.roll(1, 0), rng)
    misfit = statistics.median(posterior.diagnostics.fit.misfit for posterior in posteriors)
    print(
        f"| {name} | {calibration.rms_error:.3g} | {misfit:.2f} | {calibration.coverage:.2f} "
        f"| {calibration.spread_ratio:.2f} | {calibration.converged:.0%} "
        f"| {calibration.trusted:.0%} | {statistics.median(durations):.0f} "
        f"| {max(durations):.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--berea", type=Path, help="the scan of data/README.md")
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--budget", type=int, help="gradients for each field, if not the default")
    parser.add_argument("--train", type=float, default=10, metavar="MINUTES")
    parser.add_argument(
        "--weights", type=Path, default=Path("results"), help="a directory that retains the priors"
    )
    arguments = parser.parse_args()
    if not arguments.berea and any(name.startswith("berea") for name in arguments.problems):
        parser.error("The Berea problems need --berea.")
    warnings.simplefilter("ignore", gi.UntrustedWarning)
    print(
        "| Problem | RMS error | Misfit | Coverage | Spread ratio | Converged | Trusted "
        "| Median seconds | Most seconds |\n|---" + "|--:" * 8 + "|"
    )
    for name in arguments.problems:
        prior = load_or_train_prior(name, arguments)
        print_row(
            name, prior, *load_problem(name, arguments.berea, arguments.cases), arguments.budget
        )


if __name__ == "__main__":
    main()
