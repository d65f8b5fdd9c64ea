"""Automatic checkpoints, for calls that are interrupted and were given no `checkpoint`.

Such a call keeps its entries in memory, and writes them to the cache directory only when it is
interrupted. The file is named by the call's inputs, so the same call finds it and resumes.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ..runtime.messages import warn_caller
from ..version import __version__
from .fingerprint import compute_fingerprint

DIRECTORY_VARIABLE = "GANINVERSE_RECOVERY_DIR"
MAX_AGE_SECONDS = 30 * 24 * 3600
#: A few float32 rounding errors. A call is often interrupted in order to edit its model, and a
#: needless restart costs only time.
RECOVERY_TOLERANCE = 5e-7
#: The directory may be shared with a user's files, which must not match the names that expire.
_FILE_SUFFIX = ".ganinverse-recovery"
_FILE_GLOB = f"{{}}-{'[0-9a-f]' * 32}{_FILE_SUFFIX}"


class StaleRecoveryError(ValueError):
    """The user's code has changed since the automatic checkpoint was written."""


@dataclass
class ResumableCall:
    """One call of a `make_resumable` function.

    Attributes:
        exit_stack: Closes when the call ends.
        path: The automatic checkpoint, once the call has read or written one.
    """

    function_name: str
    exit_stack: ExitStack = field(default_factory=ExitStack)
    path: Path | None = None

    def has_candidates(self) -> bool:
        """Whether a checkpoint could match. Most calls need not hash their inputs."""
        return any(get_recovery_directory().glob(_FILE_GLOB.format(self.function_name)))

    def compute_path(self, input_hashes: Mapping[str, str], seed: int | None) -> Path:
        key = compute_fingerprint([__version__, input_hashes, seed])[:32]
        return get_recovery_directory() / f"{self.function_name}-{key}{_FILE_SUFFIX}"

    def delete_file(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                self.path.unlink()


current_call: ContextVar[ResumableCall | None] = ContextVar("current_call", default=None)


def get_recovery_directory() -> Path:
    configured = os.environ.get(DIRECTORY_VARIABLE)
    return Path(configured).expanduser() if configured else user_cache_path("ganinverse") / "runs"


def prepare_recovery_directory() -> None:
    """Create it for this user only, and delete checkpoints older than `MAX_AGE_SECONDS`."""
    directory = get_recovery_directory()
    directory.mkdir(0o700, parents=True, exist_ok=True)
    for path in directory.glob(_FILE_GLOB.format("*")):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > MAX_AGE_SECONDS:
                path.unlink()


def make_resumable[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Guard the `Checkpoint` that `function` opens against interrupts, until the call ends."""

    @wraps(function)
    def call_resumably(*arguments: Any, **keywords: Any) -> Result:
        call = ResumableCall(function.__name__)
        token = current_call.set(call)
        try:
            with call.exit_stack:
                result = function(*arguments, **keywords)
        except StaleRecoveryError as error:
            if call.path is None:  # The checkpoint belongs to an enclosing call.
                raise
            call.path.unlink(missing_ok=True)
            warn_caller(str(error))
        else:
            call.delete_file()
            return result
        finally:
            current_call.reset(token)
        return call_resumably(*arguments, **keywords)

    return call_resumably
