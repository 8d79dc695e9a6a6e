"""What Megatron-LM's trainer saves: a tracker file, and for each iteration a distributed checkpoint or rank files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint, Dialect, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError
from shardbook.formats import rank_files
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist
from shardbook.formats.distributed.folder import MARKER, RUN_CONFIG, TRAIN_STATE
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, matching, unfinished
from shardbook.formats.nemo import detect_sharded, read_sharded
from shardbook.formats.torchfile import state_dicts
from shardbook.formats.writing import WriteOptions
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.output import Output
from shardbook.storage.replacing import ExistsError
from shardbook.storage.sink import Sink
from shardbook.tensors import LazyTensor

TRACKER, RANK_FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
#: Megatron-Bridge's own tracker, which it prefers to the other.
BRIDGE_TRACKER = "latest_train_state.pt"
_ITERATION = re.compile(r"iter_(\d+)|release")
_MODEL_FILES, _OPTIMIZER_FILES = r"mp_rank_[\d_]+/model_optim_rng\.pt", r"mp_rank_[\d_]+/distrib_optim\.pt"
_PER_RANK_STATE = re.compile(r"model\d*|optimizer|rng_state|.*_rng_state|rng_tracker_states|rerun_state_machine")


def _first_rank_file(folder: Location) -> Location | None:
    files = (folder / name / RANK_FILE for name in rank_files.rank_folders(folder))
    return next((file for file in files if file.is_file()), None)


def _is_run(folder: Location) -> bool:
    """Whether the folder stands for the iteration that its tracker names, and is no checkpoint itself."""
    return (folder / TRACKER).is_file() and not (folder / MANIFEST).is_file()


def detect(location: Location) -> Found:
    if not location.is_dir():
        return NONE
    if _is_run(location):
        return WHOLE
    has_tracker = bool(_ITERATION.fullmatch(location.name)) and (location.parent / TRACKER).is_file()
    if _first_rank_file(location) is not None:
        return WHOLE
    if has_tracker and rank_files.rank_folders(location):
        return unfinished(f"The rank folders of {location} have no {RANK_FILE}.")
    return detect_sharded(location) if has_tracker else NONE


def read(location: Location) -> Checkpoint:
    folder = _tracked_iteration(location) if _is_run(location) else location
    if (found := detect(folder)).reason:
        raise DamagedCheckpointError(found.reason)
    first = _first_rank_file(folder)
    checkpoint = read_sharded(folder) if first is None else _read_rank_files(folder, first)
    named = _ITERATION.fullmatch(folder.name)
    step = int(named[1]) if checkpoint.step is None and named and named[1] else checkpoint.step
    return replace(checkpoint, format="megatron_lm", location=folder, step=step, dialect=Dialect.MEGATRON)


def _folder_name(tracked: str) -> str:
    return tracked if tracked == "release" else f"iter_{int(tracked):07d}"


def _tracked_iteration(run: Location) -> Location:
    text = (run / TRACKER).file().read_text().strip()
    if not re.fullmatch(r"[0-9]{1,18}|release", text):
        raise DamagedCheckpointError(
            f"{run / TRACKER} should hold a number or 'release', but holds {text[:40]!r}. Give an iter_* folder."
        )
    folder = run / _folder_name(text)
    if not folder.is_dir() and (run / f"global_step_{text}").is_dir():  # verl uses the same tracker
        raise CheckpointError(f"{run} is a run of verl. Give one of its saves, such as global_step_{text}.")
    if not folder.is_dir():
        raise DamagedCheckpointError(
            f"{run / TRACKER} selects {folder.name}, which is missing. `shardbook latest` finds the newest whole one."
        )
    return folder


def _read_rank_files(folder: Location, first: Location) -> Checkpoint:
    saved = state_dicts.load_dict(first)
    args = dict(vars(saved["args"])) if "args" in saved else {}
    args.setdefault("tensor_model_parallel_size", args.get("model_parallel_size"))  # its name before pipelines
    parallel, files = rank_files.find_rank_files(folder, RANK_FILE, args, megatron=True)
    loaded = {rank: saved if rank == Rank() else state_dicts.load_dict(file) for rank, file in files.items()}
    state_dicts.require_one_step(loaded.values(), folder)
    states = {}
    for rank, state in loaded.items():
        chunks = state_dicts.model_chunks(state) or [state["model"]]
        version = state.get("checkpoint_version", 0)
        states[rank] = [_modernised(state_dicts.flatten(chunk, files[rank]), version, args) for chunk in chunks]
    checkpoint = rank_files.unmerged("megatron_lm", states, parallel)

    details = dict(checkpoint.details)
    if (slices := rank_files.expert_tp(parallel, args)) != parallel.tp:
        details["layout"] += f", experts at TP{slices}"
    read = {f"{file.parent.name}/{RANK_FILE}" for file in files.values()}
    if has_optimizer := bool(saved.get("optimizer")) or (first.parent / "distrib_optim.pt").is_file():
        details["optimizer"] = "not read: per-rank files do not say which weight each moment belongs to"
    common = {key: value for key, value in saved.items() if not _PER_RANK_STATE.fullmatch(str(key))}
    if common.get("checkpoint_version", 0) < 2:
        details["QKV rows"] = f"reordered from checkpoint version {common.get('checkpoint_version', 0)}"
        common["checkpoint_version"] = 3.0
    return replace(
        checkpoint,
        common=state_dicts.with_small_tensors_read(common),
        step=state_dicts.recorded_step(common),
        details=details,
        has_unread_optimizer=has_optimizer,
        unread=[name for name in matching(folder, [_MODEL_FILES, _OPTIMIZER_FILES]) if name not in read],
    )


def _modernised(entries: Mapping[str, Any], version: float, args: Mapping[str, Any]) -> dict[str, Any]:
    """One rank's entries after the repairs that Megatron makes when it loads an old file."""
    modern = {}
    for name, value in entries.items():
        if name.startswith("language_model."):
            name = name.replace(".transformer.", ".encoder.", 1).replace(".attention.", ".self_attention.")
        if version < 2 and (fused := re.search(r"\.(query_)?key_value\.(weight|bias)$", name)):
            head_size = args.get("kv_channels") or args["hidden_size"] // args["num_attention_heads"]
            value = _head_by_head(value, 3 if fused[1] else 2, head_size, version)
        modern[name] = value
    return modern


