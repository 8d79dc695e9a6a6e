"""Only rank 0's common state is saved, so say which values the other ranks lose by that."""

import argparse
import hashlib
import io
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from isal.isal_zlib import crc32

from shardbook.dist_checkpointing.contents import SCALARS, contents
from shardbook.dist_checkpointing.dict_utils import Path, dotted
from shardbook.errors import some, warn
from shardbook.formats.torchfile.saving import byte_blocks
from shardbook.team import Team
from shardbook.tensors import plain_values

#: For each leaf's dotted path, a short text that equal values share.
Summaries = dict[str, str]


def warn_of_differences(common_state: Any, team: Team) -> None:
    """Name the values that differ from rank 0's. Collective. While the ranks agree, each sends only one digest."""
    if team.size == 1:
        return
    summaries = dict(_summaries(common_state, ()))
    digest = hashlib.sha256(ascii(sorted(summaries.items())).encode()).digest()
    reporters = team.agree(digest, _one_rank_for_each_digest)
    if reporters and (keys := team.agree(summaries if team.rank in reporters else {}, _differing_keys)):
        with team.together():  # a program may have made warnings errors, on some ranks only
            warn(
                f"The common state differs between ranks, and only rank 0's is saved: {some(keys, 20)}. "
                "Wrap such a value in a ShardedTensor, a ShardedObject or a LocalNonpersistentObject, or leave it out "
                "of this check with preprocess_common_before_consistancy_check."
            )


def _summaries(value: Any, path: Path, above: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """The path and a checksum of each entry of nested dicts and lists. Any other object is a single entry."""
    entries: Iterable[tuple[Any, Any]]
    if isinstance(value, (dict, argparse.Namespace, types.SimpleNamespace)):
        entries = (value if isinstance(value, dict) else vars(value)).items()
    elif isinstance(value, (list, tuple)) and not SCALARS.issuperset(map(type, value)):
        entries = enumerate(value)
    else:
        leaves = sorted((dotted(at), _summary(leaf)) for at, leaf, is_leaf in contents(value) if is_leaf)
        yield dotted(path), str(crc32(ascii(leaves).encode()))
        return
    for key, inner in entries if id(value) not in above else ():
        yield from _summaries(inner, (*path, key), (*above, id(value)))


def _summary(value: Any) -> str:
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        crc = 0
        for block in byte_blocks(plain_values(value)):
            crc = crc32(block, crc)
        return f"{value.dtype} {tuple(value.shape)} {crc}"
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return f"{value.dtype} {value.shape} {crc32(value.tobytes())}"
    if isinstance(value, io.BytesIO):
        return str(crc32(value.getvalue()))
    if isinstance(value, (set, frozenset)):
        value = sorted(map(_summary, value))  # each process has its own order
    text = ascii(value)
    if " at 0x" in text and not isinstance(value, (str, list, tuple)):
        return getattr(value, "__qualname__", type(value).__qualname__)  # an address says nothing of the value
    return text if len(text) <= 32 else str(crc32(text.encode()))


def _one_rank_for_each_digest(digests: list[bytes]) -> set[int] | None:
    first_ranks = {digest: rank for rank, digest in reversed(list(enumerate(digests)))}
    return set(first_ranks.values()) if len(first_ranks) > 1 else None


def _differing_keys(summaries_by_rank: list[Summaries]) -> list[str]:
    """The keys whose values some rank would lose. One that only rank 0 has is saved, and so is not among them."""
    first_ranks: dict[str, int] = {}
    for rank, summaries in enumerate(summaries_by_rank):
        for key, summary in summaries.items():
            if summaries_by_rank[0].get(key) != summary:
                first_ranks.setdefault(key, rank)
    return [f"{key!r} on rank {rank}" for key, rank in sorted(first_ranks.items())]
