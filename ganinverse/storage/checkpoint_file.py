"""The file behind a `Checkpoint`: when it is written, and what makes it belong to a call."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ..runtime.distributed import alone, get_process_group
from ..runtime.files import report_write_errors
from ..runtime.messages import warn_caller
from ..version import __version__
from .archive import Archive, write_archive
from .collectives import run_on_rank_zero
from .decoding import Decoder
from .fingerprint import compute_fingerprint
from .recovery import ResumableCall, get_recovery_directory, prepare_recovery_directory
from .signals import SignalGuard
from .validation import report_invalid_file

KIND = "Checkpoint"
#: The least time between two writes: in seconds, and as a multiple of what the last one took.
SECONDS = 10.0
PAUSE = 50
INPUTS_CHANGED = (
    "The checkpoint {} is from a run that differed in its {}. Make the same call to go on with it, "
    "or delete it or name another to start afresh."
)


class CheckpointFile:
    """A run's entries. Subclasses say where they are written.

    Attributes:
        requested_seed: The caller's argument, and `seed` the one in use.
        resumed_seconds: The time that the run had taken before it was resumed.
        discard_count: How often entries were discarded because of failed solves.
    """

    path: Path

    def __init__(self, inputs: Mapping[str, Any], seed: int | None) -> None:
        self.inputs = inputs
        self.requested_seed = seed
        self.seed = seed
        self.entries: dict[str, Any] = {}
        self.resumed_seconds = 0.0
        self.start_time = time.perf_counter()
        self.due_time = self.start_time + SECONDS
        self.discard_count = 0
        self.is_resumed = False
        self.has_unsaved_work = False
        self.is_writer = get_process_group().rank == 0
        self.signals = SignalGuard(self.write_on_interrupt)
        self._write_error: Exception | None = None

    @cached_property
    def input_hashes(self) -> dict[str, str]:
        return {name: compute_fingerprint(value) for name, value in self.inputs.items()}

    @property
    def is_due(self) -> bool:
        is_stopping = self.is_writer and self.signals.pending_signal is not None
        return is_stopping or time.perf_counter() >= self.due_time

    def write_periodically(self) -> None:
        start_time = time.perf_counter()
        with self.signals.defer_signals():
            self.write()
        self.due_time = start_time + max(SECONDS, PAUSE * (time.perf_counter() - start_time))

    def write(self) -> None:
        seconds = self.resumed_seconds + time.perf_counter() - self.start_time
        if self.is_writer:
            content = {
                "seed": self.seed, "inputs": self.input_hashes,
                "seconds": max(seconds, 0.0), "entries": self.entries,
            }  # fmt: skip
            with alone():
                write_archive(self.path, KIND, content, overwrite=True)
        self.has_unsaved_work = False

    def write_on_interrupt(self) -> None:
        """A failed write must not take the place of the interrupt, which gets a note instead."""
        try:
            if self.has_unsaved_work:
                self.write()
        except Exception as error:
            self._write_error = error

    @contextmanager
    def handle_interrupts(self) -> Iterator[None]:
        with self.signals.register_handlers():
            try:
                yield
            except KeyboardInterrupt as interrupt:
                self.write_on_interrupt()
                if self.has_unsaved_work:
                    _add_note(interrupt, f"The work so far was not saved. {self._write_error}")
                elif self.is_writer and "path" in vars(self) and self.path.exists():
                    _add_note(
                        interrupt,
                        f"The work so far is saved in {self.path}. Repeat the call to resume.",
                    )
                raise

    def read_content(self) -> dict[str, Any]:
        archive = Archive(path := self.path)
        if archive.kind != KIND:
            raise FileExistsError(
                f"{path} holds a {archive.kind}. Name another file as checkpoint."
            )
        if archive.written_by != __version__:
            raise ValueError(
                INPUTS_CHANGED.format(path, f"version of ganinverse ({archive.written_by})")
            )
        decode = Decoder(archive.read_tensor, archive.read_chunked_tensor, in_place=True)
        with report_invalid_file(path):
            trees = dict(archive.tree["dict"])
            saved_hashes = decode(trees["inputs"])
            seed = trees["seed"]
            changed = [
                key for key, digest in self.input_hashes.items() if saved_hashes.get(key) != digest
            ]
        if changed := changed + ["seed"] * (self.requested_seed not in (None, seed)):
            raise ValueError(INPUTS_CHANGED.format(path, ", ".join(changed)))
        with report_invalid_file(path):
            match content := decode(archive.tree):
                case {"seed": int(), "seconds": float(), "entries": dict(entries)} if all(
                    isinstance(name, str) for name in entries
                ):
                    return content
            raise ValueError("Its seed, seconds or entries are malformed.")

    def restore_content(self, content: dict[str, Any]) -> None:
        self.seed = content["seed"]
        self.entries = content["entries"]
        self.resumed_seconds = content["seconds"]
        self.is_resumed = True


class RecoveryFile(CheckpointFile):
    """An automatic checkpoint, which is written only on an interrupt."""

    def __init__(self, inputs: Mapping[str, Any], seed: int | None, call: ResumableCall) -> None:
        super().__init__(inputs, seed)
        self.call = call
        if content := run_on_rank_zero(self._find_content):
            self.restore_content(content)
            self.call.path = self.path
            if self.is_writer:
                warn_caller(
                    f"Resuming the interrupted call saved in {self.path}. Delete it to restart."
                )

    @cached_property
    def path(self) -> Path:  # type: ignore[override]
        return self.call.compute_path(self.input_hashes, self.requested_seed)

    def write_periodically(self) -> None:
        self.due_time = time.perf_counter() + SECONDS

    def write(self) -> None:
        if self.is_writer:
            with report_write_errors(get_recovery_directory()):
                prepare_recovery_directory()
            self.call.path = self.path
        super().write()

    def _find_content(self) -> dict[str, Any] | None:
        """A call that asked for no checkpoint never fails because of the cache."""
        try:
            return (
                self.read_content() if self.call.has_candidates() and self.path.exists() else None
            )
        except OSError, ValueError, RuntimeError:
            return None


def _add_note(interrupt: KeyboardInterrupt, note: str) -> None:
    if note not in getattr(interrupt, "__notes__", ()):
        interrupt.add_note(note)
