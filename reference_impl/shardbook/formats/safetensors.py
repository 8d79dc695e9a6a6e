"""A safetensors file: the length of a JSON header, the header, and the tensors' bytes."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from shardbook import limits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds
from shardbook.formats.torchfile.saving import write_tensor
from shardbook.formats.writing import WriteOptions
from shardbook.storage.location import File, Location
from shardbook.storage.record import Record
from shardbook.storage.sink import Digest, Sink
from shardbook.tensors import LazyTensor, StoredTensor, checked_shape, dtype_name

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
if hasattr(torch, "float8_e8m0fnu"):
    _DTYPES["F8_E8M0"] = torch.float8_e8m0fnu
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# The format has no checksums, so ours ride in the header's free-form metadata.
_TENSOR_CRCS, _HEADER_CRC, _NOTES = "shardbook.crc32", "shardbook.header_crc32", "shardbook.notes"


def detect(location: Location) -> Found:
    return WHOLE if location.is_file() and location.file().head(10)[8:] in (b'{"', b"{}", b"{ ", b"{\n") else NONE


def read(location: Location) -> Checkpoint:
    tensors, metadata = read_tensors(location.file())
    with parsing(location, "a safetensors file"):
        notes = dict(json.loads(metadata.get(_NOTES, "{}")))
    return Checkpoint("safetensors", tensors, location=location, notes=notes)


def read_tensors(file: File) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The lazy tensors of one file, and its metadata. Only the header is read."""
    with parsing(file, "a safetensors file"):
        length = int.from_bytes(file.read_bytes(0, 8), "little")
        file.require(8, length, "its header")
        limits.enforce(f"The size of the header of {file}", length, limits.TEXT_BYTES)
        raw = file.read_bytes(8, length)
        header = json.loads(raw)
        metadata = dict(header.pop("__metadata__", None) or {})
        crcs = _stored_crcs(file, raw, metadata)
        tensors: dict[str, LazyTensor] = {}
        position, label = 0, str(file)
        for index, (name, entry) in enumerate(sorted(header.items(), key=lambda item: item[1]["data_offsets"])):
            start, stop = entry["data_offsets"]
            if entry["dtype"] not in _DTYPES:
                flaw = "needs PyTorch 2.7 or later" if entry["dtype"] == "F8_E8M0" else "is not supported"
                raise CheckpointError(f"{name!r} in {file} has the dtype {entry['dtype']!r}, which {flaw}.")
            record = Record(file, 8 + length + position, int(stop - start), crcs[index] if crcs else None, name)
            tensor = StoredTensor(
                record, checked_shape(entry["shape"], f"{name!r} in {label}"), _DTYPES[entry["dtype"]]
            )
            if start != position or tensor.nbytes != record.length:
                raise ValueError(f"the byte range of {name!r} does not match its shape and its neighbours")
            tensors[name], position = tensor, position + record.length
        if 8 + length + position != file.size:
            raise ValueError("bytes follow its last tensor")
        return {name: tensors[name] for name in header}, metadata


def _stored_crcs(file: File, raw_header: bytes, metadata: dict[str, str]) -> list[int]:
    """The CRC-32 of each tensor, in the order of the file. There are none unless Shardbook wrote it."""
    if _HEADER_CRC not in metadata:
        return []
    stored = metadata[_HEADER_CRC]
    if not raw_header.startswith(_header_start(stored)):
        return []  # another tool saved its own tensors with our metadata, in its own order
    if stored != f"{Digest.of(raw_header[len(_header_start(stored)) :]).crc:08x}":
        raise DamagedCheckpointError(f"{file} is corrupt: its header does not match the CRC-32 that it was saved with.")
    return [int(crc, 16) for crc in metadata[_TENSOR_CRCS].split()]


def _header_start(crc: str) -> bytes:
    # The space sets our headers apart: the safetensors library never writes one here.
    return f'{{"__metadata__": {{"{_HEADER_CRC}":"{crc}",'.encode()


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    destination.write_file(lambda sink: write_tensors(sink, checkpoint.tensors, options, checkpoint.notes))


def write_tensors(
    sink: Sink, tensors: Mapping[str, LazyTensor], options: WriteOptions, notes: Mapping[str, Any] | None = None
) -> None:
    """Stream one file. Its header holds the tensors' CRCs, so a gap is left for it and filled in last."""
    # Empty tensors first, then the widest elements, so that every tensor is aligned and offsets give the order.
    names = sorted(tensors, key=lambda name: (tensors[name].numel > 0, -tensors[name].dtype.itemsize))
    entries, position = {}, 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _CODES or name == "__metadata__":
            raise CheckpointError(f"safetensors cannot store {name!r}, of dtype {dtype_name(tensor.dtype)}.")
        offsets = [position, position + tensor.nbytes]
        entries[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        position += tensor.nbytes

    listed = json.dumps(entries, separators=(",", ":"))[1:]

    def header(crcs: list[int]) -> bytes:
        metadata = {"format": "pt", _TENSOR_CRCS: " ".join(f"{crc:08x}" for crc in crcs)}
        if notes:
            metadata[_NOTES] = json.dumps(notes)
        rest = (json.dumps(metadata, separators=(",", ":"))[1:] + "," * bool(entries) + listed).encode()
        rest += b" " * (-(len(_header_start("0" * 8)) + len(rest)) % 8)
        encoded = _header_start(f"{Digest.of(rest).crc:08x}") + rest
        return len(encoded).to_bytes(8, "little") + encoded

    room = sink.reserve(len(header([0] * len(names))))
    sink.fill(
        room, header([write_tensor(sink, tensors[name], options.block_bytes, options.progress) for name in names])
    )


FORMAT = Format("safetensors", detect, read, write, holds=Holds.CODES, suffix=".safetensors")
