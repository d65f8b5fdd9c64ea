"""Time every feature against its peers, with peak memory and growth, as one Markdown table.

    pip install astra-toolbox numpyro pandas scikit-learn xarray
    python benchmarks/suite.py [GROUP ...] [--dolfinx-python PATH]

Run it on an idle machine. A peer that is not installed leaves a marked blank. The method is in
docs/benchmarks.md, and the cases are in speed/catalog.py. The exit status is 1 if a case failed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed.catalog import ALL_GROUPS, DOLFINX_GROUPS, GROUPS, OPTIONAL_GROUPS, SINGLE_THREAD_GROUPS
from speed.table import TABLE_HEADER, Row, format_worst_shortfalls
from speed.trial import SCRATCH_VARIABLE

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run_case(group: str, index: int, scratch_directory: Path, arguments: argparse.Namespace) -> Row:
    """Measure one case in a new process, so that it has its own peak memory."""
    # The peers run on the CPU, so both sides do; gpu.py times the GPU.
    environment = os.environ | {
        SCRATCH_VARIABLE: str(scratch_directory),
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment.setdefault(
        "PYTHONWARNINGS", "ignore"
    )  # Networks trained for ten steps fail their checks.
    if group in SINGLE_THREAD_GROUPS:
        environment |= dict.fromkeys(THREAD_VARIABLES, "1")
    python = sys.executable
    if group in DOLFINX_GROUPS and arguments.dolfinx_python:
        python = arguments.dolfinx_python
        # dolfinx compiles its forms with the compiler of its own environment.
        environment["PATH"] = f"{Path(python).parent}{os.pathsep}{environment['PATH']}"
    result_path = scratch_directory / f"{group}-{index}.json"
    flags = ["--quick"] * arguments.quick + ["--cpu-time"] * arguments.cpu_time
    command = [python, "-m", "speed.measure", group, str(index), str(result_path), *flags]
    # What a peer prints must stay out of the table.
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, stdout=sys.stderr)
    return Row(
        ALL_GROUPS[group][index],
        json.loads(result_path.read_text()) if result_path.exists() else None,
    )


def find_executable(name: str) -> str:
    """The absolute path of the executable `name`."""
    if (path := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(path).absolute())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    group_listing = f"by default {', '.join(GROUPS)}; also {', '.join(OPTIONAL_GROUPS)}"
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=group_listing)
    parser.add_argument(
        "--dolfinx-python",
        type=find_executable,
        metavar="PATH",
        help="a Python with dolfinx and ganinverse, for both sides of the cases that use dolfinx",
    )
    parser.add_argument("--quick", action="store_true", help="one timing each, and no growth")
    parser.add_argument(
        "--cpu-time", action="store_true", help="count CPU time, for an estimate on a busy machine"
    )
    arguments = parser.parse_args()
    if unknown := [group for group in arguments.groups if group not in ALL_GROUPS]:
        parser.error(f"no group is named {', '.join(unknown)}. The groups are {group_listing}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    rows = []
    print(TABLE_HEADER, flush=True)
    seconds_by_group = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        for group in dict.fromkeys(arguments.groups or GROUPS):
            start_time = time.perf_counter()
            for index in range(len(ALL_GROUPS[group])):
                rows.append(run_case(group, index, Path(scratch_directory), arguments))
                print(rows[-1], flush=True)
            seconds_by_group[group] = time.perf_counter() - start_time
    print(f"\n{format_worst_shortfalls(rows)}")
    durations = ", ".join(f"{group} {seconds:.0f}" for group, seconds in seconds_by_group.items())
    print(f"Seconds: {durations}; {sum(seconds_by_group.values()):.0f} in all.", file=sys.stderr)
    return int(any(row.metrics is None for row in rows))


if __name__ == "__main__":
    sys.exit(main())
