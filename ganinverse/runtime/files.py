"""Write files so that a failure loses nothing."""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .open_files import modify_open_file

#: Matches the temporary files of `replace_atomically`, which a killed process leaves behind.
PARTIAL_GLOB = f".{'[0-9a-f]' * 16}.partial*"


class WriteError(OSError):
    """The file system refused a write to `filename`."""

    def __str__(self) -> str:
        return (
            f"Could not write {self.filename}: {self.strerror}. Check the free space, quota and "
            "permissions there, or choose another path."
        )


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Raise an OSError from this block as a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError | IsADirectoryError) and error.errno is None:
            raise  # `validate_output_path` refused the caller's choice of path.
        reason = str(error.strerror or error).rstrip(".")
        raise WriteError(error.errno, reason, str(path)) from error


def validate_output_path(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """`path` with ``~`` expanded, or an error if a new file may not go there."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file in it.")
    if not overwrite and os.path.lexists(target):
        raise FileExistsError(
            f"{target} exists already. Choose another name, or pass overwrite=True to replace it."
        )
    return target


def prepare_directory(directory: Path) -> None:
    """Make a folder and try writing in it, so that it fails before the work and not after."""
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def replace_atomically(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` in one step if the block succeeds.

    Missing directories are created. The hidden path is an empty file with the suffix of `path`.
    A symbolic link is followed, and an existing file's permissions carry over.
    """
    requested = validate_output_path(path, overwrite=overwrite)
    with report_write_errors(requested):
        target = Path(os.path.realpath(requested, strict=os.path.ALLOW_MISSING))
        if target.exists() and not target.is_file():
            raise OSError(f"{target} is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{secrets.token_hex(8)}.partial{requested.suffix}")
        try:
            # The new content of a private file must be private while it is written, too.
            partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            # Another run may have taken the name while this one was writing.
            if validate_output_path(requested, overwrite=overwrite).exists():
                _copy_permissions(target, partial)
            modify_open_file(target, lambda: partial.replace(target))
        finally:
            partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Owner, group, mode and ACL, as far as this user and the file system can set them."""
    status = source.stat()
    if hasattr(os, "chown"):
        for user_id, group_id in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, user_id, group_id)
    with suppress(OSError):
        shutil.copystat(source, destination)
        destination.touch()
        if destination.stat().st_gid != status.st_gid:
            destination.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def write_atomically(path: str | os.PathLike[str], content: bytes, *, overwrite: bool) -> Path:
    """Put `content` at `path` in one step, and return that path."""
    with replace_atomically(path, overwrite=overwrite) as partial:
        partial.write_bytes(content)
    return Path(path).expanduser()
