"""Lightning's ``.ckpt``, as one file or one for each rank, and any other ``torch.save`` file of tensors."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Arrangement, Checkpoint, Dialect, Parallel, Rank
from shardbook.errors import CheckpointError, some
from shardbook.formats import rank_files
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds
from shardbook.formats.lightning import moments
from shardbook.formats.lightning.hyper_parameters import as_hyper_parameters, model_config
from shardbook.formats.torchfile import state_dicts
from shardbook.formats.torchfile.loading import is_torch_file, torch_load
from shardbook.formats.torchfile.saving import torch_save
from shardbook.formats.writing import WriteOptions
from shardbook.objects import Objects
from shardbook.storage.location import Location
from shardbook.storage.unpickle import Placeholder, levels
from shardbook.tensors import LazyTensor

_VERSION, _OPTIMIZERS = "pytorch-lightning_version", "optimizer_states"
# Lightning ignores keys that it does not know.
_NOTES, _OBJECTS = "shardbook_notes", "sharded_objects"
# Since 1.6 Lightning resumes from the nested counters under "loops". Told that a file is older, it builds them itself.
_VERSION_WITHOUT_LOOPS = "1.5.0"


def detect(location: Location) -> Found:
    return WHOLE if location.is_file() and is_torch_file(location.file()) else NONE


def read(location: Location) -> Checkpoint:
    state = torch_load(location.file(), lazy=True)
    if not (isinstance(state, dict) and isinstance(state.get("state_dict"), dict)):
        return _read_plain(state, location)
    config = model_config(state, location)
    if rank_files.RANK_FOLDER.fullmatch(location.parent.name):
        checkpoint, run = _read_rank_files(location, config), location.parent.parent
    else:
        checkpoint, run = _assemble(_entries(state, location), state), location.parent
    details = {"writer": f"Lightning {state[_VERSION]}"} if _VERSION in state else {}
    if _NOTES in state:
        details["writer"] = "Shardbook"
    if unnamed := [name for name in checkpoint.tensors if re.match(r"optimizer\.state\.[^.]+\.#", name)]:
        details["optimizer"] = f"the weights of {len(unnamed)} moments cannot be told from their order and shapes"
    marker = run / f"{location.name.removesuffix('.ckpt').removesuffix('-EMA')}-unfinished"
    unfinished = [f"{marker} says that NeMo did not finish saving this checkpoint."] if marker.exists() else []
    return replace(
        checkpoint,
        config=config,
        step=state_dicts.recorded_step(state),
        location=location,
        details=details | checkpoint.details,
        notes=dict(json.loads(state.get(_NOTES, "{}"))),
        problems=tuple(unfinished),
        by_shardbook=_NOTES in state,
    )


def _read_plain(state: Any, location: Location) -> Checkpoint:
    if isinstance(state, Placeholder):
        raise CheckpointError(
            f"{location} holds a whole pickled {state.name!r}, which only its own code can rebuild. "
            "Save its state_dict() instead."
        )
    state = state if isinstance(state, dict) else {"tensor": state}
    # An entry with no tensor in it keeps its nesting.
    common = {
        key: value for key, value in state.items() if not _holds_weights(state_dicts.flatten({key: value}, location))
    }
    tensors, objects = state_dicts.tensors_and_objects(
        state_dicts.flatten({key: value for key, value in state.items() if key not in common}, location)
    )
    if not tensors:
        raise CheckpointError(f"{location} is a torch.save file, but holds no tensors: only {some(state)}.")
    leftover = state_dicts.with_small_tensors_read({**common, **objects})
    extra_state = {name: leftover.pop(name) for name in list(leftover) if str(name).endswith("_extra_state")}
    common = leftover | state_dicts.module_versions(state)
    step = state_dicts.recorded_step(common)
    return Checkpoint("torch", tensors, common, Objects(extra_state), step=step, location=location)


def _holds_weights(entries: Mapping[str, Any]) -> bool:
    return any(state_dicts.is_weight(name, value) for name, value in entries.items())


def _entries(state: dict[Any, Any], file: Location) -> dict[str, Any]:
    """One file's weights and moments. The moments are taken out of `state`."""
    entries = state_dicts.flatten(state["state_dict"], file)
    if isinstance(state.get(_OPTIMIZERS), list):
        weights = {name: value for name, value in entries.items() if state_dicts.is_weight(name, value)}
        state[_OPTIMIZERS], named = moments.take_out(state[_OPTIMIZERS], weights)
        entries |= named
    return entries


def _assemble(entries: Mapping[str, Any], state: dict[Any, Any]) -> Checkpoint:
    tensors, objects = state_dicts.tensors_and_objects({**entries, **state.get(_OBJECTS, {})})
    common = {key: value for key, value in state.items() if key not in ("state_dict", _NOTES, _OBJECTS)}
    common |= state_dicts.module_versions(state["state_dict"])
    common = state_dicts.with_small_tensors_read(common)
    return Checkpoint("ckpt", tensors, common, objects, arrangement=Arrangement.STATE_DICT)


