"""What trainers save beside the weights: an optimizer, a schedule, a record of the run.

A *save* is everything that a trainer writes at one step. Each class here says when one trainer's save is whole and
which files it owns. `latest` and `prune` go by that. An overwrite does not: it replaces only the checkpoint itself.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats import hf, registry
from shardbook.formats.deepspeed.folder import tags_in
from shardbook.formats.distributed import torch_dist
from shardbook.formats.distributed.folder import MARKER, RUN_CONFIG, TRAIN_STATE
from shardbook.formats.format import NONE, WHOLE, Format, Found, matching, unfinished
from shardbook.formats.fsdp import saves as fsdp
from shardbook.formats.megatron_lm import BRIDGE_TRACKER, TRACKER
from shardbook.formats.nemo import detect_sharded
from shardbook.formats.torchfile.loading import torch_load
from shardbook.formats.torchfile.state_dicts import load_dict
from shardbook.formats.yaml_config import read_yaml
from shardbook.storage.location import Location

_DEEPSPEED_FILES = r"latest|zero_to_\w+\.py"


class Trainer:
    """How one trainer lays out a save, which is a folder that holds one or more checkpoints and some other files."""

    name: str
    #: As in `Format`: the file that is written last, and patterns of the files that lie around the checkpoints.
    marker: str | None = None
    owns: tuple[str, ...] = ()
    #: Whether the trainer cannot go on without optimizer state.
    needs_optimizer = True

    def __init__(self) -> None:
        def detect(save: Location) -> Found:
            return self.detect(save) if save.is_dir() else NONE

        self.format = Format(self.name, detect, self.read, marker=self.marker, owns=self.owns, also_owns=self.files)

    def detect(self, save: Location) -> Found:
        """Whether the folder `save` is this trainer's and, if so, whether it is finished."""
        raise NotImplementedError

    def folders(self, save: Location) -> list[str]:
        """The folders that hold a checkpoint of one of our formats, with ``.`` for the save's own."""
        return ["."]

    def parts(self, save: Location) -> list[Checkpoint]:
        """The checkpoints inside a save, with the model's first."""
        return [registry.read(_inside(save, each)) for each in self.folders(save)]

    def record(self, save: Location) -> dict[Any, Any]:
        """What the trainer recorded outside those checkpoints."""
        return {}

    def lacks(self, save: Location) -> list[str] | None:
        """What a save lacks in order to be resumed, going by its files. None where only its content can tell."""
        return None

    def files(self, save: Location) -> Iterator[str]:
        """The save's files that `owns` does not describe."""
        for each in self.folders(save):
            yield from (f"{each}/{file}".removeprefix("./") for file in registry.own_files(_inside(save, each)))

    def read(self, save: Location) -> Checkpoint:
        """The model. FSDP's per-rank files are not among the `parts`, since it takes long to open them all."""
        return next(iter(self.parts(save)), None) or registry.read(save)


def _inside(save: Location, name: str) -> Location:
    return save if name == "." else save / name


def _has(folder: Location, *patterns: str) -> bool:
    return next(matching(folder, patterns), None) is not None


def _subfolders(save: Location, pattern: str) -> list[str]:
    return [name for name in save.names() if re.fullmatch(pattern, name) and (save / name).is_dir()]


def _without(save: Location, name: str) -> Found:
    return unfinished(f"{save} is an unfinished save: {name}, which is written after the weights, is missing.")


def load_record(file: Location) -> dict[Any, Any]:
    """The dict in a small ``torch.save`` file, or an empty one if there is no such file."""
    return load_dict(file, lazy=False) if file.is_file() else {}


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


_STATE, _ARGUMENTS, _INCOMPLETE = "trainer_state.json", "training_args.bin", "checkpoint-is-incomplete.txt"
_FSDP_MODEL, _FSDP_OPTIMIZER, _DEEPSPEED_TAG = r"pytorch_model_fsdp_\d+", r"optimizer_\d+", r"global_step\d+"
_LOOSE_WEIGHTS = (r"(adapter_)?model\.safetensors", r"(adapter_model|pytorch_model(_fsdp)?)\.bin")
_OPTIMIZER_FILES = r"optimizer(_\d+(_rank\d+)?)?\.(pt|bin)(_[\d_]+)?|rank\d+-of-\d+-optimizer\.pt"
_ADAPTER_FILES = r"adapter_model\.(safetensors|bin)|adapter_config\.json"


