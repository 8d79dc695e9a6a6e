"""Master weights: a mixed-precision optimizer's float32 copy of the weights, which rounds to them in a sound save."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats.distributed.folder import RUN_CONFIG
from shardbook.formats.yaml_config import read_yaml
from shardbook.geometry import Box
from shardbook.models.optimizer import is_optimizer_state
from shardbook.models.record import record_of
from shardbook.tensors import Computed, LazyTensor, finish_checks

_MASTER = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?:fp32_param|param)\.(.+)")
_WRAPPERS = re.compile(r"^(?:(?:model|module)\.)*")


def rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether `weight` is `master` rounded to the dtype of training, even if it was cast to another since."""
    for trained in dict.fromkeys((weight.dtype, torch.bfloat16, torch.float16)):
        rounded = master.to(trained).to(weight.dtype)
        if torch.equal(rounded, weight) or bool(((rounded == weight) | (rounded.isnan() & weight.isnan())).all()):
            return True
    return False


def in_step(master: LazyTensor, weight: LazyTensor, block_bytes: int) -> bool:
    """As `rounds_to`. It reads both, up to the first difference."""
    return all(rounds_to(block, weight.read_box(box)) for box, block in master.blocks(block_bytes))


def checked(master: LazyTensor, weight: LazyTensor, refusal: Callable[[], CheckpointError]) -> LazyTensor:
    """`master`, which raises the `refusal` when a part of it is read that does not round to `weight`."""

    def compute(box: Box) -> torch.Tensor:
        values = master.read_box(box)
        if not rounds_to(values, weight.read_box(box)):
            finish_checks([master, weight])  # if a flipped bit is the cause, say so
            raise refusal()
        return values

    return Computed(master.shape, master.dtype, compute, [master, weight])


def with_masters_checked(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with `checked` in the place of each master weight that is stored by name."""

    def refusal(key: str) -> CheckpointError:
        return CheckpointError(
            f"In {checkpoint.location}, the master weights of {key} do not round to that weight, and a resume would "
            "overwrite it with them. `shardbook verify` says more. Leave the state out with --no-optimizer."
        )

    if unlike_masters(checkpoint):
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name, key in named_masters(checkpoint).items():
        if key:
            tensors[name] = checked(tensors[name], tensors[key], functools.partial(refusal, key))
    return replace(checkpoint, tensors=tensors)


def named_masters(checkpoint: Checkpoint) -> dict[str, str | None]:
    """For each master weight that is stored by name, the key of its weight, or None if it has none to compare with."""
    tensors = checkpoint.tensors
    weights = {_WRAPPERS.sub("", name): name for name in tensors if not is_optimizer_state(name)}
    found: dict[str, str | None] = {}
    for match in filter(None, map(_MASTER.fullmatch, tensors)):
        key = match[1] if match[1] in tensors else weights.get(_WRAPPERS.sub("", match[1]))
        pair = (tensors[match[0]], tensors[key]) if key else ()
        are_real = all(each.dtype.is_floating_point and each.dtype.itemsize > 1 for each in pair)
        found[match[0]] = key if pair and are_real and pair[0].shape == pair[1].shape else None
    return found


def unlike_masters(checkpoint: Checkpoint) -> str | None:
    """What the run used, if it is something whose master weights need not round to the weights."""
    record = record_of(checkpoint)
    fields: dict[str, Any] = dict(record.fields) if record else {}
    if RUN_CONFIG in checkpoint.artifacts:
        with contextlib.suppress(CheckpointError):
            config = read_yaml(checkpoint.artifacts[RUN_CONFIG])
            for section in map(config.get, ("ddp", "optimizer")):
                fields |= section if isinstance(section, Mapping) else {}
    if any(map(fields.get, ("fp8_param", "fp8_param_gather", "fp4_param", "fp4_param_gather"))):
        return "FP8 or FP4 parameters"
    if "muon" in str(fields.get("optimizer")) or fields.get("use_layer_wise_distributed_optimizer"):
        return "Muon or another layer-wise optimizer"
    return "the precision-aware optimizer" if fields.get("use_precision_aware_optimizer") else None
