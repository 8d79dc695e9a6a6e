"""Join state dicts in which each rank saved its own part of each tensor, as a DTensor or as PyTorch's ShardedTensor.

Both say where their part belongs, so joining takes no knowledge of the model. Their pickles are read as placeholders.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardbook import limits
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some, warn
from shardbook.formats.fsdp.placements import Cut, as_fsdp_cuts, boxes, held_strips, local_shape
from shardbook.formats.torchfile.loading import OneRanksPart, torch_load
from shardbook.formats.torchfile.state_dicts import flatten, known_to_differ
from shardbook.geometry import Box, Shape
from shardbook.storage.location import Location
from shardbook.storage.unpickle import Placeholder
from shardbook.tensors import LazyTensor, Mosaic, Tile, checked_shape

_MIXED = "Either a rank's file is missing, or the files are from different saves."


class _Part(NamedTuple):
    """One rank's part of a tensor. A ShardedTensor states its `tiles`, and a DTensor the fields after them."""

    rank: int
    shape: Shape
    dtype: torch.dtype
    tiles: Sequence[Tile] = ()
    local: LazyTensor | None = None
    coordinate: Shape = ()
    #: For each axis of the mesh, the tensor's axis that it cuts and the number of strips, or None for ``Replicate``.
    placements: tuple[tuple[int, int] | None, ...] = ()


def _fields(record: Placeholder | OneRanksPart) -> dict[str, Any]:
    """An object's attributes. A class with slots pickles them in a second dict."""
    states = record.state if isinstance(record.state, tuple) else (record.state,)
    return {name: value for state in states for name, value in (state or {}).items()}


def _plain(local: Any, what: str) -> LazyTensor:
    if not isinstance(local, LazyTensor):
        raise CheckpointError(
            f"The shards of {what} are not ordinary tensors. They may be quantized, or sharded once more. "
            "Save with torch.distributed.checkpoint, or gather a full state dict."
        )
    return local


def _placement(placement: Placeholder, ndim: int, what: str) -> tuple[int, int] | None:
    if placement.qualname == "Replicate":
        return None
    if placement.qualname not in ("Shard", "_StridedShard"):
        raise CheckpointError(
            f"{what} has the placement {placement.qualname}, so its values are not simply pieces of the whole. "
            "Redistribute it to Shard or Replicate before saving."
        )
    fields = _fields(placement)
    return range(ndim)[fields["dim"]], checked_shape([fields.get("split_factor", 1)], what)[0]


def _of_dtensor(saved: OneRanksPart, rank: int, what: str) -> _Part:
    _, dtype, size, *_ = saved.arguments
    fields, shape = _fields(saved), checked_shape(size, what)
    spec = _fields(fields["_spec"])
    if any(sorted(each.args[1]) != list(each.args[1]) for each in spec.get("shard_order") or ()):
        raise CheckpointError(f"{what} has a shard_order of its own, which is not supported.")
    placements = tuple(_placement(each, len(shape), what) for each in spec["placements"])
    limits.enforce(
        f"The split factor of {what}", math.prod(max(each[1], 1) for each in placements if each), limits.RANKS
    )
    if (coordinate := _fields(spec["mesh"])["_coordinate_on_dim"]) is None:  # this rank is outside the mesh
        return _Part(rank, shape, dtype)
    local = _plain(fields["_local_tensor"], what)
    return _Part(rank, shape, dtype, (), local, checked_shape(coordinate, what), placements)


def _of_sharded_tensor(saved: OneRanksPart, rank: int, what: str) -> _Part:
    shards, metadata, *_ = saved.state
    tiles = []
    for shard in map(_fields, shards):
        place = _fields(shard["metadata"])
        box = Box(checked_shape(place["shard_offsets"], what), checked_shape(place["shard_sizes"], what))
        tiles.append(Tile(box, _plain(shard["tensor"], what)))
    fields = _fields(metadata)
    return _Part(rank, checked_shape(fields["size"], what), fields["tensor_properties"].state[0], tiles)


def _entries(file: Location, rank: int) -> dict[str, Any]:
    state = torch_load(file.file(), lazy=True, of_one_rank=True)
    if not isinstance(state, dict):
        raise DamagedCheckpointError(f"{file} should hold a state dict, but holds a {type(state).__name__}.")
    entries = flatten(state, file)
    for name, value in entries.items():
        if name.endswith("_flat_param"):
            raise CheckpointError(
                f"{file} is FSDP1's LOCAL_STATE_DICT: {name!r} holds many weights end to end, and the file does not "
                "say which. Load it with FSDP on as many ranks, and save a SHARDED_STATE_DICT or a FULL_STATE_DICT."
            )
        if isinstance(value, OneRanksPart):
            what = f"{name!r} in {file}"
            with parsing(what, f"a {value.kind} that Shardbook knows"):
                entries[name] = (_of_dtensor if value.kind == "DTensor" else _of_sharded_tensor)(value, rank, what)
    return entries