class _Transformers(Trainer):
    name, marker = "transformers' Trainer", _STATE
    owns = (
        *map(re.escape, (_STATE, _ARGUMENTS, _INCOMPLETE, "scheduler.pt", "scaler.pt", "user_content.pt")),
        r"rng_state(_\d+)?\.pth|pytorch_model_fsdp(_\d+)?(_rank\d+)?\.bin",
        _OPTIMIZER_FILES,
        _ADAPTER_FILES,
        _DEEPSPEED_FILES,
        *hf.EXTRAS,
    )

    def detect(self, save: Location) -> Found:
        names = save.names()
        if {_STATE, _ARGUMENTS, _INCOMPLETE, "pytorch_model_fsdp_0"}.isdisjoint(names):
            return NONE
        if _INCOMPLETE in names or save.name.startswith("tmp-checkpoint-"):
            return unfinished(f"{save} is an unfinished save: the Trainer has marked it so.")
        if _STATE in names:
            return WHOLE
        # Under any other name, this is what `save_model` or accelerate wrote.
        return _without(save, _STATE) if re.fullmatch(r"checkpoint-\d+", save.name) else NONE

    def folders(self, save: Location) -> list[str]:
        return _subfolders(save, f"{_FSDP_MODEL}|{_FSDP_OPTIMIZER}|{_DEEPSPEED_TAG}")

    def parts(self, save: Location) -> list[Checkpoint]:
        model = [registry.read(save, [hf.FORMAT])] if hf.detect(save) == WHOLE else []
        loose = [] if model else list(matching(save, _LOOSE_WEIGHTS))[:1]
        folders = self.folders(save)[::-1]  # the model sorts after the optimizer
        return model + [registry.read(save / name) for name in (*loose, *folders)]

    def record(self, save: Location) -> dict[Any, Any]:
        record = (save / _STATE).file().read_json()
        if (save / _ARGUMENTS).is_file():
            record["args"] = getattr(torch_load((save / _ARGUMENTS).file()), "state", None)
        if (save / "adapter_config.json").is_file():
            record["base_model"] = (save / "adapter_config.json").file().read_json().get("base_model_name_or_path")
        return record

    def lacks(self, save: Location) -> list[str]:
        """The schedule counts too: without it, the Trainer ignores the optimizer's state, and says nothing."""
        has_deepspeed = bool(_subfolders(save, _DEEPSPEED_TAG))
        has_model = _has(save, *_LOOSE_WEIGHTS, r"pytorch_model_fsdp.*\.bin", ".+/" + _ADAPTER_FILES)
        needed = {
            "weights": has_deepspeed or has_model or hf.detect(save) == WHOLE or _subfolders(save, _FSDP_MODEL),
            "optimizer": has_deepspeed or _has(save, _OPTIMIZER_FILES) or _subfolders(save, _FSDP_OPTIMIZER),
            # DeepSpeed may keep the schedule itself. Then the generators' state is what marks a full save.
            "schedule": (save / "scheduler.pt").is_file() or (has_deepspeed and _has(save, r"rng_state(_\d+)?\.pth")),
        }
        return [what for what, is_there in needed.items() if not is_there]

    def files(self, save: Location) -> Iterator[str]:
        yield from hf.FORMAT.files(save)
        if _has(save, _ADAPTER_FILES) and (save / "README.md").is_file():
            card = (save / "README.md").file().head(1 << 16)
            yield from ["README.md"] if b"library_name: peft" in card else []  # peft writes one with every adapter
        yield from super().files(save)


