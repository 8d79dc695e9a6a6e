"""A bucket mounted as a folder, as by Mountpoint for S3. It renames little or nothing, and writes only in order."""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import IO

from shardbook.storage.local import LocalLocation, LocalSink
from shardbook.storage.sink import Sink


def renames(folder: Path, target_name: str) -> tuple[bool, bool]:
    """Whether folders, and whether files, can be renamed in `folder`. Found by trying, before data is written."""
    first, second = (folder / f".{target_name}.{secrets.token_hex(4)}.staging" for _ in range(2))
    first.mkdir()  # named as debris, in case we are killed
    try:
        # Another job may clear the debris away meanwhile, which it could not do where nothing can be renamed.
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


class BucketLocation(LocalLocation):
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
