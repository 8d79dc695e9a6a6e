"""The uncompressed zip that ``torch.save`` writes, whose CRCs PyTorch stores and never checks."""

import io
import struct
import zipfile
from typing import NamedTuple

from shardbook import limits
from shardbook.errors import DamagedCheckpointError, parsing
from shardbook.storage.location import File, MemoryFile
from shardbook.storage.record import Record

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_SIZES_FOLLOW = 0x08  # lets the CRC come after the data, so that nothing is written twice
_ALIGNMENT = 64
_NEEDS_ZIP64 = 0xFFFFFFFF


class ZipReader:
    """Finds the records of an archive by name, below its one top folder."""

    def __init__(self, file: File) -> None:
        self.file = file
        try:
            self._zip = zipfile.ZipFile(file.stream())
        except zipfile.BadZipFile as error:
            raise DamagedCheckpointError(
                f"{file} is cut short or damaged: its zip directory cannot be read. Copy or download it again."
            ) from error
        self.names = self._zip.namelist()
        self.entries = {entry.filename.partition("/")[2]: entry for entry in self._zip.infolist()}
        # With torch.serialization.set_crc32_options(False), every CRC is stored as zero.
        self._has_crcs = any(entry.CRC for entry in self.entries.values())
        # Entries may overlap in the file, so it is their sum that must be in proportion.
        unpacked = sum(entry.file_size for entry in self.entries.values() if entry.compress_type != zipfile.ZIP_STORED)
        limits.enforce(f"The unpacked size of {file}", unpacked, limits.DECOMPRESSION_RATIO * file.size)

    def record(self, name: str) -> Record:
        with parsing(self.file, "a torch.save archive"):
            if (entry := self.entries.get(name)) is None:
                raise ValueError(f"it has no entry {name}")
            if entry.compress_type != zipfile.ZIP_STORED:  # someone zipped it again
                limits.enforce(f"The unpacked size of {name} in {self.file}", entry.file_size, limits.PICKLE_BYTES)
                with self._zip.open(entry) as stream:
                    data = stream.read(entry.file_size)
                return Record(MemoryFile(self.file.label, data), 0, len(data), entry.CRC, name)
            magic, *_, name_length, extra_length = _LOCAL_HEADER.unpack(
                self.file.read_bytes(entry.header_offset, _LOCAL_HEADER.size)
            )
            if magic != MAGIC:
                raise ValueError(f"the header of {name} is not where the directory says")
            start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
            return Record(self.file, start, entry.file_size, entry.CRC if self._has_crcs else None, name)

    def pickle(self) -> io.BytesIO:
        """The pickle of the saved object, whose tensors refer to the other records."""
        record = self.record("data.pkl")
        limits.enforce(f"The size of the pickle in {self.file}", record.length, limits.PICKLE_BYTES)
        return io.BytesIO(record.read_bytes())


class _Entry(NamedTuple):
    name: bytes
    offset: int
    size: int
    crc: int


class ZipFramer:
    """Makes the bytes that go around each record. The caller writes them, and the data between."""

    def __init__(self) -> None:
        self._position = 0
        self._entries: list[_Entry] = []

    def header(self, name: str, size: int) -> bytes:
        """What precedes a record of `size` bytes, padded so that its data is aligned."""
        encoded = f"archive/{name}".encode()
        self._entries.append(_Entry(encoded, self._position, size, 0))
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if size >= _NEEDS_ZIP64 else b""
        padding = -(self._position + _LOCAL_HEADER.size + len(encoded) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        header = _LOCAL_HEADER.pack(MAGIC, 45, _SIZES_FOLLOW, 0, 0, 33, 0, 0, 0, len(encoded), len(extra))
        return self._advance(header + encoded + extra)

    def trailer(self, crc: int) -> bytes:
        """What follows the record just begun."""
        self._entries[-1] = entry = self._entries[-1]._replace(crc=crc)
        self._position += entry.size
        layout = "<4sI2Q" if entry.size >= _NEEDS_ZIP64 else "<4s3I"
        return self._advance(struct.pack(layout, b"PK\x07\x08", crc, entry.size, entry.size))

    def small(self, name: str, data: bytes) -> bytes:
        """A whole record."""
        return self.header(name, len(data)) + data + self.trailer(zipfile.crc32(data))  # type: ignore[attr-defined]

    def directory(self) -> bytes:
        """What ends the archive."""
        listing = bytearray()
        for name, offset, size, crc in self._entries:
            large = [number for number in (size, size, offset) if number >= _NEEDS_ZIP64]
            extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
            size, offset = min(size, _NEEDS_ZIP64), min(offset, _NEEDS_ZIP64)
            fields = (45, 45, _SIZES_FOLLOW, 0, 0, 33, crc, size, size, len(name), len(extra), 0, 0, 0, 0, offset)
            listing += _DIRECTORY_ENTRY.pack(b"PK\x01\x02", *fields) + name + extra
        count, size, start = len(self._entries), len(listing), self._position
        if count >= 0xFFFF or start + size >= _NEEDS_ZIP64:
            listing += struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start)
            listing += struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
        count = min(count, 0xFFFF)
        return bytes(listing) + struct.pack(
            "<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, size, min(start, _NEEDS_ZIP64), 0
        )

    def _advance(self, data: bytes) -> bytes:
        self._position += len(data)
        return data