class _Accelerate(Trainer):
    """accelerate's ``save_state`` under FSDP."""

    name = "accelerate"
    _WEIGHTS = r"pytorch_model_fsdp(_\d+)?(_rank\d+)?\.bin"
    _STATES = r"(scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    owns = (_WEIGHTS, _OPTIMIZER_FILES, _STATES)

    def detect(self, save: Location) -> Found:
        is_sharded = _has(save, self._WEIGHTS) or _subfolders(save, _FSDP_MODEL)
        return WHOLE if is_sharded and registry.identify(save)[0] is fsdp.FORMAT else NONE

    def folders(self, save: Location) -> list[str]:
        return _subfolders(save, f"{_FSDP_MODEL}|{_FSDP_OPTIMIZER}")

    def parts(self, save: Location) -> list[Checkpoint]:
        return [registry.read(save), *(registry.read(save / name) for name in _subfolders(save, _FSDP_OPTIMIZER))]

    def lacks(self, save: Location) -> list[str]:
        needed = {
            "optimizer": _has(save, _OPTIMIZER_FILES) or _subfolders(save, _FSDP_OPTIMIZER),
            "random states": _has(save, r"random_states_\d+\.pkl"),  # which are written last
        }
        return [what for what, is_there in needed.items() if not is_there]


class _DeepSpeed(Trainer):
    """DeepSpeed when each save has a folder of its own, as under Lightning."""

    name, marker, owns = "DeepSpeed", "latest", (_DEEPSPEED_FILES,)
    needs_optimizer = False

    def detect(self, save: Location) -> Found:
        if (save / "latest").is_file():
            return WHOLE if len(tags_in(save)) == 1 else NONE
        return _without(save, "latest") if save.name.endswith(".ckpt") and (save / "checkpoint").is_dir() else NONE

    def folders(self, save: Location) -> list[str]:
        return tags_in(save)


class _Lightning(Trainer):
    """Lightning's FSDP and model-parallel strategies."""

    name, marker, owns = "Lightning", "meta.pt", (r"meta\.pt",)

    def detect(self, save: Location) -> Found:
        if (save / MARKER).is_file() or not (save.name.endswith(".ckpt") or (save / "meta.pt").is_file()):
            return NONE
        found = torch_dist.detect(save)
        return _without(save, "meta.pt") if found == WHOLE and not (save / "meta.pt").is_file() else found

    def record(self, save: Location) -> dict[Any, Any]:
        return load_record(save / "meta.pt")


class _Bridge(Trainer):
    name, marker = "Megatron-Bridge", TRAIN_STATE
    owns = (r"train_state\.pt|run_config\.yaml", *(f"tokenizer/{pattern}" for pattern in hf.EXTRAS))

    def detect(self, save: Location) -> Found:
        if (save / TRAIN_STATE).is_file():
            return detect_sharded(save)
        # A run may have begun under Megatron-LM, whose saves are whole without that file.
        in_run = re.fullmatch(r"iter_\d+", save.name) and (save.parent / BRIDGE_TRACKER).is_file()
        return _without(save, TRAIN_STATE) if in_run and _is_past_the_tracker(save) else NONE

    def record(self, save: Location) -> dict[Any, Any]:
        config = read_yaml((save / RUN_CONFIG).file()) if (save / RUN_CONFIG).is_file() else {}
        sections = [config.get(name) for name in ("rng", "optimizer", "logger", "checkpoint")]
        return {"args": {name: value for each in sections if isinstance(each, dict) for name, value in each.items()}}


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


