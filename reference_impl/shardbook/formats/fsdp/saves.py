"""Where verl, accelerate and transformers' Trainer put a model that FSDP trained, and the config that goes with it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardbook import limits
from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats import hf
from shardbook.formats.distributed import torch_dist
from shardbook.formats.format import NONE, WHOLE, Format, Found, Holds, matching
from shardbook.formats.fsdp.shards import join
from shardbook.formats.lightning import ckpt
from shardbook.formats.torchfile.loading import may_be_one_ranks
from shardbook.formats.torchfile.state_dicts import recorded_step, tensors_and_objects
from shardbook.objects import Objects
from shardbook.storage.location import Location
from shardbook.text import count

#: accelerate's names for its first model: a DCP folder, and a full state dict.
_FOLDER, _FULL = "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"
_MODEL_RANK_FILE = re.compile(r"model_world_size_\d{1,9}_rank_\d{1,9}\.pt|pytorch_model_fsdp(_0)?_rank\d{1,9}\.bin")
_ANY_RANK_FILE = re.compile(r"(.*rank[-_]?)(\d{1,9})(\D.*|)", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,9})_")
_SAVE = re.compile(r"(?:global_step_|checkpoint-)(\d{1,18})")
#: In verl, the folder of the model that is trained to be used, and the one within it for the config and tokenizer.
_ACTOR, _HF_FILES = "actor", "huggingface"


def detect(location: Location) -> Found:
    if location.is_file():  # one that holds only whole tensors is an ordinary ``torch.save`` file
        return WHOLE if _ANY_RANK_FILE.fullmatch(location.name) and may_be_one_ranks(location.file()) else NONE
    return WHOLE if location.is_dir() and _models(_holder(location)) else NONE


def _holder(save: Location) -> Location:
    return save / _ACTOR if (save / _ACTOR).is_dir() and not _models(save) else save


def _models(folder: Location) -> list[str]:
    """A name for each model in `folder`. Of the files of its ranks, any one stands for all."""
    names = [name for name in folder.names() if name in (_FOLDER, _FULL) or _MODEL_RANK_FILE.fullmatch(name)]
    return sorted({_ANY_RANK_FILE.sub(r"\1\3", name): name for name in sorted(names, reverse=True)}.values())


def _rank_files(file: Location) -> dict[int, Location]:
    """The files whose names differ from this one's only in the rank. None may be missing."""
    ((before, _, after),) = _ANY_RANK_FILE.findall(file.name)
    files: dict[int, Location] = {}
    for match in filter(None, map(_ANY_RANK_FILE.fullmatch, file.parent.names())):
        if (match[1], match[3]) == (before, after):
            files[int(match[2])] = file.parent / match[0]
    stated = _WORLD_SIZE.search(file.name)
    world_size = int(stated[1]) if stated else max(files) + 1
    limits.enforce(f"The number of ranks in the name of {file}", world_size, limits.RANKS)
    if missing := [f"{before}{rank}{after}" for rank in range(world_size) if rank not in files]:
        raise DamagedCheckpointError(
            f"{file.parent} lacks {some(missing, 3)}, and each rank's file holds a part of the model. "
            "If each node saved to its own disk, copy their files into one folder."
        )
    if max(files) >= world_size:
        raise DamagedCheckpointError(f"{files[max(files)]} cannot be the file of one of {world_size} ranks.")
    return files


def _read_ranks(file: Location) -> Checkpoint:
    files = _rank_files(file)
    is_model = _MODEL_RANK_FILE.fullmatch(file.name)
    entries, problems = join(files, file.parent)
    tensors, rest = tensors_and_objects(entries)
    if not tensors:
        raise CheckpointError(f"{file} is a torch.save file, but holds no tensors: only {some(entries)}.")
    extra_state = {name: each for name, each in rest.items() if name.endswith("_extra_state")}
    common = {name: each for name, each in rest.items() if name not in extra_state}
    names, used = file.parent.names(), {each.name for each in files.values()}
    details = {"weights": f"joined from the files of {count(len(files), 'rank')}"}
    if has_optimizer := bool(is_model) and any(name.startswith("optim_world_size_") for name in names):
        details["not read"] = "the optimizer's files, which do not name their weights"
    return Checkpoint(
        "fsdp",
        tensors,
        common,
        Objects(extra_state),
        step=recorded_step(common),
        location=file.parent if is_model else file,
        details=details,
        problems=problems,
        unread=[name for name in filter(_MODEL_RANK_FILE.fullmatch, names) if name not in used],
        has_unread_optimizer=has_optimizer,
    )


