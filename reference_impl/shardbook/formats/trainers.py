"""What trainers put around a checkpoint in one save: an optimizer, a schedule, a record of the run.

Each is a `Format` too, which says when such a save is whole and which files it owns. A run's folder is read with these.
An overwrite is not: it replaces the checkpoint, and leaves the trainer's files.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats import hf, registry
from shardbook.formats.deepspeed.folder import is_tag_folder
from shardbook.formats.distributed import torch_dist
from shardbook.formats.distributed.folder import MARKER
from shardbook.formats.format import NONE, WHOLE, Format, Found, matching, unfinished
from shardbook.formats.megatron_lm import TRACKER
from shardbook.formats.nemo import detect_sharded
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.state_dicts import require_dict
from shardbook.formats.yaml_config import read_yaml
from shardbook.storage.location import Location

BRIDGE_TRACKER = "latest_train_state.pt"
_DEEPSPEED_FILES = (r"latest|zero_to_\w+\.py",)


class Trainer(NamedTuple):
    format: Format
    #: The checkpoints inside a save, with the model's first.
    parts: Callable[[Location], list[Checkpoint]]
    #: What the trainer recorded outside them.
    record: Callable[[Location], dict[Any, Any]]
    #: What a save lacks in order to be resumed, going by its files. None where only its content can tell.
    lacks: Callable[[Location], list[str] | None]
    #: Whether the trainer cannot go on without optimizer state.
    needs_optimizer: bool


def _trainer(
    name: str,
    detect: Callable[[Location], Found],
    owns: tuple[str, ...],
    inner: Callable[[Location], Iterable[str]],
    *,
    also_owns: Callable[[Location], Iterable[str]] = lambda save: (),
    parts: Callable[[Location], list[Checkpoint]] | None = None,
    record: Callable[[Location], dict[Any, Any]] = lambda save: {},
    lacks: Callable[[Location], list[str] | None] = lambda save: None,
    needs_optimizer: bool = True,
    marker: str | None = None,
) -> Trainer:
    """`inner` gives the folders that hold a checkpoint of one of our formats, with ``.`` for the save's own."""

    def open_parts(save: Location) -> list[Checkpoint]:
        return parts(save) if parts else [registry.read(_inside(save, each)) for each in inner(save)]

    def read(save: Location) -> Checkpoint:
        if opened := open_parts(save):
            return opened[0]
        raise CheckpointError(
            f"{save} is a save of {name}, whose weights are in per-rank files that Shardbook cannot join. "
            "Export them with the trainer's own tool first."
        )

    def inner_files(save: Location) -> Iterator[str]:
        yield from also_owns(save)
        for each in inner(save):
            yield from (f"{each}/{file}".removeprefix("./") for file in registry.own_files(_inside(save, each)))

    def detect_folder(save: Location) -> Found:
        return detect(save) if save.is_dir() else NONE

    format = Format(name, detect_folder, read, marker=marker, owns=owns, also_owns=inner_files)
    return Trainer(format, open_parts, record, lacks, needs_optimizer)


def _inside(save: Location, name: str) -> Location:
    return save if name == "." else save / name


def _has(folder: Location, *patterns: str) -> bool:
    return next(matching(folder, patterns), None) is not None


def _folders(save: Location, pattern: str) -> list[str]:
    return [name for name in save.names() if re.fullmatch(pattern, name) and (save / name).is_dir()]


def _without(save: Location, name: str) -> Found:
    return unfinished(f"{save} is an unfinished save: {name}, which is written after the weights, is missing.")


def load_record(file: Location) -> dict[Any, Any]:
    """The dict in a small ``torch.save`` file, or an empty one if there is no such file."""
    return require_dict(torch_load(file.file()), file) if file.is_file() else {}


def tracked_step(run: Location) -> int | None:
    """The step that the tracker file of Megatron-LM, Megatron-Bridge or verl names."""
    with contextlib.suppress(CheckpointError):
        if re.fullmatch(r"[0-9]{1,18}", text := (run / TRACKER).file().read_text().strip()):
            return int(text)
    return None


def _is_past_the_tracker(save: Location) -> bool:
    """Whether the run's tracker file, which is updated after each save, has yet to reach this one."""
    step, tracked = re.search(r"\d{1,18}$", save.name), tracked_step(save.parent)
    return step is None or tracked is None or int(step[0]) > tracked


