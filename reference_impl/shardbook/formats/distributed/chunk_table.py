"""A large ``.metadata`` says everything twice: in PyTorch's pickle, and in a table of numbers after it.

A pickle can only be read whole, at microseconds for each chunk, and a rank of a large job wants very few of them. The
table takes no time for each chunk. Other readers stop at the pickle's end, and whoever rewrites it drops the table.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from isal import isal_zlib

from shardbook import limits
from shardbook.errors import parsing
from shardbook.formats.distributed.dcp_metadata import Chunk, Chunks, Metadata, Span, TensorEntry
from shardbook.geometry import Box
from shardbook.storage.location import File
from shardbook.storage.unpickle import named_dtype
from shardbook.tensors import checked_shape, dtype_name
from shardbook.tensors.tiling import BoxTree

#: The lengths of the deflated header and numbers, which come before it, and a mark.
_FOOTER = struct.Struct("<2Q16s")
_MARK = b"shardbook table1"
_FEWEST_CHUNKS = 4096


def encode(tensors: Mapping[str, TensorEntry], objects: Mapping[str, Span]) -> bytes:
    """What to append to the pickle. A chunk's row holds its offset and shape, and its file, position and length."""
    if sum(len(chunks) for _, _, chunks in tensors.values()) + len(objects) < _FEWEST_CHUNKS:
        return b""
    files: dict[str, int] = {}
    listed, numbers = {}, list[int]()
    for key, (shape, dtype, chunks) in tensors.items():
        stored = [chunk for chunk in chunks if 0 not in chunk[0].shape]
        listed[key] = [*map(int, shape)], dtype_name(dtype), len(stored)
        for (offset, size), (name, position, length) in stored:
            numbers += (*offset, *size, files.setdefault(name, len(files)), position, length)
    header = json.dumps({"files": list(files), "tensors": listed, "objects": objects}).encode()
    parts = [isal_zlib.compress(part) for part in (header, np.array(numbers, "<i8").tobytes())]
    return b"".join(parts) + _FOOTER.pack(*map(len, parts), _MARK)


def decode(file: File) -> Metadata | None:
    """What the table says, or None if the file has none. The pickle is not read."""
    end = file.size - _FOOTER.size
    if end < 0 or not (footer := file.read_bytes(end)).endswith(_MARK):
        return None
    header_bytes, number_bytes, _ = _FOOTER.unpack(footer)

    def inflated(start: int, length: int) -> bytes:
        # Neither part is ever that many times the pickle's size. Each ends with a checksum, which this compares.
        inflater = isal_zlib.decompressobj()
        data: bytes = inflater.decompress(file.read_bytes(start, length), 16 * file.size)
        if not inflater.eof:
            raise ValueError("its table of chunks is cut short, or too large")
        return data

    with parsing(file, "the metadata of a distributed checkpoint"):
        header = json.loads(inflated(end - number_bytes - header_bytes, header_bytes))
        limits.enforce(
            f"The number of chunks in {file}", sum(each[2] for each in header["tensors"].values()), limits.CHUNKS
        )
        numbers = np.frombuffer(inflated(end - number_bytes, number_bytes), "<i8")
        metadata = Metadata(objects={key: (name, at, length) for key, (name, at, length) in header["objects"].items()})
        what = f"A tensor in {file}"
        for key, (shape, dtype_text, count) in header["tensors"].items():
            if (dtype := named_dtype("torch", dtype_text)) is None:
                raise TypeError(f"{key} has no known dtype")
            width = 2 * len(shape) + 3
            rows, numbers = numbers[: count * width].reshape(count, width), numbers[count * width :]
            metadata.tensors[key] = checked_shape(shape, what), dtype, _Rows(rows, header["files"])
        return metadata


class _Rows:
    """One tensor's chunks, which become Python objects only when they are asked for."""

    def __init__(self, rows: np.ndarray, files: list[str]) -> None:
        self.rows, self.files = rows, files

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Chunk]:
        for *box, file, position, length in self.rows.tolist():
            axes = len(box) // 2
            yield Box(tuple(box[:axes]), tuple(box[axes:])), (self.files[file], position, length)


def meeting(chunks: Chunks, wanted: Iterable[Box]) -> list[Chunk]:
    """Those of `chunks` that reach into any of the `wanted` boxes."""

    def search(boxes: np.ndarray) -> list[int]:
        tree = BoxTree.of(boxes)
        return sorted({number for box in wanted for number in tree.meeting(box.offset, box.end)})

    if isinstance(chunks, _Rows):
        found = search(chunks.rows[:, :-3].reshape(len(chunks), 2, -1))
        return list(_Rows(chunks.rows[found], chunks.files))
    listed = list(chunks)
    return [listed[number] for number in search(np.array([box for box, _ in listed]))]
