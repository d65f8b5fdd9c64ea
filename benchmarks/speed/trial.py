"""The return types of a case's setup function, and its scratch files."""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Run = Callable[[], Any]
SCRATCH_VARIABLE = "GANINVERSE_BENCHMARK_SCRATCH"


@dataclass
class Trial:
    """One workload, whose untimed setup is complete.

    Attributes:
        run: Runs ganinverse on the workload.
        peers: By name, functions that build a peer and return its `Run`. They import the peer,
            so that it may be missing, and so that its memory is not counted as ours.
        tolerance: The relative L2 distance allowed between the results, which are arrays or tuples
            of them. With None they are random or are files, and are not compared.
        amount: For a rate, the number of the case's units in a result.
        get_peak: Returns the peak memory in MB, if `run` starts another process.
    """

    run: Run
    peers: Mapping[str, Callable[[], Run]] = field(default_factory=dict)
    tolerance: float | None = None
    amount: Callable[[Any], float] | None = None
    get_peak: Callable[[], float] | None = None


@dataclass
class Rates:
    """From a setup function that times both sides itself: median units per second."""

    rate: float
    peer_name: str
    peer_rate: float
    run_count: int


def get_scratch_path(name: str) -> Path:
    """A path in the directory that the cases of one run of the suite share."""
    return Path(os.environ[SCRATCH_VARIABLE]) / name


def get_or_create_file(write: Callable[..., object], name: str, *arguments: Any) -> Path:
    """The file or directory that ``write(path, *arguments)`` creates on the first call.

    Another process writes it, so that it does not raise this one's peak memory.
    """
    path = get_scratch_path(name)
    marker_path = get_scratch_path(f"{name}.done")
    if not marker_path.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write, path, *arguments).result()
        marker_path.touch()
    return path
