"""DeepSpeed's ZeRO checkpoints, of any stage, and the universal checkpoints made from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardbook import limits
from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, DamagedCheckpointError, warn
from shardbook.formats.deepspeed import folder
from shardbook.formats.deepspeed.folder import ANY_FILE, DEFAULT_TAG, WHOLE_MODEL_FILE, State, cannot_rebuild
from shardbook.formats.deepspeed.optimizer import ZeroOptimizer, read_partitions, read_universal
from shardbook.formats.deepspeed.partitions import cut_parameters
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, unfinished
from shardbook.formats.lightning import moments
from shardbook.formats.torchfile.state_dicts import tensors_and_objects, with_small_tensors_read
from shardbook.geometry import Shape
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.reading import unchanged
from shardbook.tensors import LazyTensor, checked_shape

#: The entries of a model file that only hold or locate tensors. The rest is common state.
_LAYOUT_KEYS = ("module", "buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments")


def detect(location: Location) -> Found:
    if folder.is_tag_folder(location):
        return WHOLE
    if not location.is_dir() or (location / MANIFEST).is_file():
        return NONE
    # A run's folder stands for one of its tags.
    pointed = folder.pointed_tags(location)
    tags = [name for name in location.names() if name in pointed or DEFAULT_TAG.fullmatch(name)]
    if any(folder.is_tag_folder(location / name) for name in tags):
        return WHOLE
    # Published models often keep a stale `latest` beside their weights, which are then found to be whole instead.
    return unfinished(folder.missing_tag(location, pointed[0])) if any(map(DEFAULT_TAG.fullmatch, pointed)) else NONE


def read(location: Location) -> Checkpoint:
    with unchanged(folder.find_tag(location)) as tag:
        return _read_tag(tag)


def _read_tag(tag: Location) -> Checkpoint:
    folder.refuse_unsupported(tag)
    stage_3, universal = folder.has_model_file_per_rank(tag), (tag / "zero").is_dir()
    model = folder.load_file(tag, folder.first_model_file(tag))
    _refuse_by_settings(tag, model)

    world_size = _world_size(tag, model["dp_world_size"])
    groups = [_shapes(shapes, tag) for shapes in model.get("param_shapes") or []]
    if stage_3 or (groups and not universal):
        folder.require_enough_files(tag, world_size)
    model_files = folder.rank_files("model", world_size) if stage_3 else [WHOLE_MODEL_FILE]
    in_bf16 = any(getattr(value, "dtype", None) == torch.bfloat16 for value in model["module"].values())
    partition_files = folder.optimizer_files(tag, world_size, in_bf16) if groups and not universal else []
    folder.require_files(tag, [*model_files, *partition_files], world_size)
    models = [model, *(folder.load_file(tag, name) for name in model_files[1:])]
    folder.require_same_step(tag, model_files, [each["global_steps"] for each in models])

    if universal:
        optimizer = read_universal(tag / "zero", groups)
    else:
        optimizer = read_partitions(tag, partition_files, groups) if groups else ZeroOptimizer()
    if optimizer.stage and stage_3 != (optimizer.stage == 3):
        raise DamagedCheckpointError(f"The model and optimizer files in {tag} are from different ZeRO stages.")

    module, objects = tensors_and_objects(model["module"])
    weights = _weights(tag, models, module, optimizer.weights, stage_3)
    common = {key: value for key, value in model.items() if key not in _LAYOUT_KEYS and value is not None}
    if optimizer.stage:
        common["optimizer"] = optimizer.settings
    elif "optimizer" in common:  # without ZeRO, it is whole in the model file
        (common["optimizer"],), optimizer.moments = moments.take_out([common["optimizer"]], weights)
    stage = f"ZeRO stage {optimizer.stage}" if optimizer.stage else "no ZeRO"
    return Checkpoint(
        "zero",
        weights | optimizer.moments,
        with_small_tensors_read(common),
        objects,
        step=int(model["global_steps"]),
        location=tag,
        details={
            "writer": f"DeepSpeed {model.get('ds_version', '(version not recorded)')}",
            "layout": f"{'universal, from ' if universal else ''}{stage} on {world_size} rank{'s' * (world_size > 1)}",
        },
        problems=_scrambled(tag, model) if universal and not stage_3 else (),
    )


def _world_size(tag: Location, stored: Any) -> int:
    if type(stored) is not int or stored < 1:
        raise DamagedCheckpointError(f"{tag} records an impossible number of ranks.")
    limits.enforce(f"The number of ranks that saved {tag}", stored, limits.RANKS)
    return stored


def _shapes(shapes: Mapping[str, Any], tag: Location) -> dict[str, Shape]:
    return {name: checked_shape(shape, f"{name!r} in {tag}") for name, shape in shapes.items()}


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


def _scrambled(tag: Location, model: State) -> tuple[str, ...]:
    if not _setting(model, "round_robin_gradients") or model["dp_world_size"] == 1:
        return ()
    problem = (
        f"{tag} was converted from a run with round_robin_gradients, whose parameters ds_to_universal scrambles "
        "(DeepSpeed 0.20.3). Open the ZeRO checkpoint that it was made from instead."
    )
    warn(problem)
    return (problem,)


def _weights(
    tag: Location,
    models: Sequence[State],
    module: Mapping[str, LazyTensor],
    masters: Mapping[str, LazyTensor],
    stage_3: bool,
) -> dict[str, LazyTensor]:
    """The whole state dict: master weights, and what the optimizer never sees."""
    model = models[0]
    known = dict(masters)
    if stage_3:
        for name, shape in _shapes(model.get("frozen_param_shapes") or {}, tag).items():
            pieces = [_widened(each["frozen_param_fragments"][name]) for each in models]
            known |= cut_parameters({name: shape}, pieces)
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
        known[name] = _widened(stored)
    return {name: known[name if name in known else owners[name]] for name in module} | known


def _widened(tensor: LazyTensor) -> LazyTensor:
    """In fp32 like the master weights, if it is in training precision. No value changes."""
    return tensor.to(torch.float32) if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


FORMAT = Format(
    "zero",
    detect,
    read,
    owns=(ANY_FILE.pattern, r"zero/.+\.pt", r"zero/.+/.+\.pt"),
    pieces=(ANY_FILE.pattern,),
    dialect=Dialect.MODULE,
    holds=Holds.STATE,
)
