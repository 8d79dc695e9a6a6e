"""DeepSpeed's ZeRO checkpoints, of any stage, and the universal checkpoints made from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardbook import limits
from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some, warn
from shardbook.formats.torch_load import torch_load
from shardbook.formats.zero_folder import (
    DEFAULT_TAG,
    RANK_FILE,
    WHOLE_MODEL_FILE,
    cannot_rebuild,
    find_tag,
    is_tag_folder,
    pointed_tags,
    rank_files,
    refuse_unsupported,
)
from shardbook.formats.zero_partitions import cut_group, cut_parameters
from shardbook.geometry import Shape
from shardbook.storage.commit import holds_checkpoint
from shardbook.storage.location import Location
from shardbook.storage.unpickle import Placeholder
from shardbook.tensors import LazyTensor, checked_shape

State = dict[str, Any]
#: The entries of a model file that only hold or locate tensors. The rest is common state.
_LAYOUT_KEYS = ("module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments")
_KEPT_OPTIMIZER_KEYS = ("dynamic_loss_scale", "overflow", "clip_grad")


@dataclass
class _Trained:
    """What the optimizer's files hold, by parameter name."""

    weights: dict[str, LazyTensor] = field(default_factory=dict)
    moments: dict[str, LazyTensor] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)

    def add_moments(self, kind: str, tensors: Mapping[str, LazyTensor]) -> None:
        self.moments |= {f"optimizer.state.{kind}.{name}": tensor for name, tensor in tensors.items()}


def detect(location: Location) -> bool:
    if not location.is_dir():
        return False
    if is_tag_folder(location):
        return True
    tags = pointed_tags(location)
    tags += [name for name in location.names() if DEFAULT_TAG.fullmatch(name)]
    present = {name for name in location.names() if name in tags}
    if any(is_tag_folder(location / name) for name in present):
        return True
    # Published models often keep a stale `latest` beside their weights.
    return any(map(DEFAULT_TAG.fullmatch, pointed_tags(location))) and not holds_checkpoint(location)


def read(location: Location) -> Checkpoint:
    tag = find_tag(location)
    names = tag.names()
    refuse_unsupported(tag, names)
    found = [match for name in names if (match := RANK_FILE.fullmatch(name))]
    stage_3 = WHOLE_MODEL_FILE not in names and any(match[3] == "model" for match in found)
    universal = (tag / "zero").is_dir()

    model = _load(tag, _first_model_file(tag, names, stage_3))
    _refuse_by_settings(tag, model)
    optimizer_files = [] if universal else _optimizer_files(tag, model, found)
    world_size = len(optimizer_files) or _world_size(tag, model["dp_world_size"])
    model_files = rank_files("model", world_size) if stage_3 else [WHOLE_MODEL_FILE]
    _require_files(tag, [*model_files, *optimizer_files], world_size)
    models = [model, *(_load(tag, name) for name in model_files[1:])]
    _require_same_step(tag, model_files, [each["global_steps"] for each in models])

    groups = [_shapes(shapes, tag) for shapes in model.get("param_shapes") or []]
    if universal:
        optimizer = _load(tag, "zero/optimizer_state.pt")
        trained = _read_universal(tag / "zero", optimizer, groups)
    elif optimizer_files:
        optimizers = [_load(tag, name)["optimizer_state_dict"] for name in optimizer_files]
        optimizer, trained = optimizers[0], _read_partitions(tag, optimizer_files, optimizers, groups)
    else:
        optimizer, trained = {}, _Trained()
    if optimizer and stage_3 != (_stage(optimizer) == 3):
        raise DamagedCheckpointError(f"The model and optimizer files in {tag} are from different ZeRO stages.")

    common = _common_state(model, optimizer, groups, trained)
    stage = f"ZeRO stage {_stage(optimizer)}" if optimizer else "no ZeRO"
    return Checkpoint(
        "zero",
        _weights(tag, models, trained.weights, stage_3) | trained.moments,
        common,
        step=int(model["global_steps"]),
        location=tag,
        details={
            "writer": f"DeepSpeed {model.get('ds_version', '(version not recorded)')}",
            "layout": f"{'universal, from ' if universal else ''}{stage} on {world_size} rank{'s' * (world_size > 1)}",
        },
        problems=_scrambled(tag, model, optimizer) if universal else (),
    )


