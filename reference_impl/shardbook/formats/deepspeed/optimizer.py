"""The optimizer's side of a ZeRO checkpoint: master weights, moments and settings, by parameter name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shardbook.errors import DamagedCheckpointError, parsing, some, warn
from shardbook.formats.deepspeed.folder import State, load_file, require_same_step
from shardbook.formats.deepspeed.partitions import cut_group, cut_parameters
from shardbook.formats.lightning.moments import PREFIX
from shardbook.formats.torchfile.loading import torch_load
from shardbook.geometry import Shape
from shardbook.storage.location import Location
from shardbook.storage.unpickle import Placeholder
from shardbook.tensors import LazyTensor

#: The parameters in each flat buffer, in order. Stage 3 calls a buffer a sub-group.
Groups = Sequence[Mapping[str, Shape]]
_KEPT_SETTINGS = ("dynamic_loss_scale", "overflow", "clip_grad")


@dataclass
class ZeroOptimizer:
    """What the optimizer's files hold. Stage 0 is a run without ZeRO, which has no such files."""

    stage: int = 0
    weights: dict[str, LazyTensor] = field(default_factory=dict)
    moments: dict[str, LazyTensor] = field(default_factory=dict)
    settings: State = field(default_factory=dict)

    def add_moments(self, kind: str, tensors: Mapping[str, LazyTensor]) -> None:
        self.moments |= {f"{PREFIX}{kind}.{name}": tensor for name, tensor in tensors.items()}


def read_partitions(tag: Location, files: Sequence[str], groups: Groups) -> ZeroOptimizer:
    """Read an ordinary ZeRO save, in which each rank's file holds that rank's part of every flat buffer."""
    ranks = [load_file(tag, name)["optimizer_state_dict"] for name in files]
    result, steps = ZeroOptimizer(_stage(ranks[0])), []
    masters = "fp32_flat_groups" if result.stage == 3 else "single_partition_of_fp32_groups"
    for name, saved in zip(files, ranks, strict=True):
        counts = saved["partition_count"]
        if set(counts if isinstance(counts, list) else [counts]) != {len(files)}:
            raise DamagedCheckpointError(f"{tag / name} is cut for {counts} ranks, but {len(files)} saved the model.")
        if len(saved.get(masters, ())) != len(groups):
            raise DamagedCheckpointError(f"{tag / name} does not hold the model's {len(groups)} parameter groups.")

    all_gaps = ranks[0].get("param_alignment_paddings") or [None] * len(groups)
    for index, (shapes, gaps) in enumerate(zip(groups, all_gaps, strict=True)):
        cut = partial(cut_parameters, shapes) if result.stage == 3 else partial(cut_group, shapes, gaps=gaps)
        result.weights |= cut([saved[masters][index] for saved in ranks])
        states = [_inner(saved)["state"].get(index, {}) for saved in ranks]
        step_by_rank = [_number(state.get("step")) for state in states]
        require_same_step(tag, files, step_by_rank)
        steps.append(step_by_rank[0])
        kinds = {kind: value for kind, value in states[0].items() if kind != "step" and value is not None}
        if odd := [kind for kind, value in kinds.items() if not _is_flat_floats(value)]:
            warn(f"The optimizer state in {tag} is left out: it is not one number for each weight ({some(odd)}).")
            continue
        for kind in kinds:
            result.add_moments(kind, cut([state[kind] for state in states]))
    result.settings = _settings(ranks[0], groups, steps)
    return result


def read_universal(folder: Location, groups: Groups) -> ZeroOptimizer:
    """Read a universal checkpoint, which has a folder for each parameter, with a file for each kind of state."""
    saved = load_file(folder, "optimizer_state.pt")
    result, steps = ZeroOptimizer(_stage(saved)), []
    for index, shapes in enumerate(groups):
        step = _inner(saved).get("state", {}).get(index, {}).get("step")
        for name, shape in shapes.items():
            result.weights[name] = _read_parameter(folder / name / "fp32.pt", name, shape)
            for kind in ("exp_avg", "exp_avg_sq"):
                result.add_moments(kind, {name: _read_parameter(folder / name / f"{kind}.pt", name, shape)})
            if step is None and (folder / name / "step.pt").is_file():
                step = torch_load((folder / name / "step.pt").file())
        steps.append(_number(step))
    result.settings = _settings(saved, groups, steps)
    return result


def _read_parameter(path: Location, name: str, shape: Shape) -> LazyTensor:
    file = path.file()
    with parsing(file, "a parameter of a universal checkpoint"):
        value = torch_load(file, lazy=True)
        tensor = value["param"] if isinstance(value, dict) else value
        if tensor.numel != math.prod(shape):
            raise ValueError(f"it holds {tensor}, and the model's shape is {list(shape)}")
        tensor.record.name = name
        return tensor.reshape(shape)


def _settings(saved: State, groups: Groups, steps: Sequence[int | None]) -> State:
    """The loss scale and the parameter groups, each with its step count and with names in place of flat buffers."""
    settings = {key: saved[key] for key in _KEPT_SETTINGS if key in saved}
    settings["param_groups"] = []
    for group in _inner(saved)["param_groups"]:
        named = {**group, "params": [name for index in group["params"] for name in groups[index]]}
        if group["params"] and (step := steps[group["params"][0]]) is not None:
            named["step"] = step
        settings["param_groups"].append(named)
    if isinstance(scaler := saved.get("loss_scaler"), Placeholder):
        settings["loss_scaler"] = scaler.state
    return settings


def _stage(saved: State) -> int:
    stage = saved.get("zero_stage", 1)  # the bf16 wrapper that accumulates in fp32 does not say
    return int(stage.args[0] if isinstance(stage, Placeholder) else stage)


def _inner(saved: State) -> State:
    """The state dict of the PyTorch optimizer that ZeRO wraps. Its "parameters" are the flat buffers."""
    inner = saved.get("optimizer_state_dict") or saved.get("base_optimizer_state") or saved
    if isinstance(inner, list):  # elastic_checkpoint keeps the state alone
        return {"state": dict(enumerate(inner)), "param_groups": [{"params": [i]} for i in range(len(inner))]}
    return inner


def _number(value: Any) -> int | None:
    return None if value is None else int(value.read() if isinstance(value, LazyTensor) else value)


def _is_flat_floats(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.ndim == 1 and value.dtype.is_floating_point
