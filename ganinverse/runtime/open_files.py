"""Long-lived file handles that do not block a replacement of their file on Windows."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

_readers: weakref.WeakSet[FileReader] = weakref.WeakSet()


class FileReader:
    """Keeps a file's current content readable after the file is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.file: BufferedIOBase = path.open("rb")
        self._close_file = weakref.finalize(self, self.file.close)
        _readers.add(self)

    def has_open(self, path: Path) -> bool:
        return not self.file.closed and os.path.samestat(os.fstat(self.file.fileno()), path.stat())

    def close_and_copy(self, directory: Path) -> None:
        """Close the file, and read from an anonymous copy in `directory` from now on."""
        copy = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        close_copy = weakref.finalize(self, copy.close)
        self.file.seek(0)
        shutil.copyfileobj(self.file, copy)
        copy.flush()
        self._close_file()
        self.file = copy
        self._close_file = close_copy


def modify_open_file(path: Path, operation: Callable[[], object]) -> None:
    """Run `operation`, which replaces or deletes `path`. Windows refuses that for an open file."""
    try:
        operation()
    except PermissionError:
        readers = [reader for reader in _readers if path.exists() and reader.has_open(path)]
        if not readers:
            raise
        for reader in readers:
            reader.close_and_copy(path.parent)
        operation()
