"""Amortized inference on held-out fields, against the same U-Net trained as long for squared error.

    python benchmarks/amortized_held_out.py digits inclusions ct --minutes 3 --mnist FILE

FILE is MNIST's t10k-images-idx3-ubyte.gz; without it, it is downloaded.
"""

import argparse
import warnings

import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

HELD_OUT_COUNT = 300


def load_problem(name: str, mnist_path: str | None) -> tuple[Tensor, gi.InverseProblem]:
    if name == "digits":
        fields = gi.fields.mnist(10_000, path=mnist_path, split="test", values=(0, 4))
        model = fm.BackwardHeat((28, 28), diffusivity=0.2)
        noise_std = 0.3
    elif name == "inclusions":
        fields = gi.fields.inclusions(8000 + HELD_OUT_COUNT, (64, 64), seed=0)
        model = fm.HeatConduction((64, 64))
        noise_std = 0.018
    else:
        fields = gi.fields.shepp_logan(8000 + HELD_OUT_COUNT, (64, 64), seed=0)
        model = fm.Radon((64, 64), angles_deg=torch.arange(12) * 15.0)
        noise_std = 1.0
    return fields, gi.InverseProblem(model, gi.GaussianNoise(std=noise_std))


def compute_regression_error(fields, problem, truths, measurements, minutes) -> float:
    """The RMS error of the same network, optimiser and inputs, trained for squared error."""
    options = {"minutes": minutes, "objective": "regression", "seed": 0, "device": "cpu"}
    # A regression has no posterior variance, so its checks fail.
    with warnings.catch_warnings(action="ignore", category=gi.UntrustedWarning):
        regression = gi.train_amortized(fields, problem=problem, **options)
        estimates = [regression.sample(y, draws=2, seed=0).mean for y in measurements]
    return float((torch.stack(estimates) - truths).square().mean().sqrt())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=("digits", "inclusions", "ct"))
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--mnist")
    arguments = parser.parse_args()
    print(
        "| Problem | Coverage | Spread ratio | RMS error | Regression's | Ratio |\n"
        "|---|---|---|---|---|---|"
    )
    for name in arguments.problems:
        fields, problem = load_problem(name, arguments.mnist)
        truths = fields[:HELD_OUT_COUNT]
        fields = fields[HELD_OUT_COUNT:]
        measurements = problem.simulate(truths, seed=1)
        sampler = gi.train_amortized(
            fields, problem=problem, minutes=arguments.minutes, seed=0, device="cpu"
        )
        calibration = gi.calibrate(
            sampler,
            problem,
            truths,
            measurements=measurements,
            draws=100,
            baseline=False,
            seed=0,
            refine=False,
        )
        regression_error = compute_regression_error(
            fields, problem, truths, measurements, arguments.minutes
        )
        print(
            f"| {name} | {calibration.coverage:.3f} | {calibration.spread_ratio:.2f} "
            f"| {calibration.rms_error:.4g} "
            f"| {regression_error:.4g} | {calibration.rms_error / regression_error:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
