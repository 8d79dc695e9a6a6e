"""Where the padding is in Megatron's optimizer buckets, which it saves as uninitialised memory.

A bucket is a row of parameters, each starting at a multiple of 64, cut into equal shares for the data-parallel ranks.
Megatron saves each piece of a parameter, and each gap, as a chunk of its own. So a chunk that starts anywhere else than
at a multiple of 64 or at the start of a share is a gap.
"""

import functools
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, parsing
from shardbook.geometry import Box

ALIGNMENT = 64
BUCKET = re.compile(r"(?P<group>.*)\.gbuf_idx_(?P<buffer>\d+)\.dtype_(?P<dtypes>.*)\.bucket_idx_(?P<bucket>\d+)\.\w+")


class Padding(NamedTuple):
    """The chunks of a tensor that are padding, and those that may hold some."""

    certain: Collection[Box] = ()
    possible: Collection[Box] = ()
    #: Where the last parameter ends, or 0 if that is not recorded.
    unpadded_length: int = 0

    def never_in(self, box: Box) -> slice:
        """Elements of `box` that are not padding however the bucket is cut: no gap includes a multiple of 64."""
        start = box.offset[0]
        return slice(-start % ALIGNMENT, max(0, self.unpadded_length - start), ALIGNMENT)


def bucket_padding(checkpoint: Checkpoint) -> dict[str, Padding]:
    """The padding of each tensor that is a bucket, by name. No tensor is read."""
    load = functools.cache(checkpoint.objects.__getitem__)

    def recorded(what: str, bucket: re.Match[str]) -> int:
        with parsing(what, "a list of bucket sizes"):
            by_dtypes = load(f"{bucket['group']}.{what}/shard_0_1")[int(bucket["buffer"])]
            sizes = {str(dtypes): each for dtypes, each in by_dtypes.items()}[bucket["dtypes"]]
            return int(sizes[int(bucket["bucket"])])

    may_be_joined = not checkpoint.has_rank_chunks  # zarr has one chunk for each share, and a conversion joins chunks
    found = {}
    for name, tensor in checkpoint.tensors.items():
        if tensor.ndim == 1 and (bucket := BUCKET.fullmatch(name)):
            try:
                padded, unpadded = recorded("per_bucket_numel", bucket), recorded("per_bucket_numel_unpadded", bucket)
                found[name] = _padding(sorted(tensor.boxes), padded, unpadded, may_be_joined)
            except CheckpointError:
                found[name] = Padding(possible=set(tensor.boxes))
    return found


def _padding(chunks: list[Box], padded_length: int, unpadded_length: int, may_be_joined: bool) -> Padding:
    starts = {chunk.offset[0] for chunk in chunks}

    def may_start_a_share(index: int) -> bool:
        # The number of ranks is not recorded, but the size of a share divides both, and every share starts a chunk.
        step = math.gcd(index, padded_length)
        return all(each in starts for each in range(0, unpadded_length, step))

    unknown = Padding((), set(chunks), unpadded_length)
    certain: set[Box] = set()
    possible: set[Box] = set()
    previous = None
    for chunk in chunks:
        start, stop = chunk.offset[0], chunk.offset[0] + chunk.numel
        room = -start % ALIGNMENT
        if start >= unpadded_length:
            certain.add(chunk)
        elif chunk.numel == room or (chunk.numel < room and may_start_a_share(stop)):
            # At the start of a share, this could also be the end of the parameter that the share before began.
            (possible if may_start_a_share(start) and previous not in certain else certain).add(chunk)
        elif room and not may_start_a_share(start):
            return unknown  # its parameters are not aligned
        previous = chunk
    return unknown if may_be_joined and not certain else Padding(certain, possible, unpadded_length)
