"""The one save path and the one load path that both backends use."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch

from shardbook.dist_checkpointing.context import Job
from shardbook.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from shardbook.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    StateDict,
    is_main_replica,
)
from shardbook.dist_checkpointing.reading import read_object, read_tensors
from shardbook.dist_checkpointing.snapshot import Snapshot
from shardbook.dist_checkpointing.strategies.async_utils import AsyncRequest
from shardbook.dist_checkpointing.strategies.base import AsyncSaveShardedStrategy, LoadShardedStrategy
from shardbook.errors import CheckpointError
from shardbook.formats.distributed.folder import Piece, Shards
from shardbook.formats.torchfile.saving import object_bytes
from shardbook.formats.writing import WriteOptions
from shardbook.storage.output import Output
from shardbook.team import Team
from shardbook.tensors import is_opaque, plain_values


def _require_known(strategy: object, what: str, found: object, known: object) -> None:
    if found != known:
        raise CheckpointError(f"{type(strategy).__name__} is for the {what} {known!r}, not {found!r}.")


def _require_positive(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise CheckpointError(f"{name} must be a whole number above 0, not {value!r}.")


class BuiltInSaveStrategy(AsyncSaveShardedStrategy):
    _backend: ClassVar[str]

    def __init__(self, backend: str, version: int, thread_count: int = 1, block_size: int | None = None) -> None:
        _require_known(self, "backend and version", (backend, version), (self._backend, 1))
        _require_positive(thread_count=thread_count, block_size=block_size)
        super().__init__(backend, version)
        self.thread_count, self.block_size = thread_count, block_size

    @abstractmethod
    def _write(self, pieces: list[Piece], objects: dict[str, bytes], output: Output, options: WriteOptions) -> None: ...

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> None:
        team = Team.current()
        with team.together():
            pieces, objects = _main_replicas(sharded_state_dict)
            for device in {piece.data.device for piece in pieces if getattr(piece.data, "is_cuda", False)}:  # type: ignore[union-attr]
                torch.cuda.synchronize(device)  # the writing threads do not share the caller's stream
            self._write(pieces, objects, Job.of(checkpoint_dir).output, self._options(team))

    def async_save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> AsyncRequest:
        team, output = Team.current(), Job.of(checkpoint_dir).output
        with team.together():
            options = self._options(team.for_background())
            pieces, objects = _main_replicas(sharded_state_dict)
            snapshot = Snapshot(pieces)

        def write() -> None:
            with snapshot as copies, options.team.together():
                self._write(copies, objects, output, options)

        return AsyncRequest(write, (), [])

    def _options(self, team: Team) -> WriteOptions:
        return WriteOptions(team=team, thread_count=self.thread_count, io_block_bytes=self.block_size)


def _main_replicas(sharded_state_dict: ShardedStateDict) -> tuple[list[Piece], dict[str, bytes]]:
    pieces, objects = [], {}
    for shard in nested_values(sharded_state_dict):
        if not is_main_replica(shard.replica_id):
            continue
        if isinstance(shard, ShardedObject):
            objects[shard.unique_key] = object_bytes(shard.data)
            continue
        data, flat = shard.data, shard.flattened_range
        if data is None or data.is_meta or data.layout != torch.strided or data.is_quantized:
            raise CheckpointError(
                f"{shard.key!r} cannot be saved: its data is None, or a meta, sparse or quantized tensor."
            )
        if is_opaque(data):
            data = plain_values(data, repr(shard.key))
        pieces.append(
            Piece(shard.key, tuple(shard.global_shape), shard.box, data, None if flat is None else int(flat.start))
        )
    return pieces, objects


class BuiltInLoadStrategy(LoadShardedStrategy):
    _backend: ClassVar[str]
    _reader: ClassVar[type[Shards]]

    def __init__(self, *, thread_count: int = 2, block_size: int | None = None) -> None:
        _require_positive(thread_count=thread_count, block_size=block_size)
        self.thread_count, self.block_size = thread_count, block_size

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        _require_known(self, "backend", loaded_backend, self._backend)

    def check_version_compatibility(self, loaded_version: int) -> None:
        _require_known(self, "version", loaded_version, 1)

    def _stored(self, checkpoint_dir: Path) -> Shards:
        return Job.of(checkpoint_dir).shards(self._reader)

    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Path) -> StateDict:
        team, leaves = Team.current(Job.of(checkpoint_dir).process_group), list(nested_values(sharded_state_dict))
        wanted = [leaf for leaf in leaves if isinstance(leaf, ShardedTensor)]
        with team.together():
            stored = self._stored(checkpoint_dir)
            stored.block_bytes = self.block_size
            objects = stored.objects() if len(wanted) < len(leaves) else {}
            values = {id(leaf): read_object(leaf, objects) for leaf in leaves if isinstance(leaf, ShardedObject)}
            tensors = read_tensors(wanted, stored, team, Job.of(checkpoint_dir).covered, self.thread_count)
        values.update(zip(map(id, wanted), tensors, strict=True))
        return dict_list_map_outplace(lambda leaf: values[id(leaf)], sharded_state_dict)

    def load_tensors_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        return {
            key: ShardedTensor(key, None, dtype, shape, shape, (0,) * len(shape), (1,) * len(shape))
            for key, (shape, dtype) in self._stored(checkpoint_dir).described.items()
        }

    def load_sharded_metadata(self, checkpoint_dir: Path) -> ShardedStateDict:
        names = self._stored(checkpoint_dir).objects() if self.can_handle_sharded_objects else {}
        objects: dict[str, Any] = {name: ShardedObject.empty_from_unique_key(name) for name in names}
        return self.load_tensors_metadata(checkpoint_dir) | objects
