"""A byte range with a stored CRC-32, checked from the reads that were needed anyway."""

from collections.abc import Iterable

import numpy as np
from isal.isal_zlib import crc32

from shardbook.errors import DamagedCheckpointError, printable
from shardbook.storage.location import File
from shardbook.storage.sink import Digest

#: Where some consecutive bytes start in their record, and their length and CRC.
HashedRange = tuple[int, Digest]
_SHORT_GAP_BYTES = 64 << 10
_WINDOW_BYTES = 8 << 20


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
        self._ranges_by_end: dict[int, tuple[int, int]] = {}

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
        first_byte, crc = self._hash_up_to(start)
        for done in range(0, len(buffer), self.file.block_bytes):
            block = buffer[done : done + self.file.block_bytes]
            self.file.read_into(self.offset + start + done, block)
            crc = crc32(block, crc)
        self._end_range(first_byte, start + len(buffer), crc)

    def read_rows(self, start: int, stride: int, row_bytes: int, buffer: memoryview, sparse: bool) -> None:
        """Fill `buffer` with rows that lie `stride` bytes apart, as some columns of a matrix do.

        The bytes between the rows are hashed too. With `sparse` nothing is, and the check is left to `finish`.
        """
        self.touched = True
        hashes = self.unchecked and self.hashing and not sparse
        if not hashes and stride - row_bytes >= self.file.block_bytes // 64:  # gaps worth a request for each row
            for row, done in enumerate(range(0, len(buffer), row_bytes)):
                self.file.read_into(self.offset + start + row * stride, buffer[done : done + row_bytes])
            return
        rows = np.frombuffer(buffer, np.uint8).reshape(-1, row_bytes)
        per_block = max(1, self.file.block_bytes // stride)
        per_window = max(per_block, _WINDOW_BYTES // stride)
        for first in range(0, len(rows), per_window):
            part, position = rows[first : first + per_window], start + first * stride
            window = self.file.window(self.offset + position, (len(part) - 1) * stride + row_bytes)
            stored = np.ndarray(part.shape, np.uint8, window, strides=(stride, 1))
            if not hashes:
                part[:] = stored
                continue
            first_byte, crc = self._hash_up_to(position)
            for row in range(0, len(part), per_block):
                crc = crc32(window[row * stride : (row + per_block) * stride], crc)
                part[row : row + per_block] = stored[row : row + per_block]
            self._end_range(first_byte, position + len(window), crc)

    def _hash_up_to(self, start: int) -> tuple[int, int]:
        """The first byte and the CRC of the hashed range that a read at `start` extends, even over a short gap."""
        last = next(reversed(self._ranges_by_end), start)
        if start in self._ranges_by_end or not 0 < start - last <= _SHORT_GAP_BYTES:
            return self._ranges_by_end.pop(start, (start, 0))
        first_byte, crc = self._ranges_by_end.pop(last)
        return first_byte, crc32(self.file.read_bytes(self.offset + last, start - last), crc)

    def _end_range(self, start: int, end: int, crc: int) -> None:
        if start == 0 and end == self.length:
            self._compare(crc)
        else:
            self._ranges_by_end[end] = (start, crc)

    def read_bytes(self) -> bytes:
        """The whole record, checked."""
        buffer = bytearray(self.length)
        self.read_into(0, memoryview(buffer))
        return bytes(buffer)

    def hashed_ranges(self) -> list[HashedRange]:
        """What has been hashed so far, for another rank's `finish`."""
        return [(start, Digest(end - start, crc)) for end, (start, crc) in self._ranges_by_end.items()]

    def finish(self, other_ranges: Iterable[HashedRange] = ()) -> None:
        """Compare the CRC now, reading only the bytes that nobody has hashed."""
        if not self.unchecked:
            return
        parts, position = [], 0
        for start, digest in sorted([*self.hashed_ranges(), *other_ranges], key=lambda each: (each[0], -each[1].size)):
            if start >= position:
                parts += [digest_range(self.file, self.offset + position, start - position), digest]
                position = start + digest.size
        parts.append(digest_range(self.file, self.offset + position, self.length - position))
        self._compare(Digest.joined(parts).crc)

    def _compare(self, found: int) -> None:
        self._ranges_by_end.clear()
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
