"""Invert the conductivity of a patch of Berea sandstone, with a prior trained on other slices.

    python examples/berea.py berea.npz --out berea

The file contains `volume`, a segmented scan with 0 for pore and 255 for grain, by Mosser, Dubrule
and Blunt (arXiv:1704.03225); see data/README.md.
"""

import argparse
from pathlib import Path

import numpy as np

import forward_models as fm
import ganinverse as gi

SHAPE = (32, 32)
# Conductivities of water and quartz, in W/(m K).
PORE_CONDUCTIVITY = 0.6
GRAIN_CONDUCTIVITY = 7.0


def main(argv: list[str] | None = None) -> gi.Posterior:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan", type=Path, help="an .npz file with the array `volume`")
    parser.add_argument("--out", type=Path, default=Path("berea"), help="directory for report.html")
    parser.add_argument(
        "--minutes", type=float, default=5, help="total time limit for training and sampling"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    seed = arguments.seed
    minutes = arguments.minutes

    # Adjacent slices are nearly identical, so a fifth of the volume separates the two blocks.
    volume = np.load(arguments.scan)["volume"]
    training_block = volume[: len(volume) * 6 // 10]
    held_out_block = volume[len(volume) * 8 // 10 :]
    conductivities = PORE_CONDUCTIVITY, GRAIN_CONDUCTIVITY
    examples = gi.fields.patches(
        20_000, SHAPE, image=training_block, values=conductivities, seed=seed
    )
    candidates = gi.fields.patches(
        100, SHAPE, image=held_out_block, values=conductivities, seed=seed
    )
    truth = candidates[candidates.mean((1, 2)).argsort()[25]]  # upper quartile of porosity

    model = fm.HeatConduction(SHAPE, source=100.0)
    noise = gi.GaussianNoise(std=0.01 * model(truth[None]).max())
    problem = gi.InverseProblem(model, noise)
    measurement = problem.simulate(truth, seed=seed)

    prior = gi.train_prior(examples, minutes=0.5 * minutes, seed=seed)
    posterior = gi.sample_posterior(problem, prior, measurement, minutes=0.5 * minutes, seed=seed)
    report_path = gi.write_report(
        posterior, arguments.out / "report.html", title="Berea sandstone", truth=truth
    )

    print(posterior.diagnostics.verdict)
    for name, estimate in (
        ("examples' mean", examples.mean(0)),
        ("posterior mean", posterior.mean),
    ):
        print(f"RMS error of the {name}: {(estimate - truth).square().mean().sqrt():.2f} W/(m K)")
    print(f"RMS posterior std: {posterior.std.square().mean().sqrt():.2f} W/(m K)")
    print(f"Report: {report_path}")
    return posterior


if __name__ == "__main__":
    main()
