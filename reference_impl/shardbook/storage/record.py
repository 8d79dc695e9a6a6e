"""A byte range with a stored CRC-32, checked from the reads that were needed anyway."""

from collections.abc import Iterable

from isal.isal_zlib import crc32

from shardbook.errors import DamagedCheckpointError, printable
from shardbook.storage.location import File
from shardbook.storage.sink import Digest

#: Where a hashed run starts in its record, and its digest.
Run = tuple[int, Digest]


class Record:
    """The stored bytes of one tensor or chunk.

    Reads are hashed as they pass, in any order. The CRC is compared as soon as they run from the start to the
    end; otherwise `finish` reads what they left out. With no `crc` the content cannot be checked.
    """

    def __init__(self, file: File, offset: int, length: int, crc: int | None = None, name: str = "") -> None:
        file.require(offset, length, repr(name) if name else "its data")
        self.file, self.offset, self.length, self.crc, self.name = file, offset, length, crc, name
        self.verified = False
        self.touched = False
        #: Switched off while another rank hashes the same bytes.
        self.hashing = True
        self._runs_by_end: dict[int, tuple[int, int]] = {}

    @property
    def unchecked(self) -> bool:
        """Whether there is a CRC that has not been compared yet."""
        return self.crc is not None and not self.verified

    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from byte `start` of the record."""
        self.touched = True
        if not (self.unchecked and self.hashing):
            self.file.read_into(self.offset + start, buffer)
            return
        run_start, crc = self._runs_by_end.pop(start, (start, 0))
        for done in range(0, len(buffer), self.file.block_bytes):
            block = buffer[done : done + self.file.block_bytes]
            self.file.read_into(self.offset + start + done, block)
            crc = crc32(block, crc)
        end = start + len(buffer)
        if run_start == 0 and end == self.length:
            self._compare(crc)
        else:
            self._runs_by_end[end] = (run_start, crc)

    def read_rows(self, start: int, stride: int, row_bytes: int, buffer: memoryview) -> None:
        """Read rows and skip the bytes between them, which leaves the whole check to `finish`."""
        self.touched = True
        self.file.read_rows(self.offset + start, stride, row_bytes, buffer)

    def read_bytes(self) -> bytes:
        """The whole record, checked."""
        buffer = bytearray(self.length)
        self.read_into(0, memoryview(buffer))
        return bytes(buffer)

    def runs(self) -> list[Run]:
        """What has been hashed so far, for another rank's `finish`."""
        return [(start, Digest(end - start, crc)) for end, (start, crc) in self._runs_by_end.items()]

    def finish(self, other_runs: Iterable[Run] = ()) -> None:
        """Compare the CRC now, reading only the bytes that no run has hashed."""
        if not self.unchecked:
            return
        parts, position = [], 0
        for start, digest in sorted([*self.runs(), *other_runs], key=lambda run: (run[0], -run[1].size)):
            if start >= position:
                parts += [digest_range(self.file, self.offset + position, start - position), digest]
                position = start + digest.size
        parts.append(digest_range(self.file, self.offset + position, self.length - position))
        self._compare(Digest.joined(parts).crc)

    def _compare(self, found: int) -> None:
        self._runs_by_end.clear()
        if found != self.crc:
            subject = f"the data of '{printable(self.name)}'" if self.name else "its data"
            raise DamagedCheckpointError(
                f"{self.file} is corrupt: {subject} has CRC-32 {found:08x}, but was saved with {self.crc:08x}. "
                "Restore the file from a copy, or use an earlier checkpoint."
            )
        self.verified = True


def digest_range(file: File, offset: int, length: int) -> Digest:
    """Read and hash a byte range."""
    buffer, crc = memoryview(bytearray(min(length, file.block_bytes))), 0
    for done in range(0, length, file.block_bytes):
        block = buffer[: length - done]
        file.read_into(offset + done, block)
        crc = crc32(block, crc)
    return Digest(length, crc)
