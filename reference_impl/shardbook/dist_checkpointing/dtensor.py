"""A DTensor already knows its place in the global tensor, so it needs no wrapping by hand."""

import sys
from typing import Any

from shardbook.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from shardbook.errors import CheckpointError
from shardbook.geometry import Box


def is_dtensor(value: Any) -> bool:
    # The module is slow to import, and a program that has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def dtensor_factory(key: str, dtensor: Any) -> tuple[ShardedTensorFactory, ShardedTensor | None]:
    """A factory that stores the local shard and gives the DTensor back, and that shard if this rank has one."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in dtensor.placements):
        raise CheckpointError(f"{key!r} holds partial sums. Redistribute it to Shard or Replicate first.")
    if dtensor.is_meta:
        raise CheckpointError(f"{key!r} is on the meta device. Give it memory first, with module.to_empty().")
    local, shard = dtensor.detach().to_local(), None
    coordinate = dtensor.device_mesh.get_coordinate()
    if coordinate is not None:
        _require_one_box(key, dtensor, coordinate)
        shape, offset = compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)
        if 0 in shape:
            offset = Box.whole(shape).offset
        replica = tuple(
            index for index, each in zip(coordinate, dtensor.placements, strict=True) if each.is_replicate()
        )
        shard = ShardedTensor(key, local, local.dtype, shape, dtensor.shape, offset, None, replica)
    return ShardedTensorFactory(key, local, lambda *_: [shard] if shard else [], lambda _: dtensor), shard


def _require_one_box(key: str, dtensor: Any, coordinate: list[int]) -> None:
    """FSDP2 over tensor parallelism interleaves its shards so that each rank's is still one block. Others may not."""
    for position, placement in enumerate(dtensor.placements):
        factor = getattr(placement, "split_factor", 1)
        for later in range(position + 1, len(coordinate)):
            if factor > 1 and getattr(dtensor.placements[later], "dim", None) == placement.dim:
                factor /= dtensor.device_mesh.size(later)
        if factor > 1:
            raise CheckpointError(
                f"Each rank holds several strips of {key!r}. Describe it with a ShardedTensorFactory."
            )


def first_holders(claims_by_rank: list[list[tuple[str, Box]]]) -> list[list[bool]]:
    """Whether each claim is the first on its shard. Ranks outside a DTensor's mesh may hold copies of it."""
    first: dict[tuple[str, Box], int] = {}
    return [[first.setdefault(claim, rank) == rank for claim in claims] for rank, claims in enumerate(claims_by_rank)]
