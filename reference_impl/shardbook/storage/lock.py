"""A lock on a file, which the system gives up when its process dies."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Callable
from pathlib import Path


class Lock:
    """Held from `take` until `release`.

    On some mounts a lock is seen only by its own machine, and some have no locks. So the file also holds the name of
    its machine, and a file from another machine counts as locked until it is stale. A folder would not do in place of
    the file, because NFS never shows a lock on a folder to other machines.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    @classmethod
    def take(cls, path: Path, is_stale: Callable[[], bool]) -> "Lock | None":
        """The lock, or None if its holder may be alive. `is_stale` decides where the system cannot."""
        try:
            descriptor, is_new = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
        except FileExistsError:
            try:
                descriptor, is_new = os.open(path, os.O_RDWR | os.O_NOFOLLOW), False
            except FileNotFoundError:  # released just now
                return None
        with contextlib.ExitStack() as failed:
            failed.callback(os.close, descriptor)
            lock, host = cls(path, descriptor), socket.gethostname().encode()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_free = is_new or os.pread(descriptor, 256, 0) in (b"", host)
            except BlockingIOError:
                return None
            except OSError:
                is_free = is_new
            if not ((is_free or is_stale()) and lock._is_in_place()):
                return None
            with contextlib.suppress(OSError):  # the lock holds without these, as it must on a full disk
                os.ftruncate(descriptor, os.pwrite(descriptor, host, 0))
                os.fchmod(descriptor, 0o666)  # whoever else may write in this folder may have to take over
            failed.pop_all()
            return lock

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except OSError:
            return False

    def release(self) -> None:
        """Delete the file, and give up the lock."""
        is_busy = False
        try:
            if self._is_in_place():
                os.unlink(self.path)
        except OSError as error:
            is_busy = error.errno == errno.EBUSY  # a mounted bucket deletes no file that is open
        self.unlock()
        if is_busy:
            with contextlib.suppress(OSError):
                os.unlink(self.path)

    def unlock(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has it open too
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