# transformers' Trainer

_STATE, _ARGUMENTS, _INCOMPLETE = "trainer_state.json", "training_args.bin", "checkpoint-is-incomplete.txt"
_FSDP_FOLDERS, _TAGS = r"pytorch_model_fsdp_\d+|optimizer_\d+", r"global_step\d+"
_LOOSE_WEIGHTS = (r"(adapter_)?model\.safetensors", r"(adapter_model|pytorch_model(_fsdp)?)\.bin")
_OPTIMIZER_FILES = r"optimizer(_\d+(_rank\d+)?)?\.(pt|bin)(_[\d_]+)?|rank\d+-of-\d+-optimizer\.pt"
_ADAPTER_FILES = r"adapter_model\.(safetensors|bin)|adapter_config\.json"


def _detect_transformers(save: Location) -> Found:
    names = save.names()
    if not ({_STATE, _ARGUMENTS, _INCOMPLETE}.intersection(names) or "pytorch_model_fsdp_0" in names):
        return NONE
    if _INCOMPLETE in names or save.name.startswith("tmp-checkpoint-"):
        return unfinished(f"{save} is an unfinished save: the Trainer has marked it so.")
    if _STATE in names:
        return WHOLE
    # Under any other name, this is what `save_model` or accelerate wrote.
    return _without(save, _STATE) if re.fullmatch(r"checkpoint-\d+", save.name) else NONE


def _transformers_parts(save: Location) -> list[Checkpoint]:
    model = [registry.read(save, [hf.FORMAT])] if hf.detect(save) == WHOLE else []
    loose = [] if model else list(matching(save, _LOOSE_WEIGHTS))[:1]
    folders = _folders(save, f"{_FSDP_FOLDERS}|{_TAGS}")[::-1]  # the model sorts after the optimizer
    return model + [registry.read(save / name) for name in (*loose, *folders)]


def _transformers_record(save: Location) -> dict[Any, Any]:
    record = (save / _STATE).file().read_json()
    if (save / _ARGUMENTS).is_file():
        record["args"] = getattr(torch_load((save / _ARGUMENTS).file()), "state", None)
    if (save / "adapter_config.json").is_file():
        record["base_model"] = (save / "adapter_config.json").file().read_json().get("base_model_name_or_path")
    return record


def _transformers_lacks(save: Location) -> list[str]:
    """Without its schedule, the Trainer ignores the optimizer too, and says nothing."""
    has_deepspeed = bool(_folders(save, _TAGS))
    has_model = _has(save, *_LOOSE_WEIGHTS, r"pytorch_model_fsdp.*\.bin", ".+/" + _ADAPTER_FILES)
    needed = {
        "weights": has_deepspeed or has_model or hf.detect(save) == WHOLE or _folders(save, r"pytorch_model_fsdp_\d+"),
        "optimizer": has_deepspeed or _has(save, _OPTIMIZER_FILES) or _folders(save, r"optimizer_\d+"),
        # DeepSpeed may keep the schedule itself. Then the generators' state is what marks a full save.
        "schedule": (save / "scheduler.pt").is_file() or (has_deepspeed and _has(save, r"rng_state(_\d+)?\.pth")),
    }
    return [what for what, is_there in needed.items() if not is_there]


def _transformers_files(save: Location) -> Iterator[str]:
    yield from hf.FORMAT.files(save)
    if _has(save, _ADAPTER_FILES) and (save / "README.md").is_file():
        card = (save / "README.md").file().head(1 << 16)
        yield from ["README.md"] if b"library_name: peft" in card else []  # peft writes one with every adapter


_TRANSFORMERS = _trainer(
    "transformers' Trainer",
    _detect_transformers,
    owns=(
        *map(re.escape, (_STATE, _ARGUMENTS, _INCOMPLETE, "scheduler.pt", "scaler.pt", "user_content.pt")),
        r"rng_state(_\d+)?\.pth|pytorch_model_fsdp(_\d+)?(_rank\d+)?\.bin",
        _OPTIMIZER_FILES,
        _ADAPTER_FILES,
        *_DEEPSPEED_FILES,
        *hf.EXTRAS,
    ),
    inner=lambda save: _folders(save, f"{_FSDP_FOLDERS}|{_TAGS}"),
    also_owns=_transformers_files,
    parts=_transformers_parts,
    record=_transformers_record,
    lacks=_transformers_lacks,
    marker=_STATE,
)


