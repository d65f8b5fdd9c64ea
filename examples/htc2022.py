"""Segment a limited-angle scan of the Helsinki Tomography Challenge 2022, with its uncertainty.

    python examples/htc2022.py htc2022_07a_limited.mat --out disc
    python examples/htc2022.py --train 2.5

The scans are by Meaney, Silva de Moura and Siltanen (doi:10.5281/zenodo.6984868, CC BY 4.0). The
network is trained only on synthetic discs; see docs/htc2022.md.
"""

import argparse
from pathlib import Path

import numpy as np
from htc.inference import MISFIT_CAUSE, sample_scan_posterior, segment_posterior
from htc.scans import read_scan
from htc.training import train_sampler
from skimage.io import imsave

import ganinverse as gi

WEIGHTS_PATH = Path(__file__).parents[1] / "data" / "htc2022.safetensors"
DRAW_COUNT = 192
QUICK_DRAW_COUNT = 8


def main(argv: list[str] | None = None) -> gi.Posterior | None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan", type=Path, nargs="?", help="a .mat or .npz file")
    parser.add_argument(
        "--out", type=Path, default=Path("htc2022"), help="directory for the results"
    )
    parser.add_argument("--weights", type=Path, default=WEIGHTS_PATH, help="the network's file")
    parser.add_argument("--train", type=float, metavar="MINUTES", help="first replace the weights")
    parser.add_argument("--quick", action="store_true", help=f"only {QUICK_DRAW_COUNT} draws")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if arguments.scan is None and arguments.train is None:
        parser.error("give a scan, or --train MINUTES")
    try:
        return run_example(arguments)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


def run_example(arguments: argparse.Namespace) -> gi.Posterior | None:
    """Train if `arguments.train` is set, and then segment `arguments.scan` if there is one."""
    scan = arguments.scan and read_scan(arguments.scan)
    if arguments.train is not None:
        sampler = train_sampler(arguments.train, arguments.seed)
        sampler.save(arguments.weights, compact=True)
        print(f"{sampler.describe()}\nWeights: {arguments.weights}")
    if scan is None:
        return None
    if not arguments.weights.exists():
        raise OSError(f"There are no weights at {arguments.weights}. Pass --weights or --train.")

    draw_count = QUICK_DRAW_COUNT if arguments.quick else DRAW_COUNT
    posterior = sample_scan_posterior(scan, gi.load(arguments.weights), draw_count, arguments.seed)
    notes = {"Scan": arguments.scan.name, "Middle view": f"{scan.middle_angle % 360:g} degrees"}
    messages = posterior.diagnostics.warnings
    if not posterior.diagnostics.fit.acceptable:
        notes["Misfit"] = MISFIT_CAUSE
        messages.append(MISFIT_CAUSE)
    report_path = gi.write_report(
        posterior,
        arguments.out / "report.html",
        title=f"Acrylic disc, from {scan.arc:.0f} degrees of views",
        labels={"field": "Share of acrylic", "measurement": "-log(I/I0)", "length": "mm"},
        notes=notes,
    )
    image_path = arguments.out / "segmentation.png"
    imsave(
        image_path,
        255 * segment_posterior(posterior).numpy().astype(np.uint8),
        check_contrast=False,
    )
    np.save(arguments.out / "uncertainty.npy", posterior.std.numpy())
    print(posterior.diagnostics.verdict, *messages, sep="\n")
    print(f"Segmentation: {image_path}\nReport: {report_path}")
    return posterior


if __name__ == "__main__":
    main()
