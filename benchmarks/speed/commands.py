"""The commands, from the start of their process to its end.

This module imports no large library, because a child process inherits its parent's peak memory.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .resources import get_peak_megabytes
from .trial import Trial, get_or_create_file, get_scratch_path

CONFIG_TEMPLATE = """
route = "{name}"
out = "route-{route}"
[examples]
path = "scans"
origin = "lower"
[measurement]
path = "temperatures.npy"
[model]
name = "HeatConduction"
[noise]
std = 0.02
[train]
steps = 10
[calibrate]
fields = {held_out}
draws = 100
baseline = false
[sample]
{sample}
"""
RESULT_PATTERNS = {
    "train": "sampler.safetensors",
    "sample": "posterior.safetensors",
    "calibrate": "calibration.safetensors",
    "report": "report.html",
    "run": "*.safetensors",
}
PREREQUISITES = {"sample": "train", "calibrate": "train", "report": "sample"}
# After ten steps of training, a result is likely to fail its checks.
COMPLETED_STATUSES = (0, 3, 4)


@dataclass
class Command:
    """Runs ganinverse in `directory`, after it deletes the files that match `results_pattern`.

    The command would otherwise reuse those results.
    """

    arguments: tuple[str, ...]
    directory: Path
    results_pattern: str | None = None
    peak_megabytes: float = 0.0

    def __call__(self) -> None:
        for path in self.directory.glob(self.results_pattern) if self.results_pattern else ():
            path.unlink()
        command = [sys.executable, "-m", "ganinverse", *self.arguments]
        with tempfile.TemporaryFile("w+") as log:
            child = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
            self.peak_megabytes = get_peak_megabytes(usage)
            if child.returncode not in COMPLETED_STATUSES:
                log.seek(0)
                raise RuntimeError(f"{command} ended with {child.returncode}:\n{log.read()}")

    def to_trial(self) -> Trial:
        return Trial(self, get_peak=lambda: self.peak_megabytes)


def _write_project(directory: Path, example_count: int) -> None:
    import numpy as np
    import tifffile

    from .problems import make_inclusion_problem, simulate_measurements

    (directory / "scans").mkdir(parents=True)
    for index, field in enumerate(make_inclusion_problem(example_count)[0].numpy()):
        tifffile.imwrite(directory / "scans" / f"{index}.tif", field)
    np.save(directory / "temperatures.npy", simulate_measurements(1)[0].numpy())
    routes = {
        1: ("mcmc", "draws = 20\nwarmup = 20\nmax_steps = 7"),
        2: ("amortized", f"draws = {example_count}"),
    }
    for route, (name, sample_options) in routes.items():
        text = CONFIG_TEMPLATE.format(
            route=route, name=name, sample=sample_options, held_out=example_count // 20
        )
        (directory / f"route-{route}.toml").write_text(text)


def _get_project(example_count: int) -> Path:
    return get_or_create_file(_write_project, f"project-{example_count}", example_count)


def prepare_help(_: int) -> Trial:
    return Command(("--help",), get_scratch_path("")).to_trial()


def prepare_init(_: int) -> Trial:
    return Command(("init",), get_scratch_path(""), "problem.toml").to_trial()


def prepare_simulate(example_count: int) -> Trial:
    arguments = ("simulate", "route-2.toml", "--field", "scans/0.tif", "--out", "simulated.npy")
    return Command(arguments, _get_project(example_count), "simulated.npy").to_trial()


def prepare_stage(example_count: int, *, command: str, route: int) -> Trial:
    """Only `command` is timed: its prerequisite runs beforehand, and is reused."""
    directory = _get_project(example_count)
    config = f"route-{route}.toml"
    output_name = f"route-{route}"
    if (prerequisite := PREREQUISITES.get(command)) and not (
        directory / output_name / RESULT_PATTERNS[prerequisite]
    ).exists():
        Command((prerequisite, config), directory)()
    return Command(
        (command, config), directory, f"{output_name}/{RESULT_PATTERNS[command]}"
    ).to_trial()
