"""A process's peak memory and CPU time, on Linux and macOS."""

import resource
import sys
import time


def get_peak_megabytes(usage: resource.struct_rusage) -> float:
    """The peak resident set size, in MB."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def get_peak_memory() -> float:
    return get_peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))


def get_cpu_time() -> float:
    """CPU seconds of this process and of its terminated children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
