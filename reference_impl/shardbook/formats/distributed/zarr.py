"""Megatron's zarr backend: a folder for each tensor, holding a file of raw bytes for each chunk."""

import contextlib
import fcntl
import itertools
import json
import math
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from shardbook import limits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.formats.distributed.folder import (
    COMMON,
    MARKER,
    Piece,
    Shards,
    backend_format,
    chunk_boxes,
    fill_shared,
    recorded_backend,
    without_marker,
)
from shardbook.formats.format import NONE, WHOLE, Format, Found, matching, read_metadata
from shardbook.formats.torchfile.loading import saved_object
from shardbook.formats.torchfile.saving import byte_blocks, write_object, write_tensor
from shardbook.formats.writing import WriteOptions
from shardbook.geometry import Box, Shape, grid, row_major_strides
from shardbook.objects import SavedObject
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.record import Record
from shardbook.storage.sink import Digest
from shardbook.tensors import Computed, LazyTensor, Mosaic, StoredTensor, Tile, checked_shape, dtype_name, resized

HEADER, LOCKS = ".zarray", ".sync"
_OBJECT_FILE = re.compile(r"shard_[\d.]*_[\d.]*\.pt")
_DTYPES = {
    "<f2": torch.float16,
    "<f4": torch.float32,
    "<f8": torch.float64,
    "bfloat16": torch.bfloat16,  # Megatron's own spelling, which is not in the Zarr standard
    "|i1": torch.int8,
    "<i2": torch.int16,
    "<i4": torch.int32,
    "<i8": torch.int64,
    "|u1": torch.uint8,
    "<u2": torch.uint16,
    "<u4": torch.uint32,
    "<u8": torch.uint64,
    "|b1": torch.bool,
    "<c8": torch.complex64,
    "<c16": torch.complex128,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class _Array(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    chunk: Shape
    column_major: bool = False
    separator: str = "."

    def file_name(self, offset: Shape) -> str:
        return (
            self.separator.join(str(start // length) for start, length in zip(offset, self.chunk, strict=True)) or "0"
        )

    def encode(self) -> bytes:
        fields = {"zarr_format": 2, "shape": self.shape, "chunks": self.chunk, "dtype": _CODES[self.dtype]}
        plain = {"order": "C", "compressor": None, "filters": None, "fill_value": None}
        return json.dumps(fields | plain, indent=4).encode()


def detect(location: Location) -> Found:
    if not location.is_dir():
        return NONE
    if backend := recorded_backend(location):
        return WHOLE if backend == "zarr" else NONE
    if not ((location / COMMON).is_file() and any((child / HEADER).is_file() for child in location.children())):
        return NONE
    return without_marker(location) if backend is None else WHOLE


def _key_folders(folder: Location) -> list[Location]:
    """The folders that may hold a tensor or an object. Where we wrote the checkpoint, the manifest says which."""
    listed: tuple[str, ...] = ()
    with contextlib.suppress(CheckpointError):  # reading refuses a corrupt manifest, if it is asked to verify
        manifest = Manifest.read(folder)
        listed = (*manifest.files, *manifest.others) if MARKER in manifest.files else ()
    keys = {name.partition("/")[0] for name in listed}
    names = [
        name for name in folder.names() if name in keys or not (keys or name == "lost+found" or is_bookkeeping(name))
    ]
    return [folder / name for name in names if (folder / name).is_dir() and not name.endswith(LOCKS)]


def _array_files(folder: Location) -> Iterator[str]:
    chunks = r"\.zarray|[\d.]+"
    for key in _key_folders(folder):
        for holder in (key, folder / f"{key.name}{LOCKS}"):
            pattern = chunks if (key / HEADER).is_file() else _OBJECT_FILE.pattern
            yield from (f"{holder.name}/{name}" for name in matching(holder, [pattern]))


def read(location: Location) -> Checkpoint:
    shards = ZarrShards(location, for_tools=True)
    return shards.checkpoint(
        "zarr", {"writer": "Shardbook" if shards.written_by_shardbook else "Megatron Core 0.15 or earlier"}
    )


class ZarrShards(Shards):
    def __init__(self, folder: Location, verify: bool = True, for_tools: bool = False) -> None:
        super().__init__(folder, verify, for_tools)
        if not (folder / MARKER).is_file():
            raise DamagedCheckpointError(without_marker(folder).reason)

    @cached_property
    def _listing(self) -> dict[str, list[str]]:
        """The names in each of the checkpoint's folders, lock folders aside."""
        listing = {folder.name: folder.names() for folder in _key_folders(self.folder)}
        # With no index of its own, this backend cannot tell that a whole tensor is gone. Our manifest can.
        present = {f"{key}/{name}" for key, names in listing.items() for name in names}
        for name in self.manifest.files.keys() - present:
            if name.endswith(("/" + HEADER, ".pt")) and name.count("/") == 1:
                raise DamagedCheckpointError(f"{self.folder / name} is missing.")
        return listing

    @cached_property
    def _arrays(self) -> dict[str, _Array]:
        def is_array(names: list[str]) -> bool:
            return HEADER in names or any(name.replace(".", "").isdigit() for name in names)

        return {key: self._array(key) for key, names in self._listing.items() if is_array(names)}

    def _array(self, key: str) -> _Array:
        file = read_metadata(self.manifest, self.folder, f"{key}/{HEADER}")
        header = file.read_json()
        with parsing(file, "a zarr header"):
            if header["compressor"] or header.get("filters") or header["dtype"] not in _DTYPES:
                raise CheckpointError(f"{file} asks for compression or a dtype that Megatron never wrote.")
            shape, chunk = checked_shape(header["shape"], file), checked_shape(header["chunks"], file)
            count = math.prod(-(-length // max(step, 1)) for length, step in zip(shape, chunk, strict=True))
            limits.enforce(f"The number of chunks in {file}", count, limits.CHUNKS)
            column_major = {"C": False, "F": True}[header["order"]]
            return _Array(
                shape, _DTYPES[header["dtype"]], chunk, column_major, str(header.get("dimension_separator", "."))
            )

    @cached_property
    def described(self) -> Mapping[str, tuple[Shape, torch.dtype]]:
        return {key: (array.shape, array.dtype) for key, array in self._arrays.items()}

    def tensor(self, key: str) -> Mosaic:
        array = self._arrays[key]
        whole, tiles = Box.whole(array.shape), []
        starts = [range(0, length, max(step, 1)) for length, step in zip(array.shape, array.chunk, strict=True)]
        lost = 0
        for offset in grid(*starts) if whole.numel else ():
            box = Box(offset, array.chunk)
            box = box.intersect(whole) or box  # a chunk at the edge is stored whole
            try:
                tiles.append(Tile(box, self._chunk(key, array, box)))
            except DamagedCheckpointError as error:
                if (lost := lost + 1) > 1000:  # a damaged header may promise millions
                    raise
                tiles.append(Tile(box, Computed(box.shape, array.dtype, self._lose(error))))
        return Mosaic(array.shape, array.dtype, tiles, repr(key))

    def _chunk(self, key: str, array: _Array, box: Box) -> LazyTensor:
        name = f"{key}/{array.file_name(box.offset)}"
        if not (self.folder / name).exists():
            raise DamagedCheckpointError(f"{self.folder / name} is missing; it holds {box} of {key!r}.")
        file, digest = self._data_file(name), self.manifest.files.get(name)
        size = math.prod(array.chunk) * array.dtype.itemsize
        if file.size != size:
            raise DamagedCheckpointError(f"{file} has {file.size:,} bytes, but {box} of {key!r} takes {size:,}.")
        strides = row_major_strides(array.chunk[::-1])[::-1] if array.column_major else row_major_strides(array.chunk)
        return StoredTensor(
            Record(file, 0, size, digest.crc if digest else None, key), box.shape, array.dtype, 0, strides
        )

    def objects(self) -> dict[str, SavedObject]:
        return object_files(self.folder, self._listing, self.has_lazy_state)


def object_files(
    folder: Location, listing: Mapping[str, list[str]] | None = None, lazy: bool = False
) -> dict[str, SavedObject]:
    """The sharded objects that lie in files of their own."""
    if listing is None:
        listing = {child.name: child.names() for child in _key_folders(folder)}
    names = [f"{key}/{name}" for key in listing for name in listing[key] if _OBJECT_FILE.fullmatch(name)]
    return {name.removesuffix(".pt"): saved_object((folder / name).file(), lazy=lazy) for name in names}


def fill(checkpoint: Checkpoint, output: Output, options: WriteOptions) -> None:
    """Write `checkpoint` into `output`. Collective."""
    pieces = []
    for key, tensor in options.team.share(list(checkpoint.tensors.items()), lambda named: named[1].nbytes):
        boxes = chunk_boxes(tensor)
        for box in boxes:
            data = tensor.window(box)
            for axis, length in enumerate(boxes[0].shape):
                data = resized(data, axis, length)
            pieces.append(Piece(key, tensor.shape, Box(box.offset, data.shape), data))
    write_shards(pieces, output, options)
    fill_shared(checkpoint, output, "zarr", options)
    for key, entry in checkpoint.objects.entries.items() if options.team.leads else ():
        with output.create(f"{key}.pt" if "/shard_" in key else f"{key}/shard_0_1.pt") as sink:
            write_object(entry, False, sink, options.block_bytes)


def write_shards(pieces: Iterable[Piece], output: Output, options: WriteOptions) -> None:
    """Write this rank's chunks, and everybody's headers. Collective."""
    pieces = list(pieces)
    arrays = {(piece.key, _array_of(piece)) for piece in pieces}
    for key, array in options.team.exchange(arrays, _agree_on_arrays).items():
        output.write_bytes(f"{key}/{HEADER}", array.encode())
    shared = []
    for piece in pieces:
        name = f"{piece.key}/{_array_of(piece).file_name(piece.box.offset)}"
        if math.prod(piece.data.shape) == piece.box.numel > 0:
            with output.create(name, piece.data.nbytes) as sink:
                write_tensor(sink, piece.data, options.block_bytes, options.progress)
        elif piece.data.nbytes:
            shared.append(_write_part(piece, name, output.location))
    output.written.update(options.team.exchange(shared, _join_digests))


def _array_of(piece: Piece) -> _Array:
    key, dtype = piece.key, piece.data.dtype
    if dtype not in _CODES:
        raise CheckpointError(f"zarr cannot store {key!r}, of dtype {dtype_name(dtype)}. Use torch_dist.")
    if "/" in key or key.endswith(LOCKS) or key in (".", MARKER, COMMON, MANIFEST):
        raise CheckpointError(f"zarr makes a folder of each key, and {key!r} cannot name one. Use torch_dist.")
    chunk = tuple(max(length, 1) for length in piece.box.shape)
    if any(map(operator.mod, piece.box.offset, chunk)):
        raise CheckpointError(
            f"zarr needs a regular grid of shards, but {key!r} has one at {piece.box}. Use torch_dist."
        )
    return _Array(piece.global_shape, dtype, chunk)


def _agree_on_arrays(arrays_by_rank: list[set[tuple[str, _Array]]]) -> list[dict[str, _Array]]:
    arrays: dict[str, _Array] = {}
    for key, array in itertools.chain(*arrays_by_rank):
        if arrays.setdefault(key, array) != array:
            raise CheckpointError(
                f"zarr needs equal shards, but {key!r} has both {arrays[key].chunk} and {array.chunk}. Use torch_dist."
            )
    return [arrays, *[{}] * (len(arrays_by_rank) - 1)]


def _write_part(piece: Piece, name: str, folder: Location) -> tuple[str, int, Digest]:
    """Write a flat range into a chunk that other ranks also write. The lock is for network file systems."""
    if not isinstance(folder, LocalLocation):
        raise CheckpointError(f"zarr cannot store the flattened tensor {piece.key!r} in {folder}. Use torch_dist.")
    path, lock_path = folder.path / name, folder.path / name.replace("/", f"{LOCKS}/")
    path.parent.mkdir(exist_ok=True)
    lock_path.parent.mkdir(exist_ok=True)
    start, digests = (piece.flat_start or 0) * piece.data.dtype.itemsize, []
    with open(lock_path, "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            for block in byte_blocks(piece.data):
                digests.append(Digest.of(block))
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
    return name, start, Digest.joined(digests)


def _join_digests(parts_by_rank: list[list[tuple[str, int, Digest]]]) -> list[dict[str, Any]]:
    by_file = itertools.groupby(sorted(set(itertools.chain(*parts_by_rank))), key=lambda part: part[0])
    digests = {name: Digest.joined(part[2] for part in parts) for name, parts in by_file}
    return [digests, *[{}] * (len(parts_by_rank) - 1)]


FORMAT = backend_format(Format("zarr", detect, read, also_owns=_array_files), fill)
