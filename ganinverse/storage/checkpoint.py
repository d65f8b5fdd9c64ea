"""Checkpoints, from which an interrupted run resumes with the same result.

A resumed run executes the same code from the start. Where it finds an entry, it skips the
computation, and restores its random generators to their state when the entry was saved.
"""

import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..runtime.files import prepare_directory, validate_output_path
from ..runtime.rng import resolve_seed
from .checkpoint_file import INPUTS_CHANGED, CheckpointFile, RecoveryFile
from .collectives import require_same_code, require_same_inputs, run_on_rank_zero
from .fingerprint import ROUNDING_TOLERANCE, is_close
from .recovery import RECOVERY_TOLERANCE, StaleRecoveryError, current_call
from .validation import report_invalid_file

type CheckpointPath = str | os.PathLike[str] | None


class Stateful(Protocol):
    """An object whose state is saved with each entry, such as a `torch.Generator`."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Checkpoint:
    """Named entries in a checkpoint file. Without a file, saving and loading do nothing.

    It is true if the caller named the file, and so expects a resumed run to be bit-identical.
    """

    seed: int = 0
    _file: CheckpointFile | None = None
    _prefix: str = ""
    _stateful_objects: tuple[Stateful, ...] = ()
    _is_nested_run: bool = False
    _is_valid: Callable[[], bool] = lambda: True

    @classmethod
    def open_file(
        cls, path: CheckpointPath | Checkpoint, seed: int | None, inputs: Mapping[str, Any]
    ) -> Checkpoint:
        """Resume the checkpoint at `path` if there is one, provided that it had these inputs.

        A run within another is given a scope of the outer checkpoint. Without `path`, a function
        with `make_resumable` gets an automatic checkpoint.
        """
        if isinstance(path, Checkpoint):
            return replace(path, seed=resolve_seed(seed), _is_nested_run=True)
        call = current_call.get()
        initial_seed = resolve_seed(seed)
        file: CheckpointFile
        if path is None:
            require_same_inputs({**inputs, "seed": initial_seed})
            if call is None:
                return cls(initial_seed)
            file = RecoveryFile(inputs, seed, call)
        else:
            file = CheckpointFile(inputs, seed)
            file.path = validate_output_path(path, overwrite=True)
            if file.path.exists():
                file.restore_content(file.read_content())
            else:
                prepare_directory(file.path.parent)
            state = {"seed": file.seed, "checkpoint": file.resumed_seconds}
            require_same_inputs(file.input_hashes | state)
        file.seed = initial_seed if file.seed is None else int(file.seed)
        if call is not None:
            call.exit_stack.enter_context(file.handle_interrupts())
        return cls(file.seed, file)

    def __bool__(self) -> bool:
        return self._file is not None and not isinstance(self._file, RecoveryFile)

    @property
    def resumed_seconds(self) -> float:
        """The time that the run had taken before it was resumed."""
        return 0.0 if self._file is None or self._is_nested_run else self._file.resumed_seconds

    @property
    def is_resumed(self) -> bool:
        return self._file is not None and self._file.is_resumed

    @property
    def is_due(self) -> bool:
        """Whether a state that is costly to copy should be saved now."""
        return self._file is not None and self._file.is_due

    def create_scope(self, name: str, *stateful_objects: Stateful) -> Checkpoint:
        """A namespace of this checkpoint, whose entries also hold the objects' states."""
        return replace(
            self,
            _prefix=f"{self._prefix}{name}/",
            _stateful_objects=self._stateful_objects + stateful_objects,
        )

    def add_condition(self, is_valid: Callable[[], bool]) -> Checkpoint:
        """This checkpoint, saving nothing while `is_valid` returns false."""
        return replace(self, _is_valid=is_valid)

    def save_entry(self, name: str, value: Any) -> None:
        """`value` must not change afterwards: an interrupt can write it at any time."""
        if (file := self._file) is None or not self._is_valid():
            return
        file.entries[self._prefix + name] = (
            value,
            [stateful.get_state() for stateful in self._stateful_objects],
        )
        file.has_unsaved_work = True
        if file.is_due:
            file.write_periodically()
            if file.is_writer:  # The other ranks go on, and end when the first does.
                file.signals.process_pending()

    def load_entry(self, name: str) -> Any:
        """The saved value of the entry `name`, or None."""
        if self._file is None or self._prefix + name not in self._file.entries:
            return None
        with self.report_invalid_entries():
            value, states = self._file.entries[self._prefix + name]
            for stateful, state in zip(self._stateful_objects, states, strict=True):
                stateful.set_state(state)
        return value

    def report_invalid_entries(self) -> AbstractContextManager[None]:
        """In this block, an error is attributed to the content of the file that was resumed."""
        file = self._file
        return report_invalid_file(file.path) if file and file.is_resumed else nullcontext()

    def load_or_compute[Result](self, name: str, compute: Callable[[], Result]) -> Result:
        """The saved or computed result, which replaces all entries in the scope `name`."""
        if (file := self._file) is None:
            return compute()
        if (entry := self.load_entry(name)) is not None:
            return entry[0]
        discard_count = file.discard_count
        entry_count = len(file.entries)
        result = compute()
        if file.discard_count == discard_count and self._is_valid():
            with file.signals.defer_signals():
                if file.is_resumed or len(file.entries) != entry_count:
                    self._delete_scope(file, name)
                self.save_entry(name, (result,))
        return result

    async def load_or_await[Result](
        self, name: str, compute: Callable[[], Awaitable[Result]]
    ) -> Result:
        """`load_or_compute` for a coroutine."""
        if (file := self._file) is None:
            return await compute()
        if (entry := self.load_entry(name)) is not None:
            return entry[0]
        entry_count = len(file.entries)
        result = await compute()
        if self._is_valid():
            with file.signals.defer_signals():
                if file.is_resumed or len(file.entries) != entry_count:
                    self._delete_scope(file, name)
                self.save_entry(name, (result,))
        return result

    def drop_entry(self, name: str, seconds: float) -> None:
        """Drop an entry that failed solves have invalidated, and refund its `seconds`.

        No enclosing `load_or_compute` keeps its result either.
        """
        if (file := self._file) is not None:
            file.entries.pop(self._prefix + name, None)
            self._delete_scope(file, name)
            file.discard_count += 1
            file.start_time += seconds

    def has_entries_after(self, name: str) -> bool:
        return bool(self._get_keys_after(name))

    def restart_after(self, name: str) -> None:
        """Drop the entries first saved after `name`, and refund the time of earlier runs."""
        if (file := self._file) is not None:
            for key in self._get_keys_after(name):
                del file.entries[key]
            if not self._is_nested_run:
                file.resumed_seconds = 0.0

    def restart_if_changed(self, name: str, mask: Tensor) -> None:
        """Later entries are valid only for the same `mask` of solves that succeeded."""
        if (previous := self.load_entry(name)) is None or not torch.equal(previous, mask):
            self._replace_precondition(name, mask.clone(), is_changed=previous is not None)

    def verify_outputs(self, subject: str, compute: Callable[[], Tensor]) -> None:
        """Refuse to resume if a user's code, which has no fingerprint, gives other outputs."""
        require_same_code(subject, compute)
        if self._file is None:
            return
        entry = self.load_entry(subject)
        try:
            current = compute().detach().cpu().double()
        except Exception:
            # A call without `checkpoint` does not need the probe: its noise may have no `sample`.
            if self or (entry is not None and entry[0].numel()):
                raise
            current = torch.empty(0)
        if entry is None or not self._verify_probe(subject, entry[0], current):
            self._replace_precondition(subject, (current,), is_changed=entry is not None)

    def _replace_precondition(self, name: str, value: Any, *, is_changed: bool) -> None:
        """Keep an entry on which later ones depend, and which is not itself worth a write."""
        if (file := self._file) is None:
            return
        if is_changed:
            self.restart_after(name)
        had_unsaved_work = file.has_unsaved_work
        self.save_entry(name, value)
        file.has_unsaved_work &= had_unsaved_work

    def _verify_probe(self, subject: str, previous: Tensor, current: Tensor) -> bool:
        """Raise if the code has changed. Return False if `before` was computed in an outage."""
        assert self._file is not None
        path = self._file.path
        is_comparable = previous.shape == current.shape and current.numel() > 0
        if is_comparable and previous.isfinite().any() and not current.isfinite().any():
            raise ValueError(
                f"The {subject} returns only NaN for an input that it solved when the checkpoint "
                f"{path} was written. Repeat the call once it works, or delete that file."
            )
        tolerance = ROUNDING_TOLERANCE if self else RECOVERY_TOLERANCE
        if is_comparable and is_close(previous, current.where(previous.isfinite(), 0.0), tolerance):
            return torch.equal(previous.isfinite(), current.isfinite())
        if self:
            raise ValueError(INPUTS_CHANGED.format(path, subject))
        raise StaleRecoveryError(f"The {subject} differs from the interrupted call's. Restarting.")

    def defer_interrupts(self) -> AbstractContextManager[None]:
        """In this block an interrupt sets `is_due`, and is deferred to the next `save_entry`."""
        return nullcontext() if self._file is None else self._file.signals.defer_signals()

    @contextmanager
    def save_on_interrupt(self) -> Iterator[None]:
        """Write the entries on an interrupt in this block and, to a named file, at its end."""
        if (file := self._file) is None:
            yield
            return
        with file.handle_interrupts():
            yield
            if self and not self._is_nested_run:
                with file.signals.defer_signals():
                    run_on_rank_zero(file.write)

    def _delete_scope(self, file: CheckpointFile, name: str) -> None:
        prefix = f"{self._prefix}{name}/"
        file.entries = {k: v for k, v in file.entries.items() if not k.startswith(prefix)}

    def _get_keys_after(self, name: str) -> list[str]:
        keys = [] if self._file is None else list(self._file.entries)
        return keys[keys.index(self._prefix + name) + 1 :] if self._prefix + name in keys else []
