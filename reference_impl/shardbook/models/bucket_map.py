"""Rewrite Megatron's nameless optimizer buckets as ``fully_reshardable`` state, which any layout loads."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.geometry import Box
from shardbook.models import placement
from shardbook.models.ledger import Ledger
from shardbook.models.masters import checked
from shardbook.models.optimizer import (
    BUCKETS,
    RESHARDABLE,
    TYPE_FIELD,
    is_optimizer_state,
    made_reshardable,
    optimizer_format,
)
from shardbook.models.placement import Place
from shardbook.objects import Objects
from shardbook.tensors import LazyTensor, Mosaic, Tile

#: The common state of one DistributedOptimizer.
State = dict[str, Any]
_FOR_EXPERTS = "is_expert_parallel"


def with_named_state(checkpoint: Checkpoint, ledger: Ledger, ep: int | None = None) -> Checkpoint:
    """The checkpoint with ``dp_reshardable`` state under the names of its weights. Any other keeps its tensors.

    Reading a master weight raises unless it rounds to its weight, so a writer never commits a wrong mapping.

    Megatron chains a second optimizer for the experts if EP is above 1, and no common state suits both cases. `ep`
    chooses the case, also for state that is ``fully_reshardable`` already. The default is that of the source.
    """
    checkpoint = made_reshardable(checkpoint, ledger) if ep else checkpoint
    found = optimizer_format(checkpoint)
    if found and found.name not in (BUCKETS, RESHARDABLE):
        if ep and any(".experts." in name for name in checkpoint.tensors):
            raise _refusal(
                checkpoint, CheckpointError(f"--ep needs {BUCKETS} or {RESHARDABLE}, and it is {found.name}.")
            )
        if "TP" not in found.can_change:
            ledger.note(f"The optimizer state was kept as it is. It is {found}.")
    if not found or not (found.name == BUCKETS or (found.name == RESHARDABLE and ep)):
        return checkpoint
    try:
        if found.name == BUCKETS:
            tensors, states = _named_tensors(checkpoint), _bucket_states(checkpoint)
            ledger.note(
                f"The optimizer state was rewritten from {BUCKETS} to {RESHARDABLE}, so TP and PP may change. "
                "Each master weight rounds to its weight, which confirms the mapping."
            )
        else:
            tensors = {re.sub(r"^chained_\d+\.", "", name): each for name, each in checkpoint.tensors.items()}
            states = _chain(checkpoint)
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:
        raise _refusal(checkpoint, error) from error
    with parsing(f"The common state of {checkpoint.location}", "that of a DistributedOptimizer"):
        if any(".experts." in name for name in tensors):
            states = _regrouped(states, ep > 1) if ep else states
            has, other = ("above 1", "--ep 1") if len(states) > 1 else ("of 1", "--ep 2")
            ledger.note(f"Megatron resumes this optimizer state with an EP {has}. For any other, convert with {other}.")
        # The trainer reads the format from here, before it asks for any tensor.
        flags = {"distrib_optim_sharding_type": RESHARDABLE, "chained_optim_avoid_prefix": True}
        common = checkpoint.common | {
            "optimizer": dict(enumerate(states)) if len(states) > 1 else states[0],
            "content_metadata": (checkpoint.common.get("content_metadata") or {}) | flags,
        }
    objects = {name: each for name, each in checkpoint.objects.entries.items() if not is_optimizer_state(name)}
    return replace(checkpoint, tensors=tensors, objects=Objects(objects), common=common)


def _refusal(checkpoint: Checkpoint, cause: CheckpointError) -> CheckpointError:
    return CheckpointError(
        f"Cannot name the optimizer state of {checkpoint.location}. {cause} The run still resumes as it is, with the "
        "same TP, PP and EP, and plain --to torch_dist keeps that state too. Or leave it out with --no-optimizer."
    )


def _named_tensors(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    tensors = checkpoint.tensors
    by_weight: dict[str, dict[Box, Place]] = {}
    for place in placement.places(checkpoint):
        by_weight.setdefault(place.key, {}).setdefault(place.box, place)  # as in Megatron, the first replica counts
    named = {name: tensor for name, tensor in tensors.items() if not is_optimizer_state(name)}
    for kind in dict.fromkeys(name.rpartition(".")[2] for name in tensors if name not in named):
        for key, found in by_weight.items():
            tiles = [Tile(box, place.state(tensors, kind)) for box, place in found.items()]
            state: LazyTensor = Mosaic(tensors[key].shape, tiles[0].tensor.dtype, tiles, f"the {kind} of {key}")
            if kind == "param":
                state = checked(state, tensors[key], functools.partial(_misplaced, checkpoint, key))
            named[f"optimizer.state.{kind}.{key}"] = state
    return named


def _misplaced(checkpoint: Checkpoint, key: str) -> CheckpointError:
    return _refusal(checkpoint, placement.misplaced(checkpoint, key))


def _chain(checkpoint: Checkpoint) -> list[State]:
    """The common state of the dense weights' optimizer and, if they have their own, that of the experts'."""
    saved: Any = checkpoint.common.get("optimizer")
    states = [saved[0], saved[1]] if isinstance(saved, dict) and saved.keys() == {0, 1} else [saved]
    if not all(isinstance(state, dict) and TYPE_FIELD in state for state in states):
        raise CheckpointError(
            "Its optimizers are not the one or two that Megatron-LM and Megatron-Bridge make for Adam."
        )
    return states


def _bucket_states(checkpoint: Checkpoint) -> list[State]:
    """With buckets, every rank saves the parameter groups and the loss scale as objects. Now they are common."""
    chain, states = _chain(checkpoint), []
    for number, state in enumerate(chain):
        prefix = f"chained_{number}." * (len(chain) > 1) + "optimizer.distributed.dp_group_idx_"
        saved: dict[str, list[Any]] = {}
        for name in checkpoint.objects:
            if name.startswith(prefix) and ".per_bucket_numel" not in name:
                saved.setdefault(name.split("/")[0].rpartition(".")[2], []).append(checkpoint.objects[name])
        with parsing(f"The optimizer state of {checkpoint.location}", "that of a DistributedOptimizer"):
            # A rank that has no parameters in this optimizer counts no steps.
            counting = [each for each in saved["optimizer"] if any("step" in group for group in each["param_groups"])]
            own = {name: copies[0] for name, copies in saved.items()} | {
                "optimizer": (counting or saved["optimizer"])[0]
            }
        states.append(state | own | {TYPE_FIELD: RESHARDABLE})
    return states


def _regrouped(states: list[State], experts_apart: bool) -> list[State]:
    """Megatron looks its parameter groups up by their settings, and passes over those that it does not need."""

    def with_groups(state: Mapping[str, Any], for_experts: bool) -> State:
        groups = [group | {_FOR_EXPERTS: for_experts} for each in states for group in each["optimizer"]["param_groups"]]
        distinct = list({repr(group): group for group in groups}.values())
        return {**state, "optimizer": state["optimizer"] | {"param_groups": distinct}}

    if experts_apart == (len(states) > 1):
        return states
    return [with_groups(states[0], for_experts) for for_experts in (False, True)[: 1 + experts_apart]]
