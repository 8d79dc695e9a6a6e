"""Carry out the reads of a load, and share the work on CRCs between the ranks so that each byte is hashed once."""

from collections.abc import Iterable, Sequence

import torch

from shardbook.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from shardbook.formats.distributed.dcp_item import Item
from shardbook.geometry import Box
from shardbook.storage.record import HashedRange, Record
from shardbook.storage.threads import in_threads
from shardbook.team import Team
from shardbook.tensors import LazyTensor, records_of

#: A stored chunk, a box of it, and the tensor to fill with that box.
Read = tuple[LazyTensor, Box, torch.Tensor]
#: What a rank has hashed of each record, by the record's file and offset.
_Ranges = dict[tuple[str, int], list[HashedRange]]


def fetch(
    plans: Sequence[tuple[ShardedTensor, list[Read]]], team: Team, verify: bool, covered: bool, thread_count: int
) -> None:
    """Do each shard's reads. Collective. With `covered`, a replica leaves the hashing to the main one."""
    by_chunk: dict[LazyTensor, list[Read]] = {}  # so that one thread has each record to itself
    hashed: set[LazyTensor] = set()
    for shard, reads in plans:
        hashes = not covered or is_main_replica(shard.replica_id)
        for chunk, box, out in reads:
            # Every rank reads all of a small chunk, so the one that wants its first element checks it.
            if type(chunk) is Item and chunk.read_small(box, out, not covered or (hashes and not any(box.offset))):
                continue
            by_chunk.setdefault(chunk.innermost, []).append((chunk, box, out))
            if hashes:
                hashed.add(chunk.innermost)
            if out.is_cuda:
                thread_count = 1  # another thread would have another device and stream

    def read_chunks(_: int, chunks: list[LazyTensor]) -> None:
        for chunk in chunks:
            record = chunk.stored().record if isinstance(chunk, Item) else chunk.record
            assert record is not None
            record.hashing = chunk in hashed
            for view, box, out in by_chunk[chunk]:
                view.read_into(box, out, sparse=not _hashes_rows(record, view, box))

    sizes = [sum(out.nbytes for _, _, out in reads) for reads in by_chunk.values()]
    in_threads(list(by_chunk), sizes, thread_count, read_chunks)
    if verify:
        _finish_checks(records_of(chunk for chunk in by_chunk if chunk in hashed), team)


def _hashes_rows(record: Record, chunk: LazyTensor, box: Box) -> bool:
    """Whether this rank hashes the whole rows that `box` takes some columns of.

    A CRC needs consecutive bytes, so of the ranks that share a row, one must hash all of it. The stored CRC serves as
    a random number that picks a column, and so spreads that work evenly with no message between the ranks.
    """
    if not (record.unchecked and record.hashing):
        return False
    return not box.shape or box.offset[-1] <= (record.crc or 0) % chunk.shape[-1] < box.end[-1]


def _finish_checks(records: Iterable[Record], team: Team) -> None:
    """Where several ranks each hashed a part of a record, have one of them join the parts and compare its CRC."""
    mine = {(record.file.label, record.offset): record for record in records if record.crc is not None}
    unfinished = {name: record.hashed_ranges() for name, record in mine.items() if record.unchecked}
    if team.agree(bool(unfinished), any):
        for name, ranges in team.exchange((mine.keys() - unfinished, unfinished), _assign_checks).items():
            mine[name].finish(ranges)


def _assign_checks(reports: list[tuple[set[tuple[str, int]], _Ranges]]) -> list[_Ranges]:
    """Give everybody's ranges of a record to the first rank that read it, unless some rank has checked all of it."""
    verified = {name for names, _ in reports for name in names}
    assigned: list[_Ranges] = [{} for _ in reports]
    checker: dict[tuple[str, int], int] = {}
    for rank, (_, unfinished) in enumerate(reports):
        for name, ranges in unfinished.items():
            if name not in verified:
                assigned[checker.setdefault(name, rank)].setdefault(name, []).extend(ranges)
    return assigned