def _with_tiles(parts: Sequence[_Part], what: str) -> list[_Part]:
    """The parts that hold something, each with its tiles.

    The mesh is as large as the ranks' coordinates say, since each version of PyTorch pickles its shape differently.
    """
    placed = [part for part in parts if part.local is not None]
    if not placed:
        return [part for part in parts if part.tiles]
    if len({part.placements for part in placed}) > 1:
        raise DamagedCheckpointError(
            f"The ranks disagree on how {what} is sharded: their files are from different saves."
        )
    mesh = [max(along) + 1 for along in zip(*(part.coordinate for part in placed), strict=True)]

    def cuts(part: _Part) -> list[Cut]:
        axes = zip(part.placements, mesh, part.coordinate, strict=True)
        return [Cut(cut[0], size, index, cut[1]) for cut, size, index in axes if cut]

    for order in (tuple, as_fsdp_cuts):
        held = [(part, part.local, held_strips(part.shape, order(cuts(part)))) for part in placed if part.local]
        # PyTorch gives an empty part no particular shape.
        wrong = [(part, local, strips) for part, local, strips in held if not _fits(local, local_shape(strips))]
        if not wrong:
            return [
                part._replace(tiles=[Tile(box, local.window(own)) for box, own in boxes(strips) if box.numel])
                for part, local, strips in held
            ]
    part, local, strips = wrong[0]
    raise DamagedCheckpointError(
        f"Rank {part.rank} holds {local.shape} of {what}, but on a mesh of {mesh} ranks its part of {part.shape} "
        f"would be {local_shape(strips)}. {_MIXED}"
    )


def _fits(local: LazyTensor, shape: Shape) -> bool:
    return local.shape == shape or (0 in shape and not local.numel)


class _Joiner:
    """Makes one tensor of the ranks' parts, and notes which of their copies differ."""

    def __init__(self, source: Location) -> None:
        self._source = source
        self._tied: dict[tuple[Any, ...], LazyTensor] = {}
        self.unequal_replicas: list[str] = []
        self.unequal_buffers: list[str] = []

    def joined(self, name: str, values: Sequence[Any]) -> Any:
        what, first = f"{name!r} in {self._source}", values[0]
        if not any(isinstance(each, _Part | LazyTensor) for each in values):
            return first
        kinds = {
            (isinstance(each, _Part), getattr(each, "shape", None), getattr(each, "dtype", None)) for each in values
        }
        if len(kinds) > 1:
            raise DamagedCheckpointError(
                f"The ranks disagree on the shape or dtype of {what}. Either their files are from different saves, "
                "or it was split by hand, and nothing says how."
            )
        if isinstance(first, _Part):
            return self._mosaic(name, _with_tiles(values, what), first, what)
        if any(known_to_differ(first, each, read=True) for each in values[1:]):
            self.unequal_buffers.append(name)
        return first

    def _mosaic(self, name: str, parts: Sequence[_Part], whole: _Part, what: str) -> LazyTensor:
        tiles: dict[Box, LazyTensor] = {}
        by_rank: dict[int, list[Box]] = {}
        replicas: dict[tuple[Box, ...], _Part] = {}
        for part in parts:
            first = replicas.setdefault(tuple(tile.box for tile in part.tiles), part)
            if first is part:
                by_rank[part.rank] = [tile.box for tile in part.tiles]
                tiles.update(part.tiles)
            elif name not in self.unequal_replicas and any(map(_differ, _stored(first), _stored(part))):
                self.unequal_replicas.append(name)
        stored = [each for part in replicas.values() for each in _stored(part)]
        for record in (each.record for each in stored if each.record):
            record.name = name
        try:
            mosaic = Mosaic(whole.shape, whole.dtype, map(Tile, tiles, tiles.values()), what)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{error} {_MIXED}") from error
        vars(mosaic)["boxes_by_rank"] = by_rank
        # The loader returns tied tensors as one object, and so do we.
        return self._tied.setdefault((whole.shape, *tiles, *stored), mosaic) if stored else mosaic


def _stored(part: _Part) -> list[LazyTensor]:
    return [tile.tensor for tile in part.tiles] if part.local is None else [part.local]


def _differ(first: LazyTensor, second: LazyTensor) -> bool:
    return known_to_differ(first, second, read=True)


def join(files: Mapping[int, Location], source: Location) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The flat state dict that the ranks' `files` hold between them, and what is wrong with it."""
    by_name: dict[str, list[Any]] = {}
    for rank, file in sorted(files.items()):
        for name, value in _entries(file, rank).items():  # the stages of a pipeline have different names
            by_name.setdefault(name, []).append(value)
    joiner = _Joiner(source)
    entries = {name: joiner.joined(name, values) for name, values in by_name.items()}
    if joiner.unequal_buffers:  # as the running statistics of a batch norm do, in a sound save
        warn(
            f"The ranks of {source} hold different values of {some(joiner.unequal_buffers)}. The first rank's are used."
        )
    problem = f"The ranks' replicas of {some(joiner.unequal_replicas)} differ. The first rank's are used."
    return entries, (problem,) * bool(joiner.unequal_replicas)
