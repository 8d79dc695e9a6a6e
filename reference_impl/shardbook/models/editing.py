"""Take in a checkpoint that the user has held, and may have changed, so that every change reaches the output.

Some formats state one thing in two places. A reader picks one of them, and a writer may copy the other.
"""

import contextlib
import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, warn
from shardbook.formats.distributed.folder import RUN_CONFIG
from shardbook.formats.lightning.hyper_parameters import model_config
from shardbook.formats.torchfile.state_dicts import recorded_step
from shardbook.formats.yaml_config import read_yaml, yaml_bytes
from shardbook.models import keys
from shardbook.models.hf_config import for_both_versions, stated_settings
from shardbook.models.ledger import Ledger
from shardbook.models.model import carried_config
from shardbook.models.optimizer import is_optimizer_state, optimizer_format
from shardbook.models.record import Framework, read_settings, record_of
from shardbook.objects import Objects
from shardbook.storage.location import MemoryFile
from shardbook.tensors import LazyTensor


def weights_in(tensors: Mapping[str, LazyTensor]) -> keys.Tensors:
    return {name: each for name, each in tensors.items() if not is_optimizer_state(name) and "_extra_state" not in name}


def with_snapshot(checkpoint: Checkpoint) -> Checkpoint:
    """A freshly read checkpoint, with a record of how it was found."""
    return replace(checkpoint, as_opened=(dict(checkpoint.tensors), copy.deepcopy(checkpoint.config)))


def with_edits_applied(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its changes stated in every place, whether `edit` made them or they were made in place."""
    checkpoint = checkpoint.edit()  # its `common` is a new dict, so no writer copies the old file
    if (step := recorded_step(checkpoint.common)) is not None:
        checkpoint = replace(checkpoint, step=step)
    is_new = checkpoint.as_opened is not None and checkpoint.config != checkpoint.as_opened[1]
    if is_new and checkpoint.as_opened:
        _require_heeded(checkpoint, carried_config(replace(checkpoint, config=checkpoint.as_opened[1])))
    return _with_run_config(_with_hyper_parameters(checkpoint, is_new), is_new)


def _require_heeded(checkpoint: Checkpoint, old: Mapping[str, Any]) -> None:
    """Refuse a change to the Hugging Face config, which was `old`, if something else in the checkpoint outranks it."""
    new, record, overruled = carried_config(checkpoint), record_of(checkpoint), dict[str, str]()
    with contextlib.suppress(CheckpointError):  # a config that no table reads is only carried
        meant = for_both_versions(new, Ledger())
        overruled |= {name: "rope_parameters" for name, value in new.items() if old.get(name) != value != meant[name]}
        if record:
            place = 'common["args"]' if record.framework is Framework.MEGATRON_LM else "its own part of the config"
            before, after, own = stated_settings(old), stated_settings(new), read_settings(record.fields, Ledger())
            overruled |= {name: place for name in own if name in after and before.get(name) != after[name] != own[name]}
    for name, place in overruled.items():
        raise CheckpointError(f"The checkpoint also states {name} in {place}, which counts for more. Change it there.")


def _with_hyper_parameters(checkpoint: Checkpoint, has_new_config: bool) -> Checkpoint:
    """A Lightning checkpoint's config is a view of its hyper-parameters. The side that changed is followed."""
    stored = model_config(checkpoint.common, checkpoint.location) if checkpoint.format == "ckpt" else {}
    if not stored or not has_new_config:
        return replace(checkpoint, config=stored or checkpoint.config)
    if "target" in checkpoint.config:  # the writer puts NeMo's into the class that NeMo needs
        return checkpoint
    arguments = checkpoint.common["hyper_parameters"]
    arguments = arguments if isinstance(arguments, dict) else {}
    is_nested = "cfg" in arguments and "cfg" not in stored
    old = arguments["cfg"] if is_nested and isinstance(arguments["cfg"], dict) else arguments
    # A value that the config shows only as text stays the object that it was.
    values = {name: old.get(name, new) if stored.get(name) == new else new for name, new in checkpoint.config.items()}
    values = arguments | {"cfg": values} if is_nested else values
    common = {name: each for name, each in checkpoint.common.items() if name != "hparams_type"}
    return replace(checkpoint, common=common | {"hyper_parameters": values})


def _with_run_config(checkpoint: Checkpoint, has_new_config: bool) -> Checkpoint:
    """Megatron-Bridge reads its own file. Of that and the trainer's arguments, we derive one from the other."""
    artifacts, common = dict(checkpoint.artifacts), dict(checkpoint.common)
    if RUN_CONFIG in artifacts and "_target_" not in checkpoint.config and "args" in common:
        del artifacts[RUN_CONFIG]
    elif RUN_CONFIG in artifacts and has_new_config:
        sections = read_yaml(artifacts[RUN_CONFIG]) | {"model": checkpoint.config}
        artifacts[RUN_CONFIG] = MemoryFile(RUN_CONFIG, yaml_bytes(sections))
        common.pop("args", None)
    return replace(checkpoint, artifacts=artifacts, common=common)


def with_fitting_extra_state(edited: Checkpoint, ledger: Ledger) -> Checkpoint:
    """Megatron asks for Transformer Engine's extra state layer by layer. If layers came or went, give it empty ones."""
    old = {name: each for name, each in edited.objects.entries.items() if "_extra_state" in name}
    if not (old and edited.as_opened and keys.is_gpt(edited.tensors) and keys.is_gpt(edited.as_opened[0])):
        return edited
    stored = weights_in(edited.tensors)
    before, weights = keys.unstacked(weights_in(edited.as_opened[0])), keys.unstacked(stored)
    if before.keys() == weights.keys():
        return edited
    prefix = next(name for name in stored if name.endswith(keys.EMBEDDING)).removesuffix(keys.EMBEDDING)
    norms_apart = not any(".layer_norm_" in name for name in stored)
    new = keys.stacked_extra_state(weights, {}, not keys.is_stacked(stored), norms_apart)
    if not any("/shard_" in name for name in old):  # a state dict, whose loader wants no more entries than it had
        kinds = {re.sub(r"\d+", "", name) for name in old}
        new = {name: None for name in keys.unstacked_extra_state(new) if re.sub(r"\d+", "", prefix + name) in kinds}
    ledger.drop(old, "Transformer Engine's extra state for the layers as they were; it was replaced by empty state")
    others = {name: each for name, each in edited.objects.entries.items() if name not in old}
    return replace(edited, objects=Objects(others | {prefix + name: each for name, each in new.items()}))


def warn_of_stale_optimizer(edited: Checkpoint, output: Checkpoint) -> None:
    """Warn if the weights were edited, and the output still has optimizer state for the old ones."""
    is_edited = edited.as_opened and weights_in(edited.as_opened[0]) != weights_in(edited.tensors)
    if is_edited and (found := optimizer_format(output)):
        undoing = ", and resuming from its master weights would undo the edit" * found.master_weights
        warn(
            f"The weights were edited. Unless the optimizer state was too, it describes the old ones{undoing}. "
            "Leave it out with --no-optimizer."
        )