def _load(tag: Location, name: str) -> State:
    file = (tag / name).file()
    with parsing(file, "a DeepSpeed file"):
        return dict(torch_load(file, lazy=True))


def _shapes(shapes: Mapping[str, Any], tag: Location) -> dict[str, Shape]:
    return {name: checked_shape(shape, f"{name!r} in {tag}") for name, shape in shapes.items()}


def _stage(optimizer: State) -> int:
    stage = optimizer.get("zero_stage", 1)  # the bf16 wrapper that accumulates in fp32 does not say
    return int(stage.args[0] if isinstance(stage, Placeholder) else stage)


def _setting(model: State, *path: str) -> Any:
    """An entry of ``zero_optimization``. A run configured by a file's path has not saved any."""
    value = model.get("ds_config")
    for key in ("zero_optimization", *path):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _refuse_by_settings(tag: Location, model: State) -> None:
    """Catch what `refuse_unsupported` cannot see, when the telling files were left behind."""
    if model.get("mp_world_size", 1) > 1:
        raise cannot_rebuild(tag, "a model-parallel run", f"mp_world_size is {model['mp_world_size']}")
    if model.get("num_experts"):
        raise cannot_rebuild(tag, "a mixture-of-experts (MoE) run", "it records num_experts")
    if model.get("module") is None:
        raise cannot_rebuild(tag, "a pipeline-parallel run", "its model file holds no state dict")
    if _setting(model, "offload_optimizer", "device") == "nvme":
        raise cannot_rebuild(tag, "a run with NVMe offload", "offload_optimizer.device is nvme")


def _first_model_file(tag: Location, names: Sequence[str], stage_3: bool) -> str:
    first = rank_files("model", 1)[0]
    if not stage_3 and WHOLE_MODEL_FILE not in names:
        raise DamagedCheckpointError(
            f"{tag} is incomplete: it lacks {WHOLE_MODEL_FILE} (in stage 3, {first}), which names the parameters. "
            "If each node saved to its own disk, put their folders together with `shardbook join`."
        )
    # If rank 0's file is lost, any other still tells how many there should be.
    others = [name for name in names if RANK_FILE.fullmatch(name) and name.endswith("_model_states.pt")]
    return min(others, key=lambda name: name != first) if stage_3 else WHOLE_MODEL_FILE


def _world_size(tag: Location, stored: Any) -> int:
    if type(stored) is not int or stored < 1:
        raise DamagedCheckpointError(f"{tag} records an impossible number of ranks.")
    limits.enforce(f"The number of ranks that saved {tag}", stored, 1_000_000)
    return stored


def _optimizer_files(tag: Location, model: State, found: Sequence[Any]) -> list[str]:
    """The optimizer files that there should be: none if the run did not use ZeRO."""
    prefixes = {match[1] or "" for match in found if match[3] == "optim"}
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{tag} holds optimizer files with and without the bf16_ prefix, so two runs saved under this tag. "
            "Move the older run's files away."
        )
    if not model.get("param_shapes"):
        return []
    in_bf16 = any(getattr(value, "dtype", None) == torch.bfloat16 for value in model["module"].values())
    prefix = prefixes.pop() if prefixes else "bf16_" * in_bf16
    return rank_files("optim", _world_size(tag, model["dp_world_size"]), prefix)


def _require_files(tag: Location, wanted: Sequence[str], world_size: int) -> None:
    present = set(tag.names())
    if missing := [name for name in wanted if name not in present]:
        raise DamagedCheckpointError(
            f"{tag} is incomplete: {world_size} ranks saved it, and it lacks {some(missing)}. "
            "If each node saved to its own disk, put their folders together with `shardbook join`."
        )


def _require_same_step(tag: Location, files: Sequence[str], steps: Sequence[object]) -> None:
    for name, step in zip(files, steps, strict=True):
        if step != steps[0]:
            raise DamagedCheckpointError(
                f"{tag} mixes two saves: {files[0]} is from step {steps[0]}, but {name} is from step {step}. "
                "A save over this tag was probably cut off. Use another tag."
            )


