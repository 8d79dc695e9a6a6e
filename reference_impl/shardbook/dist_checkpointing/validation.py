"""The checks of a collective save or load: coverage, keys, limits, and that all ranks read one checkpoint."""

import enum
import logging
from collections.abc import Iterable
from typing import Any

from shardbook import limits
from shardbook.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from shardbook.errors import ChangedError, CheckpointError, some
from shardbook.formats.distributed.folder import COMMON
from shardbook.formats.distributed.torch_dist import COMMON_OBJECT, INDEX
from shardbook.geometry import Box, Shape
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.sink import Digest
from shardbook.team import Team
from shardbook.tensors import checked_shape
from shardbook.tensors.coverage import find_flaws

logger = logging.getLogger(__name__)

_END_BYTES = 4096

#: For each key, global shape and dtype on one rank, the boxes of its main replicas.
Claims = dict[tuple[str, Shape, object], list[Box]]


class StrictHandling(enum.Enum):
    """What ``load`` does when the keys asked for are not the keys stored.

    A key that is asked for and not stored is *unexpected*. One that is stored and that no rank asks for is
    *missing*. Where an unexpected key is not an error, it is left out of the result.
    """

    #: An unexpected key is an error. The default.
    ASSUME_OK_UNEXPECTED = "assume_ok_unexpected"
    #: Log unexpected keys.
    LOG_UNEXPECTED = "log_unexpected"
    #: Log both kinds.
    LOG_ALL = "log_all"
    #: An unexpected key is an error.
    RAISE_UNEXPECTED = "raise_unexpected"
    #: Either kind is an error.
    RAISE_ALL = "raise_all"
    #: Return ``(state_dict, set(), unexpected)``.
    RETURN_UNEXPECTED = "return_unexpected"
    #: Return ``(state_dict, missing, unexpected)``.
    RETURN_ALL = "return_all"
    #: Say nothing of either.
    IGNORE_ALL = "ignore_all"


def parse_strict_flag(strict: str | StrictHandling) -> StrictHandling:
    """The member that `strict` names. It may be a member of Megatron's own enum."""
    try:
        return StrictHandling(strict.value if isinstance(strict, enum.Enum) else strict)
    except ValueError:
        choices = ", ".join(member.value for member in StrictHandling)
        raise CheckpointError(f"strict={strict!r} is not one of {choices}.") from None


def compare_keys(strict: StrictHandling, wanted: set[str], stored: set[str], team: Team) -> tuple[set[str], set[str]]:
    """The missing and the unexpected keys, logged or refused as `strict` says. Collective."""
    unexpected, missing = wanted - stored, set()
    if strict in (StrictHandling.LOG_ALL, StrictHandling.RAISE_ALL, StrictHandling.RETURN_ALL):
        missing = team.agree(wanted, lambda by_rank: stored.difference(*by_rank))
    findings = []
    if unexpected:
        findings.append(f"Unexpected keys, asked for but not in the checkpoint: {some(sorted(unexpected), 20)}.")
    if missing:
        findings.append(f"Missing keys, in the checkpoint but asked for by no rank: {some(sorted(missing), 20)}.")
    if findings and strict.value.startswith("raise"):
        raise CheckpointError(" ".join(findings))
    if findings and strict.value.startswith("log"):
        logger.warning(" ".join(findings))
    return missing, unexpected


def claims_of(shards: Iterable[ShardedTensor | ShardedObject]) -> Claims:
    """What rank 0 needs to know of this rank's shards to check that every tensor is covered."""
    claims: Claims = {}
    for shard in shards:
        dtype, boxes = (shard.dtype, shard.boxes) if isinstance(shard, ShardedTensor) else ("objects", [shard.box])
        held = claims.setdefault((shard.key, tuple(shard.global_shape), dtype), [])
        if is_main_replica(shard.replica_id):
            held += boxes
    return claims