def _head_by_head(fused: LazyTensor, parts: int, head_size: int, version: float) -> LazyTensor:
    """Put rows in the order (head, part, position), from (part, head, position) or, in 1.0, (head, position, part)."""
    heads = fused.shape[0] // (parts * head_size)
    stored, order = ((parts, heads, head_size), (1, 0, 2)) if version == 0 else ((heads, head_size, parts), (0, 2, 1))
    columns = fused.numel // fused.shape[0]
    return fused.reshape((*stored, columns)).permute(*order, 3).reshape(fused.shape)


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    """One iteration, or ``release`` for a checkpoint with no step, and then the tracker. Other iterations stay."""
    tracked = "release" if checkpoint.step is None else str(checkpoint.step)
    at_the_top = {name: file for name, file in checkpoint.artifacts.items() if name in (RUN_CONFIG, TRAIN_STATE)}
    others = {name: file for name, file in checkpoint.artifacts.items() if name not in at_the_top}

    def fill(output: Output) -> None:
        torch_dist.fill(replace(checkpoint, artifacts=others), output, options)
        for name, file in at_the_top.items() if options.team.leads else ():
            output.copy(name, file)

    def fill_tracker(sink: Sink) -> None:
        sink.write(tracked.encode())

    options.team.from_leader(lambda: _require_room(destination, options))
    destination.inside(_folder_name(tracked)).write_folder(fill, MARKER)
    destination.inside(TRACKER).write_file(fill_tracker)


def _require_room(destination: Destination, options: WriteOptions) -> None:
    run = destination.target
    if run.is_dir() and _is_run(run) and not options.overwrite:
        raise ExistsError(f"{run} already exists. To add to that run and make its tracker name this, pass --overwrite.")
    if (run / BRIDGE_TRACKER).is_file():
        raise CheckpointError(
            f"Megatron-Bridge would go on loading what {run / BRIDGE_TRACKER} names. Choose another folder."
        )
    if destination.check().old:
        raise CheckpointError(f"{run} is a checkpoint, and a run folder holds checkpoints. Choose another folder.")


# An iteration that is a distributed checkpoint owns what its backend says, and a run's folder owns nothing.
FORMAT = Format(
    "megatron_lm",
    detect,
    read,
    write,
    owns=(_MODEL_FILES, _OPTIMIZER_FILES),
    pieces=(_MODEL_FILES, _OPTIMIZER_FILES),
    dialect=Dialect.MEGATRON_LM,
    holds=Holds.STATE | Holds.CONFIG | Holds.FILES,
    options=("tp", "pp", "ep"),
)
