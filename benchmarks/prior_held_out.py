"""Latent-space MCMC on real held-out fields, against an exact generator and the fitted Gaussian.

    python benchmarks/prior_held_out.py digits-heat digits-conduction --mnist FILE
    python benchmarks/prior_held_out.py berea-ct --berea FILE

The files are MNIST's t10k-images-idx3-ubyte.gz, which is downloaded if it is not given, and the
Berea scan of data/README.md. Sampling has its default settings. Only the exact generator, whose
chains seldom converge, gets a smaller budget.
"""

import argparse
import time

import numpy as np
import torch
from torch import Tensor

import forward_models as fm
import ganinverse as gi

PROBLEMS = ("digits-heat", "digits-conduction", "berea-ct")
EXACT_BUDGET = 20_000


def load_problem(
    name: str, arguments: argparse.Namespace
) -> tuple[Tensor, Tensor, gi.InverseProblem]:
    """Examples, held-out fields and the problem."""
    if name == "berea-ct":
        volume = np.load(arguments.berea)["volume"]
        examples, truths = (
            gi.fields.patches(patch_count, (32, 32), image=block, values=(0, 1), seed=2)
            for patch_count, block in ((20_000, volume[:240]), (arguments.fields, volume[320:]))
        )
        model = fm.Radon((32, 32), angles_deg=torch.arange(8) * 22.5)
        noise_std = 0.3
    else:
        value_range = (0, 4) if name == "digits-heat" else (1, 10)
        digits = gi.fields.mnist(
            10_000, path=arguments.mnist, split="test", values=value_range, seed=2
        )
        examples = digits[arguments.fields :]
        truths = digits[: arguments.fields]
        if name == "digits-heat":
            model = fm.BackwardHeat((28, 28), diffusivity=0.2)
            noise_std = 0.3
        else:
            model = fm.HeatConduction((28, 28))
            noise_std = 0.01 * float(model(examples[:200]).amax((1, 2)).mean())
    return examples, truths, gi.InverseProblem(model, gi.GaussianNoise(std=noise_std))


def print_row(name: str, setting: str, calibration: gi.Calibration, seconds: str) -> None:
    print(
        f"| {name} | {setting} | {calibration.coverage:.3f} | {calibration.spread_ratio:.2f} "
        f"| {calibration.rms_error:.3g} | {calibration.converged:.0%} "
        f"| {calibration.trusted:.0%} | {seconds} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--fields", type=int, default=50)
    parser.add_argument("--mnist")
    parser.add_argument("--berea")
    arguments = parser.parse_args()
    print(
        "| Problem | Prior | Coverage | Spread ratio | RMS error | Converged | Trusted "
        "| CPU seconds a field |\n" + "|---" * 8 + "|"
    )
    for name in arguments.problems:
        examples, truths, problem = load_problem(name, arguments)
        prior = gi.train_prior(examples, minutes=arguments.minutes, seed=0)
        exact_options = {"generator_error": False, "budget": EXACT_BUDGET, "baseline": False}
        for setting, options in (("Default", {}), ("Exact generator", exact_options)):
            start_time = time.process_time()
            calibration = gi.calibrate(prior, problem, truths, seed=0, progress=True, **options)
            print_row(
                name,
                setting,
                calibration,
                f"{(time.process_time() - start_time) / len(truths):.0f}",
            )
            if calibration.baseline:
                print_row(name, "Fitted Gaussian", calibration.baseline, "")


if __name__ == "__main__":
    main()
