"""The plan of a load: which box of which stored chunk goes where in this rank's tensors."""

import difflib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from shardbook.dist_checkpointing.fetching import Read, fetch
from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from shardbook.errors import CheckpointError, parsing, some, warn
from shardbook.formats.distributed.folder import Shards
from shardbook.geometry import Box, Shape
from shardbook.team import Team
from shardbook.tensors import BLOCK_BYTES, Mosaic, dtype_name, flat_views, is_opaque
from shardbook.tensors.cast import CastCheck, is_narrowing


def read_tensors(
    wanted: Sequence[ShardedTensor], stored: Shards, team: Team, covered: bool, thread_count: int = 1
) -> list[torch.Tensor]:
    """Fill the shards that this rank wants, in place where possible, and return their tensors. All ranks call this.

    Several ranks may want the same shard, and one of them holds its main copy. `covered` says that the main copies
    together cover each tensor, so that the other ranks need not check CRCs.
    """
    with team.together(), torch.no_grad():
        tensors = look_up(wanted, stored)
        narrowed = {each.key for each in wanted if is_narrowing(tensors[each.key].dtype, each.dtype, each.key)}
        team.from_leader(lambda: None)  # no rank changes a tensor unless all can go ahead
        results = [destination(shard) for shard in wanted]
        plans = [(shard, _plan(shard, out, tensors[shard.key])) for shard, out in zip(wanted, results, strict=True)]
        fetch(plans, team, stored.verify, covered, thread_count)
        _warn_of_spoilt_values([plan for plan in plans if plan[0].key in narrowed])
    return results


def _plan(shard: ShardedTensor, out: torch.Tensor, stored: Mosaic) -> list[Read]:
    """Intersect the box that this rank wants with the boxes that were saved. This is all there is to resharding."""
    box = shard.box
    if stored.shape != tuple(shard.global_shape):
        out.zero_()  # padding that the checkpoint does not have
    if shard.flattened_range is None:
        return stored.reads(box, out[(None,) * shard.prepend_axis_num] if shard.prepend_axis_num else out)
    # A range of a flattened shard is a few boxes, each of which fills a stretch of `out`.
    parts = flat_views(box.shape, int(shard.flattened_range.start), out)
    return [read for part, view in parts for read in stored.reads(part.shifted(box.offset), view)]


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


def look_up(wanted: Sequence[ShardedTensor], stored: Shards) -> dict[str, Mosaic]:
    """By key, as much of each stored tensor as these shards need."""
    boxes: dict[str, list[Box]] = {}
    with parsing(stored.folder, "a distributed checkpoint"):
        for shard in wanted:
            if shard.key not in stored.described:
                raise not_stored(shard.key, stored.described)
            _require_same_shape(shard, stored.described[shard.key][0])
            boxes.setdefault(shard.key, []).extend(shard.boxes)
        return {key: stored.tensor_for(key, each) for key, each in boxes.items()}


def _require_same_shape(shard: ShardedTensor, shape: Shape) -> None:
    if shape == tuple(shard.global_shape) or (shard.allow_shape_mismatch and len(shape) == len(shard.global_shape)):
        return
    raise CheckpointError(
        f"{shard.key!r} is stored with the global shape {shape}, but asked for as {tuple(shard.global_shape)}. "
        "If only padding differs, set allow_shape_mismatch=True."
    )


def _warn_of_spoilt_values(plans: list[tuple[ShardedTensor, list[Read]]]) -> None:
    """Look at the shards that were loaded into a narrower dtype than they were saved in."""
    checks: dict[tuple[str, torch.dtype], CastCheck] = {}
    for shard, reads in plans:
        check = checks.setdefault((shard.key, shard.dtype), CastCheck())
        for chunk, box, out in reads:
            for block in box.blocks(BLOCK_BYTES):
                check.add(out[block.relative_to(box).slices], functools.partial(chunk.read_box, block, sparse=True))
    for (key, dtype), check in checks.items():
        if check.overflowed:
            warn(f"{key!r} has values too large for {dtype_name(dtype)}, which overflowed. Load it in a wider dtype.")
        elif check.flushed:
            warn(f"All this rank's values of {key!r} became zero in {dtype_name(dtype)}. Load it in a wider dtype.")


def read_object(wanted: ShardedObject, stored: Mapping[str, Any]) -> Any:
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