def _inner(optimizer: State) -> State:
    """The state dict of the PyTorch optimizer that ZeRO wraps. Its "parameters" are the flat buffers."""
    inner = optimizer.get("optimizer_state_dict") or optimizer.get("base_optimizer_state") or optimizer
    if isinstance(inner, list):  # elastic_checkpoint keeps the state alone
        return {"state": dict(enumerate(inner)), "param_groups": [{"params": [i]} for i in range(len(inner))]}
    return inner


def _number(value: Any) -> int | None:
    return None if value is None else int(value.read() if isinstance(value, LazyTensor) else value)


def _read_partitions(
    tag: Location, files: Sequence[str], optimizers: Sequence[State], groups: Sequence[dict[str, Shape]]
) -> _Trained:
    stage_3 = "fp32_flat_groups" in optimizers[0]
    masters = "fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"
    for name, optimizer in zip(files, optimizers, strict=True):
        counts = optimizer["partition_count"]
        if set(counts if isinstance(counts, list) else [counts]) != {len(files)}:
            raise DamagedCheckpointError(f"{tag / name} is cut for {counts} ranks, but {len(files)} saved the model.")
        if len(optimizer.get(masters, ())) != len(groups):
            raise DamagedCheckpointError(f"{tag / name} does not hold the model's {len(groups)} parameter groups.")

    trained = _Trained()
    all_gaps = optimizers[0].get("param_alignment_paddings") or [None] * len(groups)
    for index, (shapes, gaps) in enumerate(zip(groups, all_gaps, strict=True)):

        def cut(buffers: list[LazyTensor], shapes: Any = shapes, gaps: Any = gaps) -> dict[str, LazyTensor]:
            return cut_parameters(shapes, buffers) if stage_3 else cut_group(shapes, buffers, gaps)

        trained.weights |= cut([optimizer[masters][index] for optimizer in optimizers])
        states = [_inner(optimizer)["state"].get(index, {}) for optimizer in optimizers]
        steps = [_number(state.get("step")) for state in states]
        _require_same_step(tag, files, steps)
        if steps[0] is not None:
            trained.steps |= dict.fromkeys(shapes, steps[0])
        kinds = {kind: value for kind, value in states[0].items() if kind != "step" and value is not None}
        if odd := [kind for kind, value in kinds.items() if not _is_flat_floats(value)]:
            warn(f"The optimizer state in {tag} is left out: it is not one number for each weight ({some(odd)}).")
            continue
        for kind in kinds:
            trained.add_moments(kind, cut([state[kind] for state in states]))
    return trained


