"""One chunk in a ``.distcp`` file, which is a whole ``torch.save`` archive of one tensor."""

import operator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from isal.isal_zlib import crc32

from shardbook.errors import DamagedCheckpointError
from shardbook.formats.torchfile.loading import torch_load
from shardbook.geometry import Box, Shape
from shardbook.storage.location import File
from shardbook.storage.record import Record
from shardbook.tensors import LazyTensor, StoredTensor, bytes_of

_CRC_FOLLOWS = b"PK\x07\x08"
#: Up to this size, reading a chunk costs less than working out which of its bytes to read.
_SMALL_BYTES = 32 << 10


@dataclass
class Framing:
    """Where the data lies in a chunk's archive.

    Parsing a zip and a pickle for every chunk is what makes loading slow. Chunks of one shape and dtype begin with the
    same bytes, `head`, so only the first is parsed, and the others are compared with it.
    """

    head: bytes
    data_length: int
    has_crc: bool
    start: int
    strides: Shape
    dtype: torch.dtype
    _views: dict[Box, torch.Tensor] = field(default_factory=dict)

    @cached_property
    def _scratch(self) -> torch.Tensor:
        return torch.empty(len(self.head) + self.data_length + 8, dtype=torch.uint8, device="cpu")

    @cached_property
    def buffer(self) -> memoryview:
        """Room for one small archive, from its start to the CRC after its data."""
        return bytes_of(self._scratch)

    def view(self, box: Box) -> torch.Tensor:
        """A box of the chunk that is in `buffer`."""
        if box not in self._views:
            whole_elements = self.data_length // self.dtype.itemsize * self.dtype.itemsize
            values = self._scratch[len(self.head) :][:whole_elements].view(self.dtype)
            first = values.storage_offset() + self.start + sum(map(operator.mul, box.offset, self.strides))
            self._views[box] = values.as_strided(box.shape, self.strides, first)
        return self._views[box]


#: The framing last seen for each archive length, shape and dtype.
Framings = dict[tuple[int, Shape, torch.dtype], Framing]


class Item(LazyTensor):
    """A chunk whose archive is opened on the first read."""

    _stored: StoredTensor | None = None

    def __init__(
        self,
        key: str,
        shape: Shape,
        dtype: torch.dtype,
        file: File,
        offset: int,
        length: int,
        framings: Framings,
        verify: bool,
    ) -> None:
        self.key, self.shape, self.dtype = key, shape, dtype
        self.file, self._offset, self._length, self._framings, self._verify = file, offset, length, framings, verify

    def read_into(self, box: Box, out: torch.Tensor, sparse: bool = False) -> None:
        self.stored().read_into(box, out, sparse)

    def read_small(self, box: Box, out: torch.Tensor, check: bool) -> bool:
        """Fill `out` with one read, if the chunk is small. For one thread at a time: like chunks share a buffer."""
        if self._length > _SMALL_BYTES:
            return False
        known = self._framings.get((self._length, self.shape, self.dtype))
        if known is not None and len(known.head) % 16 == 0 and len(buffer := known.buffer) <= self._length:
            self.file.read_into(self._offset, buffer)
            start, unchecked = len(known.head), not (check and self._verify and known.has_crc)
            if buffer[:start].tobytes() == known.head and (
                unchecked or crc32(buffer[start:-8]) == int.from_bytes(buffer[-4:], "little")
            ):
                out.copy_(known.view(box))
                return True
        # The first of its kind, or damaged: the long way learns its framing, or says what is wrong.
        record = self.stored().record
        record.hashing = check
        self.read_into(box, out)
        if check:
            record.finish()
        return True

    def stored(self) -> StoredTensor:
        """The chunk's data as a byte range of its file."""
        if self._stored is None:
            self._stored = self._recognise() or self._parse()
            self.record = self._stored.record
            if not self._verify:
                self.record.crc = None
        return self._stored

    def _recognise(self) -> StoredTensor | None:
        known = self._framings.get((self._length, self.shape, self.dtype))
        if known is None or self.file.read_bytes(self._offset, len(known.head)) != known.head:
            return None
        start = self._offset + len(known.head)
        crc = (
            int.from_bytes(self.file.read_bytes(start + known.data_length + 4, 4), "little") if known.has_crc else None
        )
        record = Record(self.file, start, known.data_length, crc, self.key)
        return StoredTensor(record, self.shape, self.dtype, known.start, known.strides)

    def _parse(self) -> StoredTensor:
        archive = self.file.part(self._offset, self._length, f"{self.file.label} (a chunk of {self.key!r})")
        found = torch_load(archive, lazy=True)
        if not isinstance(found, StoredTensor) or (found.shape, found.dtype) != (self.shape, self.dtype):
            raise DamagedCheckpointError(f"{archive} holds {found!r:.100}, where .metadata lists {self!r}.")
        inner = found.record
        if inner.file is not archive:  # it was compressed
            return found
        if inner.crc is None or archive.read_bytes(inner.offset + inner.length, 4) == _CRC_FOLLOWS:
            head, has_crc = archive.head(inner.offset), inner.crc is not None
            framing = Framing(head, inner.length, has_crc, found.start, found.strides, self.dtype)
            self._framings[self._length, self.shape, self.dtype] = framing
        record = Record(self.file, self._offset + inner.offset, inner.length, inner.crc, self.key)
        return StoredTensor(record, self.shape, self.dtype, found.start, found.strides)
