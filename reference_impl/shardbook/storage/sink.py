"""A file being written, whose CRC-32 is computed as the bytes pass."""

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
        # A header is filled in late, so the gaps and the runs of bytes between them are hashed apart, by offset.
        self._closed_runs: dict[int, Digest] = {}
        self._run_start = self._run_crc = 0

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Store `data`, whose memory the caller may reuse afterwards."""

    def _leave_gap(self, length: int) -> None:
        """Store `length` bytes at `position` that `_patch` will replace."""
        self._append(memoryview(bytes(length)))

    @abstractmethod
    def _patch(self, offset: int, data: bytes) -> None: ...

    def _finish(self) -> None:  # noqa: B027 (optional)
        """Make the file complete and durable."""

    def _abandon(self) -> None:  # noqa: B027 (optional)
        """Let go of a file that will never be complete."""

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
        self._advance(len(view), crc)
        return crc

    def _advance(self, length: int, crc: int) -> None:
        self._run_crc = crc32_combine(self._run_crc, crc, length)
        self.position += length

    def step_over(self, length: int) -> int | None:
        """If an interrupted write left the next tensor in the file, pass over it and return its CRC-32."""
        return None

    def note(self, tensor: Digest) -> None:  # noqa: B027 (optional)
        """Be told that the last bytes were one whole tensor."""

    def reserve(self, length: int) -> int:
        """Leave a gap for a header that depends on what follows it, and return its offset for `fill`."""
        offset = self.position
        self._closed_runs[self._run_start] = Digest(offset - self._run_start, self._run_crc)
        self._closed_runs[offset] = Digest.of(bytes(length))
        try:
            self._leave_gap(length)
        except OSError as error:
            raise self._failure(error) from error
        self.position += length
        self._run_start, self._run_crc = self.position, 0
        return offset

    def fill(self, offset: int, data: bytes) -> None:
        """Write the header that `reserve` left a gap for."""
        if len(data) != self._closed_runs[offset].size:
            raise ValueError("A header must be as long as the gap reserved for it.")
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
