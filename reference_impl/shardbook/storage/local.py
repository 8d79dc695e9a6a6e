"""Files and folders on a mounted file system."""

import ctypes
import io
import mmap
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from shardbook.errors import ChangedError, CheckpointError, DamagedCheckpointError, describe_os_error
from shardbook.storage.base import File, Location
from shardbook.storage.opened import note_file
from shardbook.storage.sink import Sink

T = TypeVar("T")

_POPULATE_READ = 22  # MADV_POPULATE_READ, from Linux 5.14
_WRITE_BEHIND_BYTES = 16 << 20
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_LONGEST_READ = 1 << 30  # macOS refuses 2 GiB at once
_LONGEST_COPY = 1 << 20
_MOST_OPEN_FILES = 128
_open_descriptors: set[int] = set()


def identity(status: os.stat_result) -> tuple[int, int, int]:
    """What differs once a file has been changed or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_some(descriptor: int, offset: int, buffer: memoryview) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, (buffer[:_LONGEST_READ],), offset)
    data = os.pread(descriptor, min(len(buffer), _LONGEST_COPY), offset)
    buffer[: len(data)] = data
    return len(data)


class LocalFile(File):
    """A file as it was when first seen. If it is replaced, a read gives the old bytes or raises, never the new ones."""

    _descriptor: int | None = None

    def __init__(self, path: Path, status: os.stat_result) -> None:
        super().__init__(str(path), status.st_size)
        self._path, self.identity = path.absolute(), identity(status)

    def _open(self) -> int:
        """A descriptor. It is kept for later reads, unless too many files are open already."""
        descriptor = os.open(self._path, os.O_RDONLY)
        if identity(os.fstat(descriptor)) != self.identity:
            os.close(descriptor)
            raise ChangedError.of(self)
        if self._descriptor is None and len(_open_descriptors) < _MOST_OPEN_FILES:
            vars(self).setdefault("_descriptor", descriptor)  # atomic, should two threads get here at once
            _open_descriptors.add(vars(self)["_descriptor"])
        return descriptor

    def _use(self, read: Callable[..., T], *args: Any) -> T:
        try:
            descriptor = self._open() if self._descriptor is None else self._descriptor
            try:
                return read(descriptor, *args)
            finally:
                if descriptor != self._descriptor:
                    os.close(descriptor)
        except FileNotFoundError as error:
            raise ChangedError.of(self) from error
        except OSError as error:
            raise CheckpointError(f"Cannot read {self}: {error.strerror}.") from error

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._use(self._read, offset, buffer)

    def _read(self, descriptor: int, offset: int, buffer: memoryview) -> None:
        done = _read_some(descriptor, offset, buffer)
        while done < len(buffer):
            more = _read_some(descriptor, offset + done, buffer[done:])
            if not more:
                raise DamagedCheckpointError(f"{self} is cut short: it ends before byte {offset + done:,}.")
            done += more

    def window(self, offset: int, length: int) -> memoryview:
        return self._use(self._map, offset, length) or super().window(offset, length)

    def _map(self, descriptor: int, offset: int, length: int) -> memoryview | None:
        if sys.platform != "linux":  # the advice below has no meaning there, or another
            return None
        before = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(descriptor, before + length, access=mmap.ACCESS_READ, offset=offset - before)
            pages.madvise(_POPULATE_READ)  # a page that cannot be read is an error here, and would be a SIGBUS later
        except (OSError, ValueError):
            return None
        return memoryview(pages)[before:]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_descriptor"}

    def __del__(self) -> None:
        if self._descriptor is not None and _open_descriptors:
            _open_descriptors.discard(self._descriptor)
            os.close(self._descriptor)


class LocalSink(Sink):
    """A new file, synced to the disk when it is closed."""

    def __init__(self, path: Path, mode: str = "w") -> None:
        super().__init__(str(path))
        self._file = io.BufferedWriter(io.FileIO(path, mode), 64 << 10)
        self._unflushed = 0

    def _append(self, data: memoryview) -> None:
        self._unflushed += self._file.write(data)
        if self._unflushed >= _WRITE_BEHIND_BYTES and _sync_file_range:
            # Have the disk start now. Otherwise it idles until the final sync, and we idle after it.
            _sync_file_range(self._file.fileno(), ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)
            self._unflushed = 0

    def _patch(self, offset: int, data: bytes) -> None:
        self._file.flush()
        os.pwrite(self._file.fileno(), data, offset)

    def _finish(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def _abandon(self) -> None:
        self._file.raw.close()


class LocalLocation(Location):
    """A path on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def parent(self) -> "LocalLocation":
        named = self.path.name not in ("", "..")
        return LocalLocation(self.path.parent if named else self.path.resolve().parent)

    def _child(self, name: str) -> "LocalLocation":
        return type(self)(self.path / name)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except OSError as error:
            raise CheckpointError(f"Cannot list {describe_os_error(error)}.") from error

    def file(self) -> File:
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedCheckpointError(f"{self} is missing.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {describe_os_error(error)}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise DamagedCheckpointError(f"{self} should be a regular file, and is not.")
        note_file(str(self.path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return LocalFile(self.path, status)

    def create(self) -> Sink:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return LocalSink(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)
