"""Choose the positions of 16 temperature sensors.

    python examples/sensor_placement.py [rectangles | inclusions] --out placement

The chosen layout is compared with two uniform grids and with random layouts, on held-out fields.
These priors have four parameters, so importance sampling over the examples gives the posterior
mean, and the comparison does not depend on a network's training.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import forward_models as fm
import ganinverse as gi

SHAPE = (28, 28)
SENSORS_PER_SIDE = 4
HELD_OUT_COUNT = 2000
#: For each problem: its field generator, its forward model, and a sensor's noise std.
PROBLEMS = {
    "rectangles": (gi.fields.rectangles, fm.BackwardHeat(SHAPE, diffusivity=0.64), 0.1),
    "inclusions": (gi.fields.inclusions, fm.HeatConduction(SHAPE), 0.018),
}


def make_grid(points_per_side: int, margin: float) -> Tensor:
    """A ``(points_per_side**2, 2)`` uniform grid in the unit square, `margin` from its edges."""
    return torch.cartesian_prod(*[torch.linspace(margin, 1 - margin, points_per_side)] * 2)


def compute_held_out_error(
    problem: gi.InverseProblem, examples: Tensor, truths: Tensor, noise_std: float
) -> float:
    """The RMS error of the importance-sampled posterior mean, over `truths`."""
    distances = torch.cdist(problem.simulate(truths, seed=0), problem.model(examples)) / noise_std
    posterior_means = (-distances.square() / 2).softmax(1) @ examples.flatten(1)
    return math.sqrt((posterior_means - truths.flatten(1)).square().mean())


def compare_layouts(
    problem_name: str, output_directory: Path, examples: int = 40_000
) -> dict[str, float]:
    """Plot each sensor layout, and return the RMS error of its posterior mean.

    `examples` is the number of prior samples, in addition to the held-out fields.
    """
    make_fields, model, noise_std = PROBLEMS[problem_name]
    fields = make_fields(HELD_OUT_COUNT + examples, SHAPE, seed=0)
    domain_length = model.extent[1]

    def make_problem(positions: Tensor) -> gi.InverseProblem:
        """The problem with sensors at ``(m, 2)`` positions in the unit square."""
        return gi.InverseProblem(
            fm.Sensors(model, domain_length * positions), gi.GaussianNoise(std=noise_std)
        )

    candidates = make_grid(26, 1 / 27)
    placement = gi.place_sensors(
        make_problem(candidates),
        fields[HELD_OUT_COUNT:],
        SENSORS_PER_SIDE**2,
        draws=examples // 2,
        seed=0,
    )
    layouts = {
        "Chosen": candidates[placement.chosen],
        "Grid": make_grid(SENSORS_PER_SIDE, 1 / (SENSORS_PER_SIDE + 1)),
        "Wide grid": make_grid(SENSORS_PER_SIDE, 1 / (2 * SENSORS_PER_SIDE)),
    }
    for seed in (1, 2, 3):
        permutation = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(seed))
        layouts[f"Random {seed}"] = candidates[permutation[: SENSORS_PER_SIDE**2]]

    figure = Figure(figsize=(9, 6.4), layout="constrained")
    errors = {}
    figure.suptitle("Sensors over the prior's standard deviation")
    for axes, (label, positions) in zip(figure.subplots(2, 3).flat, layouts.items(), strict=True):
        errors[label] = compute_held_out_error(
            make_problem(positions), fields[HELD_OUT_COUNT:], fields[:HELD_OUT_COUNT], noise_std
        )
        print(f"{label}: RMS error {errors[label]:.3f}", flush=True)
        axes.imshow(fields.std(0).numpy(), origin="lower", extent=model.extent, cmap="Blues")
        axes.scatter(*(domain_length * positions).T, color="darkorange", edgecolor="black")
        axes.set_title(f"{label}: RMS error {errors[label]:.3f}")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{problem_name}.png")
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", nargs="?", choices=PROBLEMS, default="rectangles")
    parser.add_argument("--out", type=Path, default=Path("placement"))
    arguments = parser.parse_args()
    compare_layouts(arguments.problem, arguments.out)
