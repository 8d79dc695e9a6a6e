"""Finish the CRC checks that reading a part of a tensor leaves open."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from shardbook.storage.record import Record

if TYPE_CHECKING:
    from shardbook.tensors.lazy import LazyTensor


def records_of(tensors: Iterable["LazyTensor"]) -> Iterator[Record]:
    """The stored byte ranges behind `tensors`, each once. A ``.distcp`` chunk has one only after its first read."""
    seen: set[int] = set()
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if id(tensor) not in seen:
            seen.add(id(tensor))
            pending += tensor.sources
            if tensor.record is not None and id(tensor.record) not in seen:
                seen.add(id(tensor.record))
                yield tensor.record


def finish_checks(tensors: Iterable["LazyTensor"]) -> None:
    """Read the rest of every record of which `tensors` have read a part, and compare its CRC."""
    for record in records_of(tensors):
        if record.touched:
            record.finish()
