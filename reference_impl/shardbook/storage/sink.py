"""A file being written, which learns its own CRC-32 on the way."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from isal.isal_zlib import crc32, crc32_combine

from shardbook.errors import CheckpointError


class Digest(NamedTuple):
    """The length and CRC-32 of some bytes."""

    size: int = 0
    crc: int = 0

    @classmethod
    def of(cls, data: bytes | memoryview) -> "Digest":
        return cls(len(data), crc32(data))

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> "Digest":
        """The digest of the parts laid end to end, found without their bytes."""
        size = crc = 0
        for part in parts:
            size, crc = size + part.size, crc32_combine(crc, part.crc, part.size)
        return cls(size, crc)


class Sink(ABC):
    """Appends bytes to a new file. As a context manager it closes the file, or abandons it after an error."""

    #: How much to hash and then write at once; see `File.block_bytes`.
    block_bytes = 512 << 10
    #: Roughly how large the file will be. Set it before writing, so that an upload can choose the size of its parts.
    expected_bytes = 0

    def __init__(self, label: str) -> None:
        self.label = label
        self.position = 0
        self._closed_runs: dict[int, Digest] = {}  # by offset: everything before the current run
        self._run_start = self._run_crc = 0

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Store `data`, whose memory the caller may reuse afterwards."""

    @abstractmethod
    def _patch(self, offset: int, data: bytes) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @abstractmethod
    def _abandon(self) -> None: ...

    def write(self, data: bytes | memoryview) -> int:
        """Append `data` and return its CRC-32. Each block is hashed just before it is written, so it moves once."""
        view, crc = memoryview(data), 0
        try:
            for start in range(0, len(view), self.block_bytes):
                block = view[start : start + self.block_bytes]
                crc = crc32(block, crc)
                self._append(block)
        except OSError as error:
            raise self._failure(error) from error
        self._run_crc = crc32_combine(self._run_crc, crc, len(view))
        self.position += len(view)
        return crc

    def reserve(self, length: int) -> int:
        """Leave room for a header that depends on what follows, and return its offset for `fill`."""
        offset = self.position
        self._closed_runs[self._run_start] = Digest(offset - self._run_start, self._run_crc)
        self._closed_runs[offset] = Digest.of(bytes(length))
        self.write(bytes(length))
        self._run_start, self._run_crc = self.position, 0
        return offset

    def fill(self, offset: int, data: bytes) -> None:
        """Write the header that `reserve` left room for."""
        if len(data) != self._closed_runs[offset].size:
            raise ValueError("A header must be as long as the room reserved for it.")
        self._closed_runs[offset] = Digest.of(data)
        self._patch(offset, data)

    @property
    def digest(self) -> Digest:
        """The size and CRC-32 of everything written so far."""
        return Digest.joined([*self._closed_runs.values(), Digest(self.position - self._run_start, self._run_crc)])

    def _failure(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"Cannot write {self.label}: {error.strerror or error}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._finish() if kind is None else self._abandon()
        except OSError as error:
            raise self._failure(error) from error


class MemorySink(Sink):
    """Collects the bytes in `data`."""

    def __init__(self) -> None:
        super().__init__("memory")
        self.data = bytearray()

    def _append(self, data: memoryview) -> None:
        self.data += data

    def _patch(self, offset: int, data: bytes) -> None:
        self.data[offset : offset + len(data)] = data

    def _finish(self) -> None:
        pass

    def _abandon(self) -> None:
        pass
