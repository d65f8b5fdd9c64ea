"""Score examples/htc2022.py on the measured scans of the Helsinki Tomography Challenge.

    python benchmarks/htc2022.py ../shared/data/htc2022

Each scan is one run of the example in a new process, so its seconds include the imports and the
report. The AUROC is that of the posterior std as a detector of misclassified pixels.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ganinverse as gi

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES_DIRECTORY))

from htc.scans import read_scan  # noqa: E402
from htc.scores import compute_auroc, compute_matthews_correlation  # noqa: E402


def find_scans(directory: Path, split: str) -> list[tuple[Path, Path]]:
    """The path of each scan of `split`, "train" or "test", and of its true segmentation."""
    path_pairs = []
    for scan in sorted((directory / split).glob("*")):
        disc_match = re.fullmatch(r"(?:htc2022_)?(t[a-d]|\d\d[a-c])_.*\.(?:mat|npz)", scan.name)
        if disc_match and "recon" not in scan.name:
            path_pairs += [
                (scan, truth) for truth in scan.parent.glob(f"*_{disc_match[1]}_*seg.png")
            ]
    return path_pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", metavar="FOLDER", type=Path, help="holds train/ and test/")
    parser.add_argument("--only", choices=("train", "test"))
    parser.add_argument("--weights", help="instead of the shipped ones")
    arguments = parser.parse_args()
    splits = [arguments.only] if arguments.only else ["train", "test"]
    scans = [case for split in splits for case in find_scans(arguments.directory, split)]
    if not scans:
        parser.error(f"{arguments.directory} has no scans with a segmentation; see data/README.md")
    weights_options = ["--weights", arguments.weights] if arguments.weights else []

    print("| Scan | Arc | Matthews | AUROC | Seconds | Verdict |\n|---|---|---|---|---|---|")
    for scan, truth_path in scans:
        with tempfile.TemporaryDirectory() as output_directory:
            command = [
                sys.executable,
                EXAMPLES_DIRECTORY / "htc2022.py",
                scan,
                "--out",
                output_directory,
                *weights_options,
            ]
            start_time = time.perf_counter()
            output = subprocess.check_output(command, text=True)
            seconds = time.perf_counter() - start_time
            predicted = gi.read_array(Path(output_directory) / "segmentation.png") > 0
            uncertainty = np.load(Path(output_directory) / "uncertainty.npy")
        truth = gi.read_array(truth_path) > 0
        print(
            f"| {scan.stem} | {read_scan(scan).arc:.0f} "
            f"| {compute_matthews_correlation(predicted, truth):.3f} "
            f"| {compute_auroc(uncertainty, predicted != truth):.3f} | {seconds:.0f} "
            f"| {output.splitlines()[0]} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
