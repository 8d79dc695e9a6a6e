"""One chunk in a ``.distcp`` file, which is a whole ``torch.save`` archive of one tensor."""

from typing import NamedTuple

import torch

from shardbook.errors import DamagedCheckpointError
from shardbook.formats.torch_load import torch_load
from shardbook.geometry import Box, Shape
from shardbook.storage.location import File
from shardbook.storage.record import Record
from shardbook.tensors import LazyTensor, StoredTensor

_CRC_FOLLOWS = b"PK\x07\x08"


class Framing(NamedTuple):
    """What parsing one archive taught us about every other that has the same bytes before its data."""

    head: bytes
    data_length: int
    has_crc: bool
    start: int
    strides: Shape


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

    def stored(self) -> StoredTensor:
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
            framing = Framing(
                archive.head(inner.offset), inner.length, inner.crc is not None, found.start, found.strides
            )
            self._framings[self._length, self.shape, self.dtype] = framing
        record = Record(self.file, self._offset + inner.offset, inner.length, inner.crc, self.key)
        return StoredTensor(record, self.shape, self.dtype, found.start, found.strides)