def check_claims(claims_by_rank: list[Claims]) -> list[None]:
    """Raise unless the ranks agree on each tensor, and its main replicas cover it exactly once."""
    described: dict[str, tuple[int, Shape, object]] = {}
    held: dict[str, list[tuple[int, Any]]] = {}
    for rank, claims in enumerate(claims_by_rank):
        for (key, shape, dtype), boxes in claims.items():
            first_rank, first_shape, first_dtype = described.setdefault(key, (rank, shape, dtype))
            if shape != first_shape or dtype != first_dtype:
                raise CheckpointError(
                    f"The ranks disagree about {key!r}: it is {first_shape} of {first_dtype} on rank {first_rank}, "
                    f"but {shape} of {dtype} on rank {rank}."
                )
            held.setdefault(key, []).extend([(rank, box) for box in boxes])
    limits.enforce("The number of chunks", sum(map(len, held.values())), limits.CHUNKS)  # before any is written
    sound: set[tuple[Shape, tuple[Any, ...]]] = set()  # most tensors are cut like some other
    for key, (_, shape, _) in described.items():
        layout = (shape, tuple(held[key]))
        if layout not in sound:
            _check_cover(key, shape, held[key])
            sound.add(layout)
    return [None] * len(claims_by_rank)


def _check_cover(key: str, shape: Shape, held: list[tuple[int, Any]]) -> None:
    flaws, findings = find_flaws(shape, [box for _, box in held]), []
    if overlap := next((flaw for flaw in flaws if flaw.holders), None):
        findings.append(
            f"Overlap in {key!r}: the region {overlap.region} has a main replica on each of ranks "
            f"{some(held[index][0] for index in overlap.holders)}. If they hold different parts, give each "
            "its offset. If they are copies, give all but one a replica_id other than 0."
        )
    if gap := next((flaw for flaw in flaws if not flaw.holders), None):
        findings.append(
            f"Gap in {key!r}: no main replica holds the region {gap.region} of the global shape {shape}. "
            "Check the offsets, and that one copy of each shard has replica_id 0."
        )
    if findings:
        raise CheckpointError(" ".join(findings))


def validate_access(shards: Iterable[ShardedTensor | ShardedObject], team: Team) -> None:
    """Run `check_claims` on everybody's shards, unless they are the same as last time. Collective."""
    team.plan(claims_of(shards), check_claims)


def require_loadable(shards: Iterable[ShardedTensor | ShardedObject]) -> None:
    """Refuse to save a shard that ``load`` would refuse, or not find."""
    shapes = {}
    for shard in shards:
        if isinstance(shard, ShardedTensor):
            shapes[tuple(shard.global_shape)] = shard.key
        elif shard.unique_key == COMMON_OBJECT:
            raise CheckpointError(f"{COMMON_OBJECT!r} is where Megatron keeps the common state. Choose another key.")
    for shape, key in shapes.items():
        try:
            checked_shape(map(int, shape), repr(key))
        except CheckpointError as error:
            raise CheckpointError(f"Nothing was saved, since it could not be loaded again: {error}") from error


def require_one_version(folder: Location, team: Team) -> None:
    """Refuse if an overwrite fell between the moments at which two ranks opened `folder`. Collective."""
    if team.size == 1:
        return
    # By content, since each node may have its own copy. The ends of these files hold checksums, or a save's own id.
    digests = []
    for name in (MANIFEST, INDEX, COMMON) if isinstance(folder, LocalLocation) else ():
        if (folder / name).is_file():
            file = (folder / name).file()
            digests.append(Digest.of(file.head(_END_BYTES) + file.read_bytes(max(0, file.size - _END_BYTES))))
    team.agree((str(folder), digests), _compare_versions)


def _compare_versions(reports: list[tuple[str, list[Digest]]]) -> None:
    first: dict[str, tuple[int, list[Digest]]] = {}
    for rank, (folder, digests) in enumerate(reports):
        if digests and first.setdefault(folder, (rank, digests))[1] != digests:
            raise ChangedError(
                f"Ranks {first[folder][0]} and {rank} found different checkpoints at {folder}. "
                "It was replaced while they were opening it, or their nodes have different copies."
            )