class _Verl(Trainer):
    """verl saves each *role*, the actor and the critic, in a subfolder. Fine-tuning uses the save's own folder."""

    name = "verl"
    owns = (r"data(_\d+)?\.pt", *_ROLE_FILES, *(f"actor|critic/{pattern}" for pattern in _ROLE_FILES))
    needs_optimizer = False

    def _roles(self, save: Location) -> list[str]:
        return _subfolders(save, "actor|critic") or ["."]

    def folders(self, save: Location) -> list[str]:
        names = (f"{role}/{each}".removeprefix("./") for role in self._roles(save) for each in _ROLE_CHECKPOINTS)
        return [name for name in names if (save / name).is_dir()]

    def _checkpoints(self, save: Location) -> list[str]:
        """The `folders` that hold tensors. Unless asked, verl puts only a config in ``huggingface``."""
        return [name for name in self.folders(save) if name.endswith("dist_ckpt") or hf.detect(save / name) == WHOLE]

    def parts(self, save: Location) -> list[Checkpoint]:
        return [registry.read(save / name) for name in self._checkpoints(save)]

    def detect(self, save: Location) -> Found:
        if not _VERL_SAVE.fullmatch(save.name):
            return NONE
        roles = [_inside(save, role) for role in self._roles(save)]
        if roles == [save] and not (self._checkpoints(save) or _has(save, _RANK_FILE.pattern)):
            return NONE
        for role in roles:
            kinds = Counter((match[1], int(match[2])) for match in map(_RANK_FILE.fullmatch, role.names()) if match)
            for (kind, ranks), written in kinds.items():
                if written < ranks:
                    reason = f"not all {ranks} ranks have written their {kind} file"
                    return unfinished(f"{role} is an unfinished save: {reason}.")
        for name in self._checkpoints(save):
            if name.endswith("dist_ckpt") and (found := detect_sharded(save / name)) != WHOLE:
                return found
        return _without(save, "data.pt") if not _has(save, r"data(_\d+)?\.pt") and _is_past_the_tracker(save) else WHOLE

    def lacks(self, save: Location) -> list[str] | None:
        # verl keeps old actors and old critics for different lengths of time, so the newest saves show the roles.
        newest = sorted(filter(_VERL_SAVE.fullmatch, save.parent.names()), key=lambda name: (len(name), name))[-3:]
        in_run = {role for name in newest if (save.parent / name).is_dir() for role in self._roles(save.parent / name)}
        lacking = sorted(in_run.difference(self._roles(save), "."))
        if any(name.endswith("dist_ckpt") for name in self.folders(save)):
            return lacking or None
        for role in self._roles(save):
            kinds = {match[1] for match in map(_RANK_FILE.fullmatch, _inside(save, role).names()) if match}
            needed = {"model": "weights", "optim": "optimizer", "extra_state": "schedule"}
            lacking += [f"{role}'s {what}".removeprefix(".'s ") for kind, what in needed.items() if kind not in kinds]
        return lacking


class _Torchtitan(Trainer):
    """Its last save holds only the model unless it is told otherwise, and its step 0 is a seed to start from."""

    name, marker = "torchtitan", torch_dist.INDEX

    def detect(self, save: Location) -> Found:
        is_plain_dcp = re.fullmatch(r"step-0*[1-9]\d*", save.name) and not (save / MARKER).is_file()
        return torch_dist.detect(save) if is_plain_dcp else NONE


class _Loop(Trainer):
    """Any other loop that puts an optimizer's file beside the weights, as accelerate's ``save_state`` does."""

    OPTIMIZER = r"optim(izer)?(_state)?(_\d+)?\.(pt|pth|bin)"
    WEIGHTS = r"(pytorch_|adapter_)?model\.(pt|pth|bin|safetensors)"
    name = "a training loop"
    owns = (OPTIMIZER, WEIGHTS, r"((lr_)?scheduler|scaler|sampler|rng_state|random_states)(_\d+)?\.(pt|pth|bin|pkl)")

    def detect(self, save: Location) -> Found:
        is_save = _has(save, self.OPTIMIZER) and (registry.identify(save)[1] == WHOLE or _has(save, self.WEIGHTS))
        return WHOLE if is_save else NONE

    def parts(self, save: Location) -> list[Checkpoint]:
        is_whole = registry.identify(save)[1] == WHOLE
        return [registry.read(save if is_whole else save / next(matching(save, [self.WEIGHTS])))]

    def lacks(self, save: Location) -> list[str]:
        return []


#: Asked in this order.
TRAINERS = {
    each.name: each()
    for each in (_Transformers, _Verl, _Bridge, _DeepSpeed, _Lightning, _Accelerate, _Loop, _Torchtitan)
}


def _ask_trainers(location: Location) -> tuple[Format | None, Found]:
    found = (registry.identify(location, [trainer.format]) for trainer in TRAINERS.values())
    return next((each for each in found if each[0]), (None, NONE))


def identify_save(location: Location) -> tuple[Format | None, Found]:
    """As `registry.identify`, but the trainers are asked first: whole weights may be part of an unfinished save."""
    format, found = _ask_trainers(location)
    return (format, found) if format else registry.identify(location)


def files_of_save(folder: Location) -> list[str]:
    """The relative names of the files that belong to the save in `folder`."""
    format, _ = _ask_trainers(folder)
    return format.files(folder) if format else registry.own_files(folder)
