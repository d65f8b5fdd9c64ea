"""A file object that defers write errors, since HDF5 can crash the process after one."""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..storage.signals import SignalGuard


class DeferredErrorFile(io.FileIO):
    """Defers a write error until `raise_error`. Writes after the error are buffered in memory."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        # An interrupt that is raised in `write` is a failed write to HDF5, too.
        self.signals = SignalGuard(lambda: None)
        self._error: OSError | None = None
        self._unwritten_blocks: list[tuple[int, bytes]] = []

    def write(self, buffer: Buffer, /) -> int:
        offset = self.tell()
        content = memoryview(buffer).cast("B")
        written_count = 0
        try:
            while self._error is None and written_count < len(content):
                written_count += super().write(content[written_count:])
        except OSError as error:
            self._error = error
        if self._error is not None:
            self._unwritten_blocks.append((offset, bytes(content)))
            self.seek(offset + len(content))
        return len(content)

    def readinto(self, buffer: Any, /) -> int:
        offset = self.tell()
        content = memoryview(buffer).cast("B")
        read_count = super().readinto(content) or 0
        if self._error is None:
            return read_count
        content[read_count:] = bytes(len(content) - read_count)
        for block_offset, block in self._unwritten_blocks:
            start = max(offset, block_offset)
            end = min(offset + len(content), block_offset + len(block))
            if start < end:
                overlap = block[start - block_offset : end - block_offset]
                content[start - offset : end - offset] = overlap
        self.seek(offset + len(content))
        return len(content)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return size or 0

    def raise_error(self) -> None:
        self.signals.process_pending()
        if self._error is not None:
            raise self._error


@contextmanager
def open_hdf5_stream(path: Path) -> Iterator[DeferredErrorFile]:
    """Raise any write error at the end of the block, once HDF5 has closed its file."""
    with (
        DeferredErrorFile(path) as stream,
        stream.signals.register_handlers(),
        stream.signals.defer_signals(),
    ):
        yield stream
        stream.raise_error()
