"""Gzip streams that can be read at any offset, and written with gaps for headers, with no temporary file."""

import bisect
import collections
import struct
import threading
import zlib
from dataclasses import dataclass, replace
from typing import Any

from isal import isal_zlib

from shardbook import limits
from shardbook.errors import DamagedCheckpointError, parsing
from shardbook.storage.location import File
from shardbook.storage.sink import Sink

MAGIC = b"\x1f\x8b\x08"
_GZIP_FRAMING = 31
_INPUT_BYTES, _OUTPUT_BYTES = 32 << 10, 256 << 10
_MOST_BOOKMARKS, _MOST_RECENT = 256, 32  # each holds about 70 KiB
_ALWAYS_ALLOWED_BYTES = 64 << 20
_STORED_BLOCK_BYTES = 0xFFFF


def unpacked_head(file: File, length: int) -> bytes:
    """Up to `length` bytes from the start of a gzip file, and none from any other."""
    try:
        return zlib.decompressobj(_GZIP_FRAMING).decompress(file.head(8 * length), length)
    except zlib.error:
        return b""


@dataclass(eq=False)
class _Cursor:
    """A decompressor, and how far it has come in the packed and the unpacked bytes."""

    inflater: Any
    packed: int = 0
    position: int = 0

    def copy(self) -> "_Cursor":
        return replace(self, inflater=self.inflater.copy())


class GzipFile(File):
    """The unpacked bytes of `packed`.

    Gzip can only be read forwards. So opening makes one pass, which checks the CRC and leaves bookmarks, and a read
    starts from the nearest bookmark or from where a recent read ended.
    """

    def __init__(self, packed: File) -> None:
        self._packed, self._block = packed, (0, b"")
        self._lock = threading.Lock()
        self._recent: collections.deque[_Cursor] = collections.deque(maxlen=_MOST_RECENT)
        cursor, spacing = _Cursor(zlib.decompressobj(_GZIP_FRAMING)), 1 << 20
        self._bookmarks = [cursor.copy()]
        while self._inflate(cursor, _OUTPUT_BYTES):
            allowed = max(_ALWAYS_ALLOWED_BYTES, limits.DECOMPRESSION_RATIO * cursor.packed)
            limits.enforce(f"The unpacked size of {packed}", cursor.position, allowed)
            if cursor.position >= self._bookmarks[-1].position + spacing:
                self._bookmarks.append(cursor.copy())
            if len(self._bookmarks) > _MOST_BOOKMARKS:
                self._bookmarks, spacing = self._bookmarks[::2], 2 * spacing
        super().__init__(packed.label, cursor.position)

    def _input(self, offset: int) -> bytes:
        start, data = self._block
        if not start <= offset < start + len(data):
            length = min(self._packed.block_bytes, self._packed.size - offset)
            start, data = self._block = offset, self._packed.read_bytes(offset, length)
        return data[offset - start : offset - start + _INPUT_BYTES]

    def _inflate(self, cursor: _Cursor, most: int) -> bytes:
        """The next bytes, or none at the end."""
        while True:
            source, inflater = self._input(cursor.packed), cursor.inflater
            if inflater.eof:  # zeros may follow, or another gzip stream
                if not source:
                    return b""
                cursor.packed += len(source) - len(source.lstrip(b"\0"))
                if any(source):
                    cursor.inflater = zlib.decompressobj(_GZIP_FRAMING)
                continue
            with parsing(self._packed, "a gzip file"):
                data: bytes = inflater.decompress(source, most)
            cursor.packed += len(source) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            cursor.position += len(data)
            if data:
                return data
            if not source and not inflater.eof:
                raise DamagedCheckpointError(f"{self._packed} is cut short. Copy or download it again.")

    def _cursor_before(self, offset: int) -> _Cursor:
        bookmark = self._bookmarks[bisect.bisect(self._bookmarks, offset, key=lambda each: each.position) - 1]
        nearer = [each for each in self._recent if bookmark.position <= each.position <= offset]
        if not nearer:
            return bookmark.copy()
        cursor = max(nearer, key=lambda each: each.position)
        self._recent.remove(cursor)
        return cursor

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            cursor = self._cursor_before(offset)
            while cursor.position < offset + len(buffer):
                done = cursor.position - offset
                data = self._inflate(cursor, min(_OUTPUT_BYTES, -done if done < 0 else len(buffer) - done))
                if not data:
                    raise DamagedCheckpointError(f"{self} ends before byte {offset + len(buffer):,}.")
                if done >= 0:
                    buffer[done : done + len(data)] = data
            self._recent.append(cursor)


class GzipSink(Sink):
    """Compresses into `outer` as one gzip stream. A gap is stored uncompressed, so that it can be filled in place."""

    def __init__(self, outer: Sink) -> None:
        super().__init__(outer.label)
        self._outer, self.block_bytes = outer, outer.block_bytes
        self._gaps: dict[int, list[int]] = {}  # by offset here: where each of its stored blocks lies in `outer`
        self._deflater = isal_zlib.compressobj(wbits=-isal_zlib.MAX_WBITS)
        outer.write(MAGIC + bytes(6) + b"\xff")

    def _append(self, data: memoryview) -> None:
        self._outer.write(self._deflater.compress(data))

    def _leave_gap(self, length: int) -> None:
        # After a full flush, nothing refers back to earlier bytes.
        self._outer.write(self._deflater.flush(isal_zlib.Z_FULL_FLUSH))
        self._gaps[self.position] = blocks = []
        for start in range(0, length, _STORED_BLOCK_BYTES):
            size = min(_STORED_BLOCK_BYTES, length - start)
            self._outer.write(struct.pack("<BHH", 0, size, size ^ 0xFFFF))
            blocks.append(self._outer.reserve(size))

    def _patch(self, offset: int, data: bytes) -> None:
        for number, block in enumerate(self._gaps.pop(offset)):
            self._outer.fill(block, data[number * _STORED_BLOCK_BYTES : (number + 1) * _STORED_BLOCK_BYTES])

    def _finish(self) -> None:
        size, crc = self.digest
        self._outer.write(self._deflater.flush() + struct.pack("<II", crc, size & 0xFFFFFFFF))
