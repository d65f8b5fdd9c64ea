"""Run a callback when the process is told to stop, and then let the signal take its course."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

#: Ctrl-C; a scheduler's time limit or `kill`; a closed terminal, which Windows does not signal.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)


class SignalGuard:
    """Calls `on_stop` in the signal handler, before the handler that was installed earlier.

    Attributes:
        pending_signal: A signal that arrived in a `defer_signals` block and is not yet delivered.
    """

    def __init__(self, on_stop: Callable[[], object]) -> None:
        self.on_stop = on_stop
        self.pending_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._process_id = os.getpid()
        self._defer_depth = 0

    @contextmanager
    def register_handlers(self) -> Iterator[None]:
        """Ignored signals stay ignored. Only the main thread can handle signals."""
        if self._previous_handlers or threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            for number in STOP_SIGNALS:
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._previous_handlers[number] = handler
                    signal.signal(number, self._handle_signal)
            yield
        finally:
            for number, handler in self._previous_handlers.items():
                if signal.getsignal(number) == self._handle_signal:
                    signal.signal(number, handler)
            self._previous_handlers = {}

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Hold a signal until `process_pending` or the end of the block. A second Ctrl-C passes."""
        self._defer_depth += 1
        try:
            yield
        finally:
            self._defer_depth -= 1
            if not self._defer_depth:
                self.process_pending()

    def process_pending(self) -> None:
        if (number := self.pending_signal) is not None:
            self._process_signal(number, None)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # A forked worker inherits this handler.
            self._call_previous_handler(number, frame)
        elif not self._defer_depth or (self.pending_signal and number == signal.SIGINT):
            self._process_signal(number, frame)
        else:
            self.pending_signal = number

    def _process_signal(self, number: int, frame: FrameType | None) -> None:
        # A launcher often repeats the terminal's or the scheduler's signal, which must not abort
        # `on_stop`.
        self.pending_signal = None
        self._defer_depth += 1
        try:
            self.on_stop()
        finally:
            self._defer_depth -= 1
            self.pending_signal = None
        self._call_previous_handler(number, frame)

    def _call_previous_handler(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._previous_handlers.get(number)):
            handler(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