# DeepSpeed, when each save has a folder of its own, as under Lightning


def _tags(save: Location) -> list[str]:
    return [child.name for child in save.children() if is_tag_folder(child)]


def _detect_deepspeed(save: Location) -> Found:
    if (save / "latest").is_file():
        return WHOLE if len(_tags(save)) == 1 else NONE
    return _without(save, "latest") if save.name.endswith(".ckpt") and (save / "checkpoint").is_dir() else NONE


_DEEPSPEED = _trainer("DeepSpeed", _detect_deepspeed, _DEEPSPEED_FILES, _tags, needs_optimizer=False, marker="latest")


# Lightning's FSDP and model-parallel strategies


def _detect_lightning(save: Location) -> Found:
    if (save / MARKER).is_file() or not (save.name.endswith(".ckpt") or (save / "meta.pt").is_file()):
        return NONE
    found = torch_dist.detect(save)
    return _without(save, "meta.pt") if found == WHOLE and not (save / "meta.pt").is_file() else found


_LIGHTNING = _trainer(
    "Lightning",
    _detect_lightning,
    owns=(r"meta\.pt",),
    inner=lambda save: ".",
    record=lambda save: load_record(save / "meta.pt"),
    marker="meta.pt",
)


# Megatron-Bridge


def _detect_bridge(save: Location) -> Found:
    if (save / "train_state.pt").is_file():
        return detect_sharded(save)
    # A run may have begun under Megatron-LM, whose saves are whole without that file.
    in_run = re.fullmatch(r"iter_\d+", save.name) and (save.parent / BRIDGE_TRACKER).is_file()
    return _without(save, "train_state.pt") if in_run and _is_past_the_tracker(save) else NONE


def _bridge_record(save: Location) -> dict[Any, Any]:
    config = read_yaml((save / "run_config.yaml").file()) if (save / "run_config.yaml").is_file() else {}
    sections = [config.get(name) for name in ("rng", "optimizer", "logger", "checkpoint")]
    return {"args": {name: value for each in sections if isinstance(each, dict) for name, value in each.items()}}


_BRIDGE = _trainer(
    "Megatron-Bridge",
    _detect_bridge,
    owns=(r"train_state\.pt|run_config\.yaml", *(f"tokenizer/{pattern}" for pattern in hf.EXTRAS)),
    inner=lambda save: ".",
    record=_bridge_record,
    marker="train_state.pt",
)


# verl

_VERL_SAVE = re.compile(r"global_step_\d+")
_RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d{1,7})_rank_\d+\.pt")
_ROLE_FILES = (
    _RANK_FILE.pattern,
    r"(fsdp_config|transformer_config|ckpt_contents|lora_train_meta)\.json",
    *(f"{folder}/{each}" for folder in ("huggingface", "model/huggingface") for each in hf.EXTRAS),
    f"lora_adapter/{_ADAPTER_FILES}",
)
_ROLE_CHECKPOINTS = (
    *("dist_ckpt", "model/dist_ckpt", "huggingface", "model/huggingface"),
    *("optimizer/dist_ckpt", "extra/dist_ckpt"),
)


def _roles(save: Location) -> list[str]:
    """Where each model of the job is saved. Fine-tuning has one, which lies in the save's own folder."""
    return _folders(save, "actor|critic") or ["."]


def _verl_folders(save: Location) -> list[str]:
    names = (f"{role}/{each}".removeprefix("./") for role in _roles(save) for each in _ROLE_CHECKPOINTS)
    return [name for name in names if (save / name).is_dir()]


def _verl_checkpoints(save: Location) -> list[str]:
    """Those of `_verl_folders` that hold tensors. Unless asked, verl puts only a config in ``huggingface``."""
    return [name for name in _verl_folders(save) if name.endswith("dist_ckpt") or hf.detect(save / name) == WHOLE]


