"""One run at a time in an output directory, also where the file system has no flock."""

import errno
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..runtime.files import report_write_errors

#: A lease that its holder has not renewed for this long belongs to a killed job.
LEASE_SECONDS = 30.0
#: Lustre without its flock option, NFS without lockd, and FUSE or SMB mounts.
_FLOCK_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


def acquire_lock(directory: Path, log: Callable[[str], object]) -> BaseFileLock | None:
    """The acquired lock on `directory`, or None if a live process holds it."""
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            # filelock's own fallback is a marker that never expires if another host left it.
            lock = FileLock(directory / "lock", timeout=0, fallback_to_soft=False)
            lock.acquire()
        except Timeout:
            return None
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
            return _acquire_lease(directory / "lease", log)
        return lock


def is_lock_lost(lock: BaseFileLock) -> bool:
    """Whether another run took over the lease, as it may while this process is suspended."""
    return isinstance(lock, SoftFileLease) and lock.compromise is not None


def _acquire_lease(path: Path, log: Callable[[str], object]) -> BaseFileLock | None:
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS)
    timeout = 1.2 * LEASE_SECONDS
    if path.exists():
        log(f"Waiting up to {timeout:g} s for the lock {path} of an earlier run to expire")
    try:
        lease.acquire(timeout=timeout)
    except Timeout:
        return None
    return lease
