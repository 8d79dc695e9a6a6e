"""Megatron's torch_dist backend, and the plain PyTorch distributed checkpoint (DCP) that it is built on."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from shardbook import limits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats.distributed import chunk_table, dcp_metadata
from shardbook.formats.distributed.dcp_item import Framings, Item
from shardbook.formats.distributed.dcp_metadata import Chunk, Chunks, Span
from shardbook.formats.distributed.folder import (
    COMMON,
    Piece,
    Shards,
    as_common_state,
    backend_format,
    chunk_boxes,
    fill_extras,
    fill_shared,
    read_config,
    recorded_backend,
    without_marker,
)
from shardbook.formats.format import NONE, WHOLE, Format, Found, read_metadata
from shardbook.formats.torchfile.loading import saved_object
from shardbook.formats.torchfile.saving import write_archive, write_object
from shardbook.formats.writing import WriteOptions
from shardbook.geometry import Box, Shape, flat_range_boxes
from shardbook.objects import SavedObject
from shardbook.storage.location import File, Location, MemoryFile
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.sink import Sink
from shardbook.storage.threads import in_threads
from shardbook.tensors import Computed, LazyTensor, Mosaic, Tile, flat_views
from shardbook.tensors.tiling import Tiling

INDEX = ".metadata"
_RANK_FILE = re.compile(r"__(\d+)(\.metadata|_\d+\.distcp)")
#: Where Megatron keeps the common state from 0.19 on.
COMMON_OBJECT = "common_state/shard_0_1"
#: With no more chunks than this for each box that a rank wants, listing them all costs less than searching.
_FEW_CHUNKS = 16


def detect(location: Location) -> Found:
    if not location.is_dir():
        return NONE
    if backend := recorded_backend(location):
        return NONE if backend == "zarr" else WHOLE  # an unknown backend is refused when it is read
    if (location / COMMON).is_file():  # Megatron's, whose marker is missing, or is there and corrupt
        return without_marker(location) if backend is None else WHOLE
    if index_names(location):  # plain DCP has no marker
        return WHOLE
    return without_marker(location) if any(name.endswith(".distcp") for name in location.names()) else NONE


def index_names(folder: Location) -> list[str]:
    """``.metadata`` or, from a save without collectives, each rank's own. Empty if any is missing."""
    if (folder / INDEX).is_file():
        return [INDEX]
    names = set(folder.names() if folder.is_dir() else ())
    ranks = {int(match[1]) for match in map(_RANK_FILE.fullmatch, names) if match}
    indexes = [f"__{rank}{INDEX}" for rank in range(len(ranks))]
    return indexes if names.issuperset(indexes) else []


def index_bytes(manifest: Manifest, folder: Location, name: str = INDEX) -> bytes:
    return read_metadata(manifest, folder, name, limits.PICKLE_BYTES).data


def read(location: Location) -> Checkpoint:
    shards = TorchDistShards(location, for_tools=True)
    problems = tuple(f"{location / INDEX} names {name}, which was not run." for name in shards.metadata.foreign)
    details = {"writer": shards.writer()}
    if shards.metadata.repeated:
        details["repeated"] = f"several ranks saved {some(shards.metadata.repeated)}; the first rank's copy is read"
    if flattened := len(shards.metadata.unflattened_shapes):
        details["flattened"] = f"{flattened} tensors, which Megatron Core 0.19 returns in the wrong shape"
    return shards.checkpoint("torch_dist" if shards.is_megatron else "dcp", details, problems)


class _Chunked(Mosaic):
    """A tensor whose tiles are chunks in ``.distcp`` files."""

    @property
    def boxes_by_rank(self) -> dict[int, list[Box]]:
        """What each rank wrote, going by the names of the data files."""
        boxes: dict[int, list[Box]] = {}
        for box, tensor in self.tiles:
            item = tensor.innermost
            if not isinstance(item, Item) or not (rank := re.search(r"__(\d+)_\d+\.distcp$", item.file.label)):
                return {}
            boxes.setdefault(int(rank[1]), []).append(box)
        return dict(sorted(boxes.items()))


