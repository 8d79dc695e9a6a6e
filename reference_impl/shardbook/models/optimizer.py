"""Which parts of a checkpoint are optimizer state, and in which format."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, parsing
from shardbook.models.ledger import Ledger
from shardbook.objects import Objects
from shardbook.storage.unpickle import levels

#: What PyTorch's optimizers keep for each parameter.
_KIND = r"(?:(?:max_)?exp_avg(?:_sq)?|exp_inf|momentum_buffer|square_avg|grad_avg|acc_delta|row_var|col_var|step)"
_OPTIMIZER = re.compile(
    # These names can mean nothing else.
    r"(\w+\.)?(optim|optimi[sz]ers?|optimizer_\d+|opt(im|imi[sz]ers?)?_(states?|state_dicts?|dict))([./]|$)"
    # These may be a model (OPT) or a run's options, so the keys of an optimizer's state dict must follow.
    r"|(\w+\.){0,3}(\w+_)?(opts?|optim\w*|adamw?|sgd)(_\w+|[A-Z\d])?(\.\d+)?\.(state\.|param_groups(\.|$))"
    # A file that holds an optimizer's state dict and nothing else.
    rf"|state\.(.+\.(?!step$){_KIND}|(.+\.(weight|bias)|\d+)\.step)$"
)
_KIND_FIRST = re.compile(r"((?:chained_\d+\.)?optimizer\.state\.\w+\.)(.+)()")
# After `weight` or `bias`, any word is a kind.
_KIND_LAST = re.compile(rf"((?:\w+\.)*?state\.)(?!{_KIND}\.)(.+)(\.{_KIND}|(?:(?<=\.weight)|(?<=\.bias))\.\w+)")
_MASTER_WEIGHT = re.compile(r"optimizer\.state\.(fp32_param|param)\.")
TYPE_FIELD = "param_state_sharding_type"
_MODEL_SPACE, RESHARDABLE, BUCKETS = "fully_sharded_model_space", "fully_reshardable", "dp_reshardable"
_ANY, _DP_ONLY = ("TP", "PP", "DP"), ("DP",)


@dataclass(frozen=True)
class OptimizerFormat:
    """How optimizer state is stored, and which parallel sizes may change while it is kept."""

    name: str
    can_change: tuple[str, ...]
    note: str = ""
    #: Whether the state has its own copy of the weights, which replaces the model's on resuming.
    master_weights: bool = True

    def __str__(self) -> str:
        freedom = {_ANY: "TP, PP and DP may change", _DP_ONLY: "DP may change, TP and PP may not"}
        parts = [freedom.get(self.can_change, "no parallel size is known to be free to change"), self.note]
        return f"{self.name}: {'; '.join(filter(None, parts))}"


_MEGATRON_FORMATS = {
    each.name: each
    for each in (
        OptimizerFormat(RESHARDABLE, _ANY),
        OptimizerFormat(_MODEL_SPACE, _ANY, "Megatron 0.19 needs it rewritten by `shardbook convert --to torch_dist`"),
        OptimizerFormat("fully_sharded_bucket_space", _DP_ONLY, "Megatron 0.14 is the last to load it"),
        OptimizerFormat(BUCKETS, _DP_ONLY, "`shardbook convert --to megatron_lm` rewrites it so that they may"),
        OptimizerFormat("dp_zero_gather_scatter", _DP_ONLY),
    )
}


def is_optimizer_state(name: object) -> bool:
    """Whether the tensor, object or top-level entry of the common state with this name is the optimizer's."""
    return isinstance(name, str) and _OPTIMIZER.match(name) is not None


def per_weight_state(name: str) -> tuple[str, str, str] | None:
    """The name of a moment or a master weight in three parts, of which the middle one is the name of its weight.

    Megatron writes ``optimizer.state.exp_avg.<weight>``, and FSDP ``optimizer.state.<weight>.exp_avg``.
    """
    match = (_KIND_LAST.fullmatch(name) or _KIND_FIRST.fullmatch(name)) if is_optimizer_state(name) else None
    return (match[1], match[2], match[3]) if match else None