def _is_flat_floats(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.ndim == 1 and value.dtype.is_floating_point


def _read_universal(folder: Location, optimizer: State, groups: Sequence[dict[str, Shape]]) -> _Trained:
    """A folder for each parameter, with a file for each kind of state."""
    trained = _Trained()
    for index, shapes in enumerate(groups):
        step = _inner(optimizer).get("state", {}).get(index, {}).get("step")
        for name, shape in shapes.items():
            trained.weights[name] = _read_universal_file(folder / name / "fp32.pt", name, shape)
            for kind in ("exp_avg", "exp_avg_sq"):
                trained.add_moments(kind, {name: _read_universal_file(folder / name / f"{kind}.pt", name, shape)})
            if step is None and (folder / name / "step.pt").is_file():
                step = torch_load((folder / name / "step.pt").file())
        if (number := _number(step)) is not None:
            trained.steps |= dict.fromkeys(shapes, number)
    return trained


def _read_universal_file(path: Location, name: str, shape: Shape) -> LazyTensor:
    file = path.file()
    with parsing(file, "a parameter of a universal checkpoint"):
        value = torch_load(file, lazy=True)
        tensor = value["param"] if isinstance(value, dict) else value
        if tensor.numel != torch.Size(shape).numel():
            raise ValueError(f"it holds {tensor}, and the model's shape is {list(shape)}")
        tensor.record.name = name
        return tensor.reshape(shape)


def _scrambled(tag: Location, model: State, optimizer: State) -> tuple[str, ...]:
    if _stage(optimizer) == 3 or not _setting(model, "round_robin_gradients") or model["dp_world_size"] == 1:
        return ()
    problem = (
        f"{tag} was converted from a run with round_robin_gradients, whose parameters ds_to_universal scrambles "
        "(DeepSpeed 0.20.3). Open the ZeRO checkpoint that it was made from instead."
    )
    warn(problem)
    return (problem,)


def _weights(
    tag: Location, models: Sequence[State], masters: Mapping[str, LazyTensor], stage_3: bool
) -> dict[str, LazyTensor]:
    """The whole state dict: master weights, and what the optimizer never sees."""
    model = models[0]
    known = dict(masters)
    if stage_3:
        for name, shape in _shapes(model.get("frozen_param_shapes") or {}, tag).items():
            pieces = [_widened(each["frozen_param_fragments"][name]) for each in models]
            known |= cut_parameters({name: shape}, pieces)
    module = {name: value for name, value in model["module"].items() if isinstance(value, LazyTensor)}
    owners = {
        alias: owner
        for alias, owner in dict(model.get("shared_params") or {}).items()
        # DeepSpeed finds ties by address, which a view of another shape may share too.
        if alias in module and owner in module and module[alias].shape == module[owner].shape
    }
    for alias, owner in owners.items():
        if alias in known:
            known.setdefault(owner, known[alias])

    for name, stored in module.items():
        if name in known or name in owners:
            continue
        if stage_3 and not stored.numel and name not in model["buffer_names"]:
            raise CheckpointError(
                f"{tag} has only an empty placeholder for {name!r}. Old releases of DeepSpeed did not save frozen "
                "parameters in stage 3; load the checkpoint with a current one and save it again."
            )
        if stored.record is not None:
            stored.record.name = name
        known[name] = _widened(stored)
    return {name: known[name if name in known else owners[name]] for name in module} | known


def _widened(tensor: LazyTensor) -> LazyTensor:
    """In fp32 like the master weights, if it is in training precision. No value changes."""
    return tensor.to(torch.float32) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _common_state(model: State, optimizer: State, groups: Sequence[dict[str, Shape]], trained: _Trained) -> State:
    """Counters, the schedule, the caller's state, and the optimizer's settings with parameters given by name."""
    common = {key: value for key, value in model.items() if key not in _LAYOUT_KEYS and value is not None}
    if extra := {name: value for name, value in model["module"].items() if not isinstance(value, LazyTensor)}:
        common["module"] = extra
    if optimizer:
        param_groups = []
        for group in _inner(optimizer)["param_groups"]:
            names = [name for index in group["params"] for name in groups[index]]
            step = {"step": trained.steps[names[0]]} if names and names[0] in trained.steps else {}
            param_groups.append({**group, **step, "params": names})
        common["optimizer"] = {key: optimizer[key] for key in _KEPT_OPTIMIZER_KEYS if key in optimizer}
        common["optimizer"]["param_groups"] = param_groups
        if isinstance(scaler := optimizer.get("loss_scaler"), Placeholder):
            common["optimizer"]["loss_scaler"] = scaler.state
    elif "optimizer" in common:  # without ZeRO it is whole in the model file, and too large to read now

        def set_aside(path: str, tensor: LazyTensor) -> None:
            trained.moments[path] = tensor

        common["optimizer"] = _map_tensors(common["optimizer"], "optimizer", set_aside, {})
    return _map_tensors(common, "", lambda _, tensor: tensor.read(), {})


def _map_tensors(value: Any, path: str, change: Callable[[str, LazyTensor], Any], done: dict[int, Any]) -> Any:
    if isinstance(value, LazyTensor):
        return change(path, value)
    if id(value) not in done:
        if type(value) in (list, tuple):
            items = (_map_tensors(each, f"{path}.{index}", change, done) for index, each in enumerate(value))
            done[id(value)] = type(value)(items)
        elif isinstance(value, dict):
            done[id(value)] = {key: _map_tensors(each, f"{path}.{key}", change, done) for key, each in value.items()}
    return done.get(id(value), value)