class _Excerpt(Mosaic):
    """A tensor of which only some tiles are known. It can be read where `Tiling.covers` says so."""

    def __init__(self, dtype: torch.dtype, tiling: Tiling, tiles: list[Tile]) -> None:
        self.shape, self.dtype, self._tiling, self.tiles = tiling.shape, dtype, tiling, tiles
        self.sources = [tile.tensor for tile in tiles]


class _OpenedOnDemand(Mapping[str, SavedObject]):
    """Objects by name. Every rank may have saved one, and a rank that loads its own should not open all their files."""

    def __init__(self, names: Iterable[str], open_object: Callable[[str], SavedObject]) -> None:
        self._names, self._open = {name: name for name in names}, open_object

    def __getitem__(self, name: str) -> SavedObject:
        return self._open(self._names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class TorchDistShards(Shards):
    """The tensors and objects that a folder's index lists."""

    def __init__(self, folder: Location, verify: bool = True, for_tools: bool = False) -> None:
        super().__init__(folder, verify, for_tools)
        self._files: dict[str, File] = {}
        self._framings: Framings = {}
        self._label = str(folder)
        config = read_config(folder)
        self.is_megatron = config is not None
        if config and config.sharded_backend != "torch_dist":
            raise CheckpointError(f"{folder} has the backend {config.sharded_backend!r}; expected torch_dist or zarr.")
        # From 0.19 on Megatron has no common.pt, so only the index tells its unfinished saves from plain DCP.
        if not config and (detect(folder) != WHOLE or self._has_megatron_traces()):
            raise DamagedCheckpointError(without_marker(folder).reason)

    def _has_megatron_traces(self) -> bool:
        return "mcore_data" in self.metadata.attributes or COMMON_OBJECT in self.metadata.objects

    @cached_property
    def metadata(self) -> dcp_metadata.Metadata:
        names = index_names(self.folder) or [INDEX]
        # The tools judge the pickle, which PyTorch reads. Only the manifest shows that the table still agrees with it.
        has_table = not self.for_tools and names == [INDEX] and (self.folder / MANIFEST).is_file()
        if has_table and (table := chunk_table.decode((self.folder / INDEX).file())):
            return table
        indexes = [dcp_metadata.decode(index_bytes(self.manifest, self.folder, n), self.folder / n) for n in names]
        return indexes[0] if len(indexes) == 1 else dcp_metadata.merged(indexes, self.folder)

    def writer(self) -> str:
        if self.written_by_shardbook:
            return "Shardbook"
        if not self.is_megatron:
            return "PyTorch DCP"
        if COMMON_OBJECT in self.metadata.objects:
            return "Megatron Core 0.19 or later"
        if "all_local_plans" in self.metadata.attributes:
            return "Megatron Core after 0.8 and before 0.19"
        return "Megatron Core 0.8 era" if "mcore_data" in self.metadata.attributes else "unknown"

    @cached_property
    def described(self) -> Mapping[str, tuple[Shape, torch.dtype]]:
        logical = self.metadata.unflattened_shapes
        return {key: (logical.get(key, shape), dtype) for key, (shape, dtype, _) in self.metadata.tensors.items()}

    def _file(self, span: Span, key: str) -> File:
        name, offset, length = span
        if name not in self._files:
            if not (self.folder / name).exists():
                raise DamagedCheckpointError(
                    f"{self.folder / name} is missing; it holds part of {key!r}. "
                    "If each node kept its own shards, collect them with `shardbook join`."
                )
            self._files[name] = self._data_file(name)
        file = self._files[name]
        if operator.index(offset) < 0 or not 0 <= operator.index(length) <= file.size - offset:
            file.require(offset, length, f"part of {key!r}")
        return file

    def _tiles(self, key: str, dtype: torch.dtype, chunks: Chunks) -> list[Tile]:
        tiles = []
        for box, span in chunks:
            item: LazyTensor
            try:
                item = Item(key, box.shape, dtype, self._file(span, key), span[1], span[2], self._framings, self.verify)
            except DamagedCheckpointError as error:
                item = Computed(box.shape, dtype, self._lose(error))
            tiles.append(Tile(box, item))
        return tiles

    def tensor(self, key: str) -> Mosaic:
        """Piece a tensor together from the chunks that the index lists. No data is read."""
        shape, dtype, chunks = self.metadata.tensors[key]
        tiles = self._tiles(key, dtype, chunks)
        try:
            stored = _Chunked(shape, dtype, tiles, f"{key!r} in {self._label}")
        except DamagedCheckpointError as error:  # `verify` goes on to the other tensors
            return Mosaic(shape, dtype, [Tile(Box.whole(shape), Computed(shape, dtype, self._lose(error)))])
        logical = self.metadata.unflattened_shapes.get(key)
        return stored if logical is None else _unflattened(stored, logical, key)

    def tensor_for(self, key: str, wanted: Sequence[Box]) -> Mosaic:
        """Look only at the chunks that meet `wanted`. A gap or an overlap is found by the ranks that it concerns."""
        shape, dtype, chunks = self.metadata.tensors[key]
        if shape and len(chunks) > _FEW_CHUNKS * len(wanted) and key not in self.metadata.unflattened_shapes:
            near = chunk_table.meeting(chunks, wanted)
            tiling = Tiling.of(shape, tuple(box for box, _ in near))
            if all(map(tiling.covers, wanted)):
                return _Excerpt(dtype, tiling, self._tiles(key, dtype, near))
        return self.tensor(key)  # which also says what is wrong, if anything is

    def _object(self, key: str) -> SavedObject:
        span = self.metadata.objects[key]
        try:
            file = self._file(span, key)
        except DamagedCheckpointError as error:
            return SavedObject(MemoryFile(span[0], b""), self._lose(error))
        part = file.part(*span[1:], f"{file.label} ({key!r})")
        return saved_object(part, self.is_megatron and _is_sharded_name(key), self.has_lazy_state)

    def objects(self) -> Mapping[str, SavedObject]:
        return _OpenedOnDemand((key for key in self.metadata.objects if key != COMMON_OBJECT), self._object)

    def common(self) -> tuple[dict[Any, Any], File | None]:
        if not self.is_megatron:
            return {}, None
        if (self.folder / COMMON).exists() or COMMON_OBJECT not in self.metadata.objects:
            return super().common()
        saved = self._object(COMMON_OBJECT)
        return as_common_state(saved.load(), saved.file), None


def _is_sharded_name(key: str) -> bool:
    """Megatron wraps these objects in a list. Plain DCP's, under other names, are bare."""
    return "/shard_" in key


def _unflattened(stored: Mosaic, shape: Shape, key: str) -> Mosaic:
    """Undo Megatron's layout for flattened tensors: a grid of shards, with each shard flat along a last axis."""
    *grid, flat_length = stored.shape
    shard = tuple(length // max(cells, 1) for length, cells in zip(shape, grid, strict=True))
    if math.prod(shard) != flat_length or math.prod(shape) != stored.numel:
        raise DamagedCheckpointError(f"{key!r} is stored as {stored.shape}, which cannot unflatten to {shape}.")
    tiles = []
    for (offset, size), item in stored.tiles:
        corner, done = tuple(map(operator.mul, offset, shard)), 0
        for box in flat_range_boxes(shard, offset[-1], offset[-1] + size[-1]):
            tiles.append(
                Tile(box.shifted(corner), item.reshape(size[-1:]).narrow(0, done, box.numel).reshape(box.shape))
            )
            done += box.numel
    return _Chunked(shape, stored.dtype, tiles, repr(key))


def fill(checkpoint: Checkpoint, output: Output, options: WriteOptions, plain: bool = False) -> None:
    """Write `checkpoint` into `output`. Collective. `plain` DCP has no common state, and no marker but its index."""
    if not plain:
        fill_shared(checkpoint, output, "torch_dist", options)
    elif options.team.leads:
        fill_extras(checkpoint, output)
    tensors = options.team.share(list(checkpoint.tensors.items()), lambda named: named[1].nbytes)
    pieces = [
        Piece(key, tensor.shape, box, tensor.window(box)) for key, tensor in tensors for box in chunk_boxes(tensor)
    ]
    objects = checkpoint.objects.entries if options.team.leads else {}
    writers = {
        key: partial(write_object, entry, _is_sharded_name(key), block_bytes=options.block_bytes)
        for key, entry in objects.items()
    }
    write_shards(pieces, writers, output, options, index_is_marker=plain)


#: An object's file, or a function that streams it.
_Object = bytes | Callable[[Sink], None]
_Job = Piece | tuple[str, _Object]
#: A written item: its key and span and, for a chunk, the tensor's shape and dtype and the chunk's box.
Written = tuple[str, Span, tuple[Shape, torch.dtype, Box] | None]


def write_shards(
    pieces: Iterable[Piece],
    objects: Mapping[str, _Object],
    output: Output,
    options: WriteOptions,
    index_is_marker: bool = False,
) -> None:
    """Append this rank's chunks to its data files, and then have rank 0 write where every chunk is. Collective."""

    def size(job: _Job) -> int:
        return job.data.nbytes if isinstance(job, Piece) else len(job[1]) if isinstance(job[1], bytes) else 0

    def write_file(number: int, jobs: list[_Job]) -> list[Written]:
        name = f"__{options.team.rank}_{number}.distcp"
        written: list[Written] = []
        block_bytes = options.block_bytes
        with output.create(name, sum(map(size, jobs))) as sink:
            sink.block_bytes = options.io_block_bytes or sink.block_bytes
            for job in jobs:
                start, chunk = sink.position, None
                if isinstance(job, Piece):
                    write_archive(sink, job.data, job.box.shape, block_bytes, options.progress)
                    chunk = (job.global_shape, job.data.dtype, job.box)
                elif isinstance(job[1], bytes):
                    sink.write(job[1])
                else:
                    job[1](sink)
                written.append((job[0], (name, start, sink.position - start), chunk))
        return written

    jobs: list[_Job] = [*_in_boxes(pieces), *objects.items()]
    files = in_threads(jobs, list(map(size, jobs)), options.thread_count, write_file)
    index = options.team.plan([item for file in files for item in file], build_index)
    if index is not None:
        (output.write_marker if index_is_marker else output.write_bytes)(INDEX, index)


def _in_boxes(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Store a flat range as the boxes it covers, so that every loader sees the tensor's logical shape."""
    for piece in pieces:
        if 0 in piece.global_shape:  # no rank has any of it, but it must be listed
            yield piece._replace(flat_start=None)
        elif piece.flat_start is None:
            if 0 not in piece.box.shape:
                yield piece
        else:
            assert isinstance(piece.data, torch.Tensor)
            for box, data in flat_views(piece.box.shape, piece.flat_start, piece.data):
                yield Piece(piece.key, piece.global_shape, box.shifted(piece.box.offset), data)


def build_index(written_by_rank: list[list[Written]]) -> list[bytes | None]:
    """From what each rank wrote, the ``.metadata`` file for rank 0 to write, and None for each other rank."""
    tensors: dict[str, tuple[Shape, torch.dtype, list[Chunk]]] = {}
    objects: dict[str, Span] = {}
    seen = set()
    for written in written_by_rank:
        for key, span, chunk in written:
            if chunk is None:
                objects.setdefault(key, span)
                continue
            shape, dtype, box = chunk
            if (key, box.offset) not in seen:
                seen.add((key, box.offset))
                tensors.setdefault(key, (shape, dtype, []))[2].append((box, span))
    if clash := tensors.keys() & objects.keys():
        raise CheckpointError(f"{min(clash)!r} names both a tensor and an object.")
    limits.enforce("The number of chunks to save", len(seen) + len(objects), limits.CHUNKS)
    index = dcp_metadata.encode(tensors, objects) + chunk_table.encode(tensors, objects)
    limits.enforce("The size of the index to save", len(index), limits.PICKLE_BYTES)
    return [index, *[None] * (len(written_by_rank) - 1)]


_FILES = (r"(__\d+)?\.metadata", r".*\d_\d+\.distcp")
FORMAT = backend_format(Format("torch_dist", detect, read, owns=_FILES, pieces=(r".*\.distcp",)), fill)
