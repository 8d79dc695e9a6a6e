"""Object stores, and buckets that are mounted as folders, as by Mountpoint for S3, which rename little or nothing.

Where nothing can be renamed, nothing is staged. Files go to their final names, and the marker alone commits them.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from shardbook.storage.journal import staging_path
from shardbook.storage.local import LocalLocation, LocalSink
from shardbook.storage.replacing import ExistsError, Replacement
from shardbook.storage.sink import Sink


def renames(folder: Path, target_name: str) -> tuple[bool, bool]:
    """Whether folders, and whether files, can be renamed in `folder`. Found by trying, before data is written."""
    first, second = (staging_path(folder, target_name) for _ in range(2))
    first.mkdir()  # named as a staging folder, so that the next write clears it away if we are killed
    try:
        # Another job may clear it away meanwhile, which it could not do where nothing can be renamed.
        with contextlib.suppress(OSError), contextlib.suppress(FileNotFoundError):
            os.rename(first, second)
        if not first.exists():
            return True, True
        (first / "before").write_bytes(b"?")
        with contextlib.suppress(OSError):
            os.rename(first / "before", first / "after")
        return False, (first / "after").exists()
    finally:
        for probe in (first, second):
            shutil.rmtree(probe, ignore_errors=True)


def require_unused(target: object, is_used: bool) -> None:
    if is_used:
        raise ExistsError(f"{target} already exists, and an object store cannot replace it safely. Choose a new name.")


def clear_unfinished(target: object, folder: Path, replacement: Replacement) -> None:
    """Delete what a killed save left in `folder`, but refuse to replace a whole checkpoint."""
    require_unused(target, bool(replacement.old) and replacement.is_whole)
    for name in replacement.old:
        os.unlink(folder / name)


class BucketLocation(LocalLocation):
    """A path in a mounted bucket, where a file can only be written from its start to its end."""

    def create(self) -> Sink:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return _InOrderSink(self.path)


class _InOrderSink(LocalSink):
    """Never replaces a file. From a header that is filled in later onwards, it writes through a temporary file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x")
        self._path = path
        self._spool: IO[bytes] | None = None
        self._spool_start = 0

    def _leave_gap(self, length: int) -> None:
        if self._spool is None:
            self._spool, self._spool_start = tempfile.TemporaryFile(), self.position  # noqa: SIM115 (closed below)
        super()._leave_gap(length)

    def _append(self, data: memoryview) -> None:
        (self._spool or self._file).write(data)

    def _patch(self, offset: int, data: bytes) -> None:
        assert self._spool is not None
        self._spool.flush()
        os.pwrite(self._spool.fileno(), data, offset - self._spool_start)

    def _finish(self) -> None:
        if self._spool is not None:
            with self._spool:
                self._spool.seek(0)
                shutil.copyfileobj(self._spool, self._file, self.block_bytes)
        super()._finish()

    def _abandon(self) -> None:
        if self._spool is not None:
            self._spool.close()
        super()._abandon()
        with contextlib.suppress(OSError):  # closing it has published it
            self._path.unlink()
