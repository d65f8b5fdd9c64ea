"""Amortized draws with and without refinement by the forward model, on held-out fields.

    python benchmarks/refinement.py microstructure [--train MINUTES]
    python benchmarks/refinement.py aquifer --image bangladesh.sgems --train MINUTES
    python benchmarks/refinement.py lesions

The microstructure and the lesions use the shipped samplers, unless one is trained. The aquifer has
48x48 cells over 500 m, with conductivities of 1e-5 and 1e-3 m/s from patches of the training image.
25 wells read the head to 0.02 m, while 4 of them pump in turn. Its held-out fields come from the
last fifth of the image's columns.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import torch
import verdicts
from torch import Tensor
from torch.nn.functional import max_pool2d

import forward_models as fm
import ganinverse as gi

AQUIFER_SHAPE = (48, 48)
AQUIFER_LENGTH = 500.0
AQUIFER_THICKNESS = 10.0
PUMPING_RATE = 0.002
PUMPING_WELL_INDICES = (6, 8, 16, 18)
DRAW_COUNT = 64
NEIGHBORHOOD_WIDTH = 2


def make_aquifer_problem() -> gi.InverseProblem:
    """Wells lie on the nodes nearest to a jittered 5x5 grid."""
    spacing = AQUIFER_LENGTH / (AQUIFER_SHAPE[0] - 1)
    centers = torch.cartesian_prod(*[torch.linspace(5, 42, 5)] * 2)
    jitter = torch.randint(-2, 3, centers.shape, generator=torch.Generator().manual_seed(0))
    nodes = centers.round().long() + jitter
    sources = torch.zeros(len(PUMPING_WELL_INDICES), *AQUIFER_SHAPE, dtype=torch.float64)
    for source, (row, column) in zip(sources, nodes[list(PUMPING_WELL_INDICES)], strict=True):
        source[row, column] = -PUMPING_RATE / (AQUIFER_THICKNESS * spacing**2)
    model = fm.HeatConduction(
        AQUIFER_SHAPE,
        source=sources,
        sensors=spacing * nodes.flip(1),
        length=AQUIFER_LENGTH,
        boundaries={
            "left": fm.FixedTemperature(102.0),
            "right": fm.FixedTemperature(100.0),
            "bottom": fm.Flux(),
            "top": fm.Flux(),
        },
    )
    return gi.InverseProblem(model, gi.GaussianNoise(std=0.02))


def make_aquifer_fields(image_path: Path, case_count: int) -> tuple[Tensor, Tensor]:
    """Training fields, and held-out fields from distant columns."""
    conductivity = 1e-5 * 100 ** torch.as_tensor(gi.read_array(image_path)).float().squeeze()
    split_column = 4 * conductivity.shape[1] // 5
    return (
        gi.fields.patches(12_000, AQUIFER_SHAPE, image=conductivity[:, :split_column], seed=0),
        gi.fields.patches(case_count, AQUIFER_SHAPE, image=conductivity[:, split_column:], seed=1),
    )


def print_comparison(sampler: gi.AmortizedSampler, fields: Tensor, measurements: Tensor) -> None:
    print("| Draws | RMS error | Misfit | Coverage | Spread ratio | Trusted | Seconds a field |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for label, refine in (("Single pass", False), ("Refined", True)):
        start_time = time.perf_counter()
        calibration = gi.calibrate(
            sampler,
            None,
            fields,
            measurements=measurements,
            draws=DRAW_COUNT,
            refine=refine,
            seed=0,
        )
        seconds = (time.perf_counter() - start_time) / len(fields)
        posteriors = sampler.sample(measurements, draws=2, refine=refine, seed=0)
        misfit = statistics.median(posterior.diagnostics.fit.misfit for posterior in posteriors)
        print(
            f"| {label} | {calibration.rms_error:.3g} | {misfit:.2f} | {calibration.coverage:.2f} "
            f"| {calibration.spread_ratio:.2f} | {calibration.trusted:.0%} | {seconds:.1f} |",
            flush=True,
        )


def print_lesion_recovery(case_count: int) -> None:
    """The excess over the phantom without the lesion, as a fraction of the true excess.

    It is summed over the lesion's own pixels, and over those within `NEIGHBORHOOD_WIDTH` of them.
    The first sum is biased low even for an exact posterior, whose edge is never the true one.
    """
    experiment = verdicts.get_experiments(None)["ct-10"]
    sampler = gi.load(experiment.get_weights_path(verdicts.WEIGHTS_DIRECTORY))
    phantoms, _ = experiment.simulate_readings(case_count, verdicts.SEED)
    print("| Contrast | Draws | Region | Median recovered | Inside the 90% interval |")
    print("|--:|---|---|--:|--:|")
    for contrast in (0.3, -0.15):
        (fields, measurements), _ = verdicts.simulate_lesions(experiment, case_count, contrast)
        masks = (fields != phantoms).float()
        neighborhoods = max_pool2d(masks, 2 * NEIGHBORHOOD_WIDTH + 1, 1, NEIGHBORHOOD_WIDTH)
        for label, refine in (("Single pass", False), ("Refined", True)):
            posteriors = sampler.sample(measurements, draws=64, refine=refine, seed=0)
            draws = torch.stack([posterior.samples for posterior in posteriors])
            for region_name, regions in (("Lesion", masks), ("Neighbourhood", neighborhoods)):
                sums = torch.einsum("cdhw,chw->cd", draws - phantoms[:, None], regions)
                fractions = sums / (contrast * masks.sum((1, 2))[:, None])
                low, high = fractions.quantile(torch.tensor([0.05, 0.95]), dim=1)
                covered_count = int(((low <= 1) & (high >= 1)).sum())
                print(
                    f"| {contrast} | {label} | {region_name} | {fractions.mean(1).median():.0%} "
                    f"| {covered_count} of {case_count} |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=("microstructure", "aquifer", "lesions"))
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--train", type=float, metavar="MINUTES")
    parser.add_argument("--image", type=Path, help="the aquifer's binary training image")
    parser.add_argument("--weights", type=Path, help="a sampler's file, which --train replaces")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gi.UntrustedWarning)
    if arguments.problem == "lesions":
        print_lesion_recovery(arguments.cases)
        return
    if arguments.problem == "aquifer":
        if not (arguments.image and (arguments.train or arguments.weights)):
            parser.error("The aquifer needs --image, and --train or --weights.")
        problem = make_aquifer_problem()
        examples, fields = make_aquifer_fields(arguments.image, arguments.cases)
        measurements = problem.simulate(fields, seed=verdicts.SEED)
        if arguments.train:
            sampler = gi.train_amortized(examples, problem=problem, minutes=arguments.train, seed=0)
    else:
        experiment = verdicts.get_experiments(None)["microstructure"]
        fields, measurements = verdicts.simulate_cases(experiment, arguments.cases)
        if arguments.train:
            examples = experiment.generate_examples()
            sampler = experiment.train_method(examples, minutes=arguments.train)
    if not arguments.train:
        path = arguments.weights or experiment.get_weights_path(verdicts.WEIGHTS_DIRECTORY)
        sampler = gi.load(path)
    elif arguments.weights:
        sampler.save(arguments.weights, overwrite=True)
    print_comparison(sampler, fields, measurements)


if __name__ == "__main__":
    main()