def _detect_verl(save: Location) -> Found:
    if not _VERL_SAVE.fullmatch(save.name):
        return NONE
    roles = [_inside(save, role) for role in _roles(save)]
    if roles == [save] and not (_verl_checkpoints(save) or _has(save, _RANK_FILE.pattern)):
        return NONE
    for role in roles:
        kinds = [(match[1], int(match[2])) for match in map(_RANK_FILE.fullmatch, role.names()) if match]
        for kind, ranks in dict.fromkeys(kinds):
            if kinds.count((kind, ranks)) < ranks:
                return unfinished(
                    f"{role} is an unfinished save: not all {ranks} ranks have written their {kind} file."
                )
    for name in _verl_checkpoints(save):
        if name.endswith("dist_ckpt") and (found := detect_sharded(save / name)) != WHOLE:
            return found
    return _without(save, "data.pt") if not _has(save, r"data(_\d+)?\.pt") and _is_past_the_tracker(save) else WHOLE


def _verl_lacks(save: Location) -> list[str] | None:
    # verl keeps old actors and old critics for different lengths of time.
    newest = sorted(filter(_VERL_SAVE.fullmatch, save.parent.names()), key=lambda name: (len(name), name))[-3:]
    in_run = {role for name in newest if (save.parent / name).is_dir() for role in _roles(save.parent / name)}
    lacking = sorted(in_run.difference(_roles(save), "."))
    if any(name.endswith("dist_ckpt") for name in _verl_folders(save)):
        return lacking or None
    for role in _roles(save):
        kinds = {match[1] for match in map(_RANK_FILE.fullmatch, _inside(save, role).names()) if match}
        needed = {"model": "weights", "optim": "optimizer", "extra_state": "schedule"}
        lacking += [f"{role}'s {what}".removeprefix(".'s ") for kind, what in needed.items() if kind not in kinds]
    return lacking


_VERL = _trainer(
    "verl",
    _detect_verl,
    owns=(r"data(_\d+)?\.pt", *_ROLE_FILES, *(f"actor|critic/{pattern}" for pattern in _ROLE_FILES)),
    inner=_verl_folders,
    parts=lambda save: [registry.read(save / name) for name in _verl_checkpoints(save)],
    lacks=_verl_lacks,
    needs_optimizer=False,
)


# torchtitan, whose last save holds only the model unless it is told otherwise. Step 0 is a seed to start from.


def _detect_torchtitan(save: Location) -> Found:
    is_plain_dcp = re.fullmatch(r"step-0*[1-9]\d*", save.name) and not (save / MARKER).is_file()
    return torch_dist.detect(save) if is_plain_dcp else NONE


_TORCHTITAN = _trainer("torchtitan", _detect_torchtitan, owns=(), inner=lambda save: ".", marker=torch_dist.INDEX)


# Any other loop that puts an optimizer's file beside the weights, as accelerate's `save_state` does

_LOOP_OPTIMIZER = r"optim(izer)?(_state)?(_\d+)?\.(pt|pth|bin)"
_LOOP_WEIGHTS = r"(pytorch_|adapter_)?model\.(pt|pth|bin|safetensors)"


def _loop_parts(save: Location) -> list[Checkpoint]:
    is_whole = registry.identify(save)[1] == WHOLE
    return [registry.read(save if is_whole else save / next(matching(save, [_LOOP_WEIGHTS])))]


def _detect_loop(save: Location) -> Found:
    is_save = _has(save, _LOOP_OPTIMIZER) and (registry.identify(save)[1] == WHOLE or _has(save, _LOOP_WEIGHTS))
    return WHOLE if is_save else NONE


_LOOP = _trainer(
    "a training loop",
    _detect_loop,
    owns=(
        _LOOP_OPTIMIZER,
        _LOOP_WEIGHTS,
        r"((lr_)?scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)",
    ),
    inner=lambda save: ".",
    parts=_loop_parts,
    lacks=lambda save: [],
)

TRAINERS = {
    each.format.name: each for each in (_TRANSFORMERS, _VERL, _BRIDGE, _DEEPSPEED, _LIGHTNING, _LOOP, _TORCHTITAN)
}


def _trainers_word(location: Location) -> tuple[Format | None, Found]:
    found = (registry.identify(location, [trainer.format]) for trainer in TRAINERS.values())
    return next((each for each in found if each[0]), (None, NONE))


def identify_save(location: Location) -> tuple[Format | None, Found]:
    """As `registry.identify`, but a trainer's word goes first: whole weights may be part of an unfinished save."""
    format, found = _trainers_word(location)
    return (format, found) if format else registry.identify(location)


def files_of_save(folder: Location) -> list[str]:
    """The relative names of the files that belong to the save in `folder`."""
    format, _ = _trainers_word(folder)
    return format.files(folder) if format else registry.own_files(folder)