def _read_rank_files(location: Location, config: dict[str, Any]) -> Checkpoint:
    """Given one rank's file, read it and the files of that name in the other ranks' folders."""
    parallel, files = rank_files.find_rank_files(location.parent.parent, location.name, config)
    states = {rank: state_dicts.load_dict(file) for rank, file in files.items()}
    first = states[Rank()]
    state_dicts.require_one_step(states.values(), location)
    chunks = {
        rank: [state_dicts.flatten(chunk, files[rank], "model.") for chunk in state_dicts.model_chunks(state)]
        or [_entries(state, files[rank])]
        for rank, state in states.items()
    }
    # Moments are split as their weights are, so they can be merged where every rank's have found their weights.
    names = [name for each in chunks.values() for name in each[0] if name.startswith(moments.PREFIX)]
    mergeable = names and not any(moments.owner(name).startswith("#") for name in names)
    if not mergeable:
        for each in chunks.values():
            each[0] = {name: value for name, value in each[0].items() if not name.startswith(moments.PREFIX)}
    checkpoint = rank_files.unmerged("ckpt", chunks, parallel)

    rest = [each for level in levels(first.get(_OPTIMIZERS)) for each in level if isinstance(each, LazyTensor)]
    if first.get(_OPTIMIZERS) and not (mergeable and parallel.pp == 1 and not any(each.ndim for each in rest)):
        lost = "only its moments are read" if mergeable else "not read"
        why = f"{lost}: each rank's state describes that rank's parameters alone"
        checkpoint = replace(checkpoint, details=checkpoint.details | {"optimizer": why}, has_unread_optimizer=True)
        del first[_OPTIMIZERS]
    first = {key: value for key, value in first.items() if not re.fullmatch(r"model\d+", str(key))}
    shared = _assemble({}, first)
    return replace(checkpoint, common=shared.common, objects=shared.objects)


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    """Write one file that Lightning loads, and resumes from if `checkpoint` has optimizer state."""
    named = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(moments.PREFIX)}
    weights = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in named}
    sharded = {name: checkpoint.objects[name] for name in checkpoint.objects if "/shard_" in name}
    entries = weights | {name: checkpoint.objects[name] for name in checkpoint.objects if name not in sharded}

    state = {key: value for key, value in checkpoint.common.items() if key != state_dicts.MODULE_VERSIONS}
    if _VERSION not in state:
        state = {"epoch": 0, **state, "global_step": checkpoint.step or 0, _VERSION: _VERSION_WITHOUT_LOOPS}
    config, merged = checkpoint.config, checkpoint.arrangement is Arrangement.RANK_FILES
    if merged and config:
        config = rank_files.with_parallel(config, Parallel())
    # Saved hyper-parameters are carried over as they are, unless they hold a NeMo config that no longer fits.
    stored = model_config(state, checkpoint.location)
    if config and config != stored and (not stored or merged or "target" in config):
        state.pop("hparams_type", None)
        state |= as_hyper_parameters(config)
    if named or state.get(_OPTIMIZERS):
        state[_OPTIMIZERS] = _optimizer_states(checkpoint, weights, named)
        state.setdefault("lr_schedulers", [])
    # A distributed checkpoint keeps the entries that are not tensors in its common state.
    state["state_dict"] = state_dicts.as_state_dict(entries | state.get("state_dict", {}), checkpoint.common)
    state |= {_NOTES: json.dumps(checkpoint.notes), **({_OBJECTS: sharded} if sharded else {})}
    destination.write_file(lambda sink: torch_save(state, sink, options.block_bytes, options.progress))


def _optimizer_states(checkpoint: Checkpoint, weights: Mapping[str, Any], named: Mapping[str, Any]) -> list[Any]:
    used = set()

    def refusal(cause: str) -> CheckpointError:
        return CheckpointError(f"Lightning could not resume from this optimizer state: {cause}. Pass --no-optimizer.")

    def fetch(name: str) -> Any:
        if name not in named:
            raise refusal(f"{name!r} is missing")
        used.add(name)
        return named[name]

    optimizer = checkpoint.common.get("optimizer")
    groups = optimizer.get("param_groups") if isinstance(optimizer, dict) else None
    if checkpoint.common.get(_OPTIMIZERS):
        states = moments.put_back(checkpoint.common[_OPTIMIZERS], fetch)
    elif groups and all(name in weights for group in groups for name in group.get("params", [None])):
        states = moments.put_back([_numbered(groups, named, checkpoint.step or 0)], fetch)
    else:
        raise refusal("the source does not say in which order and groups the optimizer holds its parameters")
    if unused := [name for name in named if name not in used]:
        raise refusal(f"no parameter of the optimizer owns {some(unused, 2)}")
    return states


def _numbered(groups: list[dict[str, Any]], named: Mapping[str, Any], step: int) -> dict[str, Any]:
    """An optimizer's state dict from groups that list their parameters by name, as those read from DeepSpeed do."""
    kinds = dict.fromkeys(name.removeprefix(moments.PREFIX).partition(".")[0] for name in named)
    state: dict[int, Any] = {}
    numbered, count = [], 0
    for group in groups:
        for number, weight in enumerate(group["params"], count):
            found = {kind: name for kind in kinds if (name := f"{moments.PREFIX}{kind}.{weight}") in named}
            if found:
                state[number] = {"step": torch.tensor(float(group.get("step", step))), **found}
        numbered.append({**group, "params": list(range(count, count + len(group["params"])))})
        count += len(group["params"])
    return {"state": state, "param_groups": numbered}


FORMAT = Format(
    "ckpt", detect, read, write, dialect=Dialect.LIGHTNING, holds=Holds.STATE | Holds.CONFIG, suffix=".ckpt"
)
