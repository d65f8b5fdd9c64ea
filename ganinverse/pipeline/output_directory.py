"""The output directory: finished stages are reused, and outdated results are archived or deleted.

A result stays in place until its replacement is complete. One that gets no replacement is archived
once the command has succeeded.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from ..loading import load
from ..runtime.files import PARTIAL_GLOB, replace_atomically, report_write_errors
from ..runtime.open_files import modify_open_file
from ..storage.archive import Archive, write_archive
from ..storage.collectives import run_on_rank_zero
from ..storage.fingerprint import compute_fingerprint
from ..storage.schema import get_type_tag
from .lock import acquire_lock, is_lock_lost
from .manifest import Manifest

WORK_DIRECTORY = ".work"
ARCHIVE_DIRECTORY = "earlier"


@dataclass(frozen=True)
class StageResult[Value]:
    """A stage's result, and a fingerprint of its inputs and its content."""

    value: Value
    fingerprint: str


@dataclass
class OutputDirectory:
    """The directory of a config's results. Only rank 0 holds the lock and the manifest.

    Attributes:
        overwrite: Keep no copy of a replaced result that is unmodified. Any other file that is
            replaced or outdated is moved to a numbered directory in `ARCHIVE_DIRECTORY`.
        log: Prints a progress message.
    """

    path: Path
    overwrite: bool
    log: Callable[[str], object]
    _manifest: Manifest = field(init=False)
    _lock: BaseFileLock | None = None
    _archive_directory: Path | None = None
    _archived_names: list[str] = field(default_factory=list)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other runs. If the block succeeds, remove the results that it outdated."""
        try:
            run_on_rank_zero(self._acquire_directory)
            yield
            run_on_rank_zero(self._remove_outdated)
        finally:
            if self._lock is not None:
                self._lock.release()
            if self._archived_names:
                names = ", ".join(sorted(self._archived_names))
                self.log(f"Moved the outdated {names} to {self._archive_directory}")

    def _acquire_directory(self) -> None:
        self._lock = acquire_lock(self.path / WORK_DIRECTORY, self.log)
        if self._lock is None:
            raise OSError(f"Another run is using {self.path}. Wait for it, or set out.")
        for directory in (self.path, self.path / WORK_DIRECTORY):
            for partial_file in directory.glob(PARTIAL_GLOB):
                partial_file.unlink()
        self._manifest = Manifest(self.path, self.path / WORK_DIRECTORY)

    def find_checksum(self, name: str, inputs: Any) -> str | None:
        """The checksum of the stage's file, or None unless it was made from `inputs`."""
        return run_on_rank_zero(partial(self._find_checksum, name, inputs))

    def _find_checksum(self, name: str, inputs: Any) -> str | None:
        if not (file := self._get_stage_path(name)).exists():
            return None
        try:
            archive = Archive(file)
        except ValueError as error:
            raise ValueError(f"{error} To compute it again, delete it.") from error
        if archive.inputs != compute_fingerprint(inputs):
            return None
        if (entry := self._manifest.entries.get(file.name)) is None or entry.is_outdated:
            self._manifest.record_file(file.name, archive.inputs)
        return archive.checksum

    def run_stage[Value](
        self,
        name: str,
        inputs: Any,
        compute: Callable[[Path], Value],
        *,
        message: str,
        dependents_pattern: str,
        is_invalid: Callable[[Value], bool] | None = None,
        load_options: Mapping[str, Any] | None = None,
    ) -> StageResult[Value]:
        """Load the result that was saved for `inputs`, after computing and saving it if necessary.

        Args:
            name: The stem of the result's file.
            compute: Takes the path of its checkpoint.
            message: Logged before `compute` is called.
            dependents_pattern: The regular expression for the files that a new result outdates.
            is_invalid: Whether `overwrite` repeats a finished result that has the same inputs.
            load_options: Keywords of `load`.
        """
        file = self._get_stage_path(name)
        fingerprint = compute_fingerprint(inputs)
        checkpoint = self.path / WORK_DIRECTORY / f"{name}-{fingerprint[:16]}.safetensors"
        load_result: Callable[[], Any] = partial(load, file, **(load_options or {}))

        def save_result(result: Value) -> str:
            def write_file(path: Path) -> None:
                write_archive(
                    path,
                    kind=get_type_tag(result),
                    value=result,
                    overwrite=True,
                    inputs=fingerprint,
                )

            self._write_result(file.name, fingerprint, write_file, dependents_pattern)
            return Archive(file).checksum

        checksum = self.find_checksum(name, inputs)
        if checksum and not (self.overwrite and is_invalid and is_invalid(load_result())):
            self.log(f"Reusing {file}")
        else:
            self.log(message + (", from its checkpoint" if checkpoint.exists() else ""))
            checksum = run_on_rank_zero(partial(save_result, compute(checkpoint)))
        run_on_rank_zero(partial(checkpoint.unlink, missing_ok=True))
        # Always from the file, so that later stages are identical whether or not a run ended here.
        return StageResult(load_result(), fingerprint + checksum)

    def write_outputs(
        self, inputs: Any, writers: Mapping[str, Callable[..., object]], pattern: str
    ) -> None:
        """Call the writer of each file name that is missing or was made from other `inputs`.

        Any other file that matches `pattern` and was made from other `inputs` becomes outdated.
        """
        run_on_rank_zero(partial(self._write_outputs, inputs, writers, pattern))

    def _write_outputs(
        self, inputs: Any, writers: Mapping[str, Callable[..., object]], pattern: str
    ) -> None:
        fingerprint = compute_fingerprint(inputs)
        entries = self._manifest.entries
        for name, entry in entries.items():
            if re.fullmatch(pattern, name):
                entry.is_outdated = entry.inputs != fingerprint
        self._manifest.save_entries()
        for name, writer in writers.items():
            if name not in entries or entries[name].is_outdated or not (self.path / name).exists():
                self._write_result(name, fingerprint, partial(writer, overwrite=True))

    def mark_outdated(self, pattern: str) -> None:
        """Mark the recorded results whose names match a regular expression."""
        run_on_rank_zero(partial(self._mark_outdated, pattern))

    def _mark_outdated(self, pattern: str) -> None:
        for name, entry in self._manifest.entries.items():
            entry.is_outdated |= bool(re.fullmatch(pattern, name))
        self._manifest.save_entries()

    def _write_result(
        self,
        name: str,
        fingerprint: str,
        writer: Callable[[Path], object],
        dependents_pattern: str = "",
    ) -> None:
        with replace_atomically(self.path / name, overwrite=True) as partial_file:
            writer(partial_file)
            self._check_lock()
            self._mark_outdated(dependents_pattern)
            is_deletable = self.overwrite and self._manifest.is_unmodified(name)
            if (self.path / name).exists() and not is_deletable:
                self._archive_file(name)
        self._manifest.record_file(name, fingerprint)

    def _remove_outdated(self) -> None:
        self._check_lock()
        entries = self._manifest.entries
        for name in sorted(name for name, entry in entries.items() if entry.is_outdated):
            if (path := self.path / name).is_file():
                with report_write_errors(path):
                    self._archive_file(name)
                    modify_open_file(path, path.unlink)
            del entries[name]
        self._manifest.save_entries()

    def _archive_file(self, name: str) -> None:
        """Link or copy the file into `ARCHIVE_DIRECTORY`, and leave the original."""
        path = self.path / name
        if self._archive_directory is None:
            directories = (
                self.path / ARCHIVE_DIRECTORY / str(number) for number in itertools.count(1)
            )
            self._archive_directory = next(itertools.filterfalse(os.path.lexists, directories))
            self._archive_directory.mkdir(parents=True)
        try:
            (self._archive_directory / name).hardlink_to(path.resolve())
        except OSError:  # The file system has no hard links, or a symbolic link leads to another.
            shutil.copy2(path, self._archive_directory / name)
        self._archived_names.append(name)

    def _check_lock(self) -> None:
        if self._lock is not None and is_lock_lost(self._lock):
            raise OSError("another run took over the output directory while this one was suspended")

    def _get_stage_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"