def read(location: Location) -> Checkpoint:
    if location.is_file():
        checkpoint = _read_ranks(location)
        return _described(checkpoint, location.parent) if _MODEL_RANK_FILE.fullmatch(location.name) else checkpoint
    folder = _holder(location)
    name, *others = _models(folder)
    if others:
        raise CheckpointError(f"{folder} holds several models: {some([name, *others])}. Give the one that you mean.")
    if name == _FOLDER and (found := torch_dist.detect(folder / name)) != WHOLE:
        raise DamagedCheckpointError(found.reason or f"{folder / name} holds no checkpoint: its save was cut off.")
    checkpoint = {_FOLDER: torch_dist.read, _FULL: ckpt.read}.get(name, _read_ranks)(folder / name)
    inside = name if name in (_FOLDER, _FULL) else "" if folder is location else _ACTOR
    details = checkpoint.details | ({"read from": inside} if inside else {})
    return replace(_described(checkpoint, folder), format="fsdp", location=location, details=details)


def _described(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    """With the config and the step that the names around it give."""
    checkpoint = _with_hf_files(checkpoint, folder)
    save = _SAVE.fullmatch(folder.name) or _SAVE.fullmatch(folder.parent.name)
    step = int(save[1]) if save and checkpoint.step is None else checkpoint.step
    return replace(checkpoint, step=step, dialect=Dialect.TRANSFORMERS if checkpoint.config else None)


def _hf_folder(folder: Location) -> Location | None:
    """Where a Hugging Face config is. Early versions of verl put it beside the weights, as the Trainer does."""
    return next((each for each in (folder / _HF_FILES, folder) if (each / hf.CONFIG).is_file()), None)


def _with_hf_files(checkpoint: Checkpoint, folder: Location) -> Checkpoint:
    described = _hf_folder(folder)
    config = (described / hf.CONFIG).file().read_json() if described else {}
    files = described or folder
    names = matching(files, [*hf.EXTRAS, *[r".*\.py"] * ("auto_map" in config)])
    artifacts = {**checkpoint.artifacts, **{name: (files / name).file() for name in names}}
    return replace(checkpoint, config=config if "model_type" in config else checkpoint.config, artifacts=artifacts)


def with_config_beside(checkpoint: Checkpoint) -> Checkpoint:
    """Add the config that lies beside a trainer's file or folder that opens by itself, as DCP or ``torch.save``."""
    place = checkpoint.location
    is_inside = place and (place.name in (_FOLDER, _FULL) or _MODEL_RANK_FILE.fullmatch(place.name))
    return _with_hf_files(checkpoint, place.parent) if place and is_inside and not checkpoint.config else checkpoint


def _owned(save: Location) -> Iterator[str]:
    folder = _holder(save)
    if not _models(folder):
        return
    names = list(matching(folder, [_MODEL_RANK_FILE.pattern, re.escape(_FULL), r"fsdp_config\.json"]))
    names += [f"{_FOLDER}/{name}" for name in torch_dist.FORMAT.files(folder / _FOLDER)]
    if described := _hf_folder(folder):
        names.append(hf.CONFIG if described is folder else f"{_HF_FILES}/{hf.CONFIG}")
    yield from (name if folder is save else f"{_ACTOR}/{name}" for name in names)


# A trainer's export lies in the same folder as the shards that it resumes from, so an overwrite leaves those alone.
FORMAT = Format(
    "fsdp", detect, read, also_owns=_owned, holds=Holds.STATE | Holds.CONFIG | Holds.FILES, is_replaceable=False
)