def without_optimizer(checkpoint: Checkpoint, ledger: Ledger | None = None, reason: str = "") -> Checkpoint:
    """The checkpoint less its optimizer. The learning-rate schedule stays."""

    def kept(entries: Mapping[Any, Any]) -> dict[Any, Any]:
        if ledger is not None:
            ledger.drop(filter(is_optimizer_state, entries), reason or "optimizer state")
        return {name: value for name, value in entries.items() if not is_optimizer_state(name)}

    tensors, objects, common = kept(checkpoint.tensors), kept(checkpoint.objects.entries), kept(checkpoint.common)
    if len(common) == len(checkpoint.common):
        common = checkpoint.common  # the same object, so that its file is copied byte for byte
    return replace(checkpoint, tensors=tensors, objects=Objects(objects), common=common)


def _distributed_states(checkpoint: Checkpoint) -> Iterator[dict[Any, Any]]:
    """The common state of each DistributedOptimizer. Chained optimizers and Lightning nest them in lists or dicts."""
    optimizers = [value for name, value in checkpoint.common.items() if is_optimizer_state(name)]
    for level in itertools.islice(levels(optimizers), 4):
        yield from (each for each in level if isinstance(each, dict) and TYPE_FIELD in each)


def optimizer_format(checkpoint: Checkpoint) -> OptimizerFormat | None:
    """The format of the optimizer state, or None if there is none."""
    for state in _distributed_states(checkpoint):
        name = str(state[TYPE_FIELD])
        return _MEGATRON_FORMATS.get(name, OptimizerFormat(name, ()))
    names = [name for name in (*checkpoint.tensors, *checkpoint.objects) if is_optimizer_state(name)]
    if any(".distributed.dp_group_idx_" in name for name in names):
        return OptimizerFormat("flat buckets", _DP_ONLY)
    if any(name in checkpoint.tensors for name in names):
        return OptimizerFormat("per-parameter", _ANY, master_weights=any(map(_MASTER_WEIGHT.search, names)))
    if names or any(
        is_optimizer_state(name) and isinstance(each, dict | list | tuple) and each
        for name, each in checkpoint.common.items()
    ):
        return OptimizerFormat("unnamed", (), "the file does not say which weight each state belongs to", False)
    return None


def made_reshardable(checkpoint: Checkpoint, ledger: Ledger) -> Checkpoint:
    """Turn ``fully_sharded_model_space`` into ``fully_reshardable``, which differs only in names once unflattened."""
    old = [state for state in _distributed_states(checkpoint) if str(state[TYPE_FIELD]) == _MODEL_SPACE]
    if not old:
        return checkpoint

    def rewritten(value: Any, depth: int = 0) -> Any:
        if any(value is state for state in old):
            return _reshardable_state(value, checkpoint.step, ledger)
        if depth == 2 or type(value) not in (dict, list):
            return value
        if isinstance(value, dict):
            return {key: rewritten(each, depth + 1) for key, each in value.items()}
        return [rewritten(each, depth + 1) for each in value]

    common = {name: rewritten(each) if is_optimizer_state(name) else each for name, each in checkpoint.common.items()}
    # Megatron's trainer reads the format from here, before it asks for any tensor.
    flags = common.get("content_metadata")
    chained = any(name.startswith("chained_") for name in checkpoint.tensors)
    common["content_metadata"] = {
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": not chained,
        **(flags if isinstance(flags, dict) else {}),
        "distrib_optim_sharding_type": RESHARDABLE,
    }
    tensors = {name.replace(".state.fp32_param.", ".state.param."): each for name, each in checkpoint.tensors.items()}
    if len(tensors) != len(checkpoint.tensors):
        raise CheckpointError(f"{checkpoint.location} has master weights both as fp32_param and as param.")
    ledger.note(f"The optimizer state was rewritten from {_MODEL_SPACE} to {RESHARDABLE}.")
    return replace(checkpoint, tensors=tensors, common=common)


def _reshardable_state(state: dict[Any, Any], iteration: int | None, ledger: Ledger) -> dict[Any, Any]:
    """Move Adam's step count out of ``param_state``, whose parameter numbers are one rank's, into each group."""
    new = {**{key: value for key, value in state.items() if key != "param_state"}, TYPE_FIELD: RESHARDABLE}
    with parsing("The optimizer's common state", "that of a DistributedOptimizer"):
        groups = state.get("optimizer", {}).get("param_groups", [])
        if any("step" not in group for group in groups):
            holders = [*groups, *state.get("param_state", {}).values()]
            step = next((int(each["step"]) for each in holders if isinstance(each, dict) and "step" in each), None)
            if step is None:
                step = iteration or 0
                ledger.note(f"The optimizer saved no step count, so it was set to the iteration, {step}.")
            new["optimizer"] = {**state["optimizer"], "param_groups": [{"step": step, **group} for group in groups]}
    return new
