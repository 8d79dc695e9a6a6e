"""Fill each rank's shards from the stored chunks that they overlap, checking every CRC once."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from shardbook.errors import CheckpointError, parsing, some, warn
from shardbook.formats.distributed.dcp_item import Item
from shardbook.formats.distributed.folder import Shards
from shardbook.geometry import Box
from shardbook.storage.record import Record, Run
from shardbook.storage.threads import in_threads
from shardbook.storage.unpickle import foreign_names
from shardbook.team import Team
from shardbook.tensors import LazyTensor, Mosaic, flat_views, is_opaque, records_of

#: A stored chunk, a box of it, where that goes, and whether this rank is the one to hash it.
Read = tuple[LazyTensor, Box, torch.Tensor, bool]
RecordId = tuple[str, int]


def not_stored(key: str, stored: Collection[str]) -> CheckpointError:
    alike = [name for name in stored if name.endswith("." + key) or key.endswith("." + name)]
    alike = alike or difflib.get_close_matches(key, list(stored)[:5000], n=3)
    hint = f" The closest stored keys: {some(alike, 3)}." if alike else ""
    return CheckpointError(f"{key!r} is not in the checkpoint.{hint} To skip such keys, pass strict='log_unexpected'.")


def destination(shard: ShardedTensor) -> torch.Tensor:
    """The tensor to fill: the shard's own, if it has memory that holds its values."""
    if shard.data is None or is_opaque(shard.data) or shard.data.is_meta:
        return torch.empty(shard.data_shape, dtype=shard.dtype, device="cpu")
    return shard.data.detach() if shard.data.requires_grad else shard.data


def read_tensors(
    wanted: Sequence[ShardedTensor], stored: Shards, team: Team, covered: bool, thread_count: int = 1
) -> list[torch.Tensor]:
    """Read `wanted`, in place where possible. Collective. With `covered`, replicas leave hashing to the main one."""
    with team.together(), torch.no_grad():
        with parsing(stored.folder, "a distributed checkpoint"):
            tensors = {key: _look_up(key, stored) for key in dict.fromkeys(shard.key for shard in wanted)}
        for shard in wanted:
            _require_same_shape(shard, tensors[shard.key])
        team.from_leader(lambda: None)  # no rank changes a tensor unless all can go ahead
        results = [destination(shard) for shard in wanted]
        reads: dict[LazyTensor, list[Read]] = {}  # by chunk, so that one thread has each record to itself
        for shard, result in zip(wanted, results, strict=True):
            hashes = not covered or is_main_replica(shard.replica_id)
            for chunk, box, out in _plan(shard, result, tensors[shard.key]):
                # Every rank reads all of a small chunk, so the one that wants its first element checks it.
                if not (
                    type(chunk) is Item and chunk.read_small(box, out, not covered or (hashes and not any(box.offset)))
                ):
                    reads.setdefault(chunk.innermost, []).append((chunk, box, out, hashes))
        if any(result.is_cuda for result in results):
            thread_count = 1  # another thread would have another device and stream
        sizes = [sum(read[2].nbytes for read in each) for each in reads.values()]
        in_threads(list(reads.values()), sizes, thread_count, _run)
        if stored.verify:
            _finish_checks(records_of(chunk for chunk, each in reads.items() if any(read[3] for read in each)), team)
    return results


def _look_up(key: str, stored: Shards) -> Mosaic:
    if key not in stored.described:
        raise not_stored(key, stored.described)
    return stored.tensor(key)


def _require_same_shape(shard: ShardedTensor, tensor: LazyTensor) -> None:
    if tensor.shape == tuple(shard.global_shape) or (
        shard.allow_shape_mismatch and tensor.ndim == len(shard.global_shape)
    ):
        return
    raise CheckpointError(
        f"{shard.key!r} is stored with the global shape {tensor.shape}, but asked for as {tuple(shard.global_shape)}. "
        "If only padding differs, set allow_shape_mismatch=True."
    )


def _plan(shard: ShardedTensor, result: torch.Tensor, tensor: Mosaic) -> Iterable[tuple[LazyTensor, Box, torch.Tensor]]:
    """Resharding: intersect what this rank wants with what is stored."""
    box = shard.box
    if tensor.shape != tuple(shard.global_shape):
        result.zero_()
    if shard.flattened_range is None:
        targets = [(box, result[(None,) * shard.prepend_axis_num] if shard.prepend_axis_num else result)]
    else:
        views = flat_views(box.shape, int(shard.flattened_range.start), result)
        targets = [(part.shifted(box.offset), view) for part, view in views]
    for box, target in targets:
        yield from tensor.reads(box, target)


def _run(_: int, reads_by_chunk: list[list[Read]]) -> None:
    for reads in reads_by_chunk:
        chunk = reads[0][0].innermost
        record = chunk.stored().record if isinstance(chunk, Item) else chunk.record
        assert record is not None
        record.hashing = any(read[3] for read in reads)
        for tensor, box, out, _hashes in reads:
            tensor.read_into(
                box, out, sparse=not (record.unchecked and record.hashing and _hashes_rows(record, tensor, box))
            )


def _hashes_rows(record: Record, chunk: LazyTensor, box: Box) -> bool:
    """Columns cannot be hashed apart. So the CRC picks one, and the rank that wants that one hashes whole rows."""
    return not box.shape or box.offset[-1] <= (record.crc or 0) % chunk.shape[-1] < box.end[-1]


def _finish_checks(records: Iterable[Record], team: Team) -> None:
    """Join the runs that different ranks hashed of one record, and have one of them compare its CRC."""
    mine = {(record.file.label, record.offset): record for record in records if record.crc is not None}
    open_runs = {name: record.runs() for name, record in mine.items() if record.unchecked}
    if not team.agree(bool(open_runs), any):
        return
    verified = [name for name, record in mine.items() if record.verified]
    for name, runs in team.exchange((verified, open_runs), _assign_checks).items():
        mine[name].finish(runs)


def _assign_checks(reports: list[tuple[list[RecordId], dict[RecordId, list[Run]]]]) -> list[dict[RecordId, list[Run]]]:
    verified = {name for names, _ in reports for name in names}
    assigned: list[dict[RecordId, list[Run]]] = [{} for _ in reports]
    checker: dict[RecordId, int] = {}
    for rank, (_, open_runs) in enumerate(reports):
        for name, runs in open_runs.items():
            if name not in verified:
                assigned[checker.setdefault(name, rank)].setdefault(name, []).extend(runs)
    return assigned


def read_object(wanted: ShardedObject, stored: dict[str, Any]) -> Any:
    """The stored value of one cell. `stored` holds saved objects by name."""
    name = wanted.unique_key
    if name not in stored and tuple(wanted.global_shape) == (1,) and wanted.key in stored:
        name = wanted.key  # a plain DCP item
    if name in stored:
        return stored[name].load()
    if others := [other for other in stored if other.startswith(f"{wanted.key}/")]:
        raise CheckpointError(
            f"{name!r} is not in the checkpoint, which has {some(others, 3)}. "
            "Objects cannot be resharded: on another layout, leave this one out of the request."
        )
    raise not_stored(name, stored)


def warn_of_placeholders(value: Any) -> None:
    if names := foreign_names(value):
        warn(
            f"The checkpoint holds objects of {some(names, 10)}, which came back as inert placeholders. "
            "To get the real ones, pass their classes to torch.serialization.add_safe_globals before loading."
        )
