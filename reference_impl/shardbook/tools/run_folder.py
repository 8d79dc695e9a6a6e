"""What the names in a run's folder say, under the conventions of NeMo, Lightning, Megatron-LM and DeepSpeed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats import registry
from shardbook.formats.zero_folder import is_tag_folder, pointed_tags
from shardbook.storage.commit import STAGING_NAME, holds_checkpoint
from shardbook.storage.location import Location

TRACKER = "latest_checkpointed_iteration.txt"
#: The formats that are exported for inference, and that no trainer resumes from.
_EXPORTS = ("nemo", "qnemo")
_SUFFIX = re.compile(r"\.(ckpt|pt|pth|safetensors|nemo)$")
_RANK_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")
_REPLACED = re.compile(r"\.(.*)\.replaced", re.DOTALL)
# `iter_0000006`, `global_step6`, `run-step-6`, `checkpoint-6`, `6`.
_COUNTED = re.compile(r"((?:.*[-_.])?(?:iter|iteration|step|checkpoint|ckpt)[-_]?|)(\d{1,18})", re.ASCII)
# Lightning's `name--val_loss=4.53-step=6-consumed_samples=24.0`, with `-v1` if the name was taken.
_METRIC = r"\w+=(?:-?[\d.]+(?:e[-+]?\d+)?|nan|inf)"
_METRICS = re.compile(rf"([^=]*?){_METRIC}(?:-{_METRIC})*(?:-last)?(?:-v\d+)?", re.ASCII)
_STEP = re.compile(r"(?<![^-_.])(?:step|iter|iteration)[-_=]?(\d{1,18})(?![^-_.])", re.ASCII)
_PART_OF_A_SAVE = re.compile(
    r".*\.(distcp|staging)|common\.pt|\.metadata|metadata\.json|shardbook\.json|(mp|tp)_rank_.*|weights|context"
)


@dataclass(frozen=True)
class Entry:
    """Something in a run's folder that is a checkpoint, or was on its way to becoming one."""

    name: str
    location: Location
    #: The step in its name or, failing that, in its content.
    step: int | None = None
    #: What its name shares with the other saves of its run, or None if somebody named it by hand.
    series: str | None = None
    #: Why it cannot be used, if its name or a marker already says so.
    unfinished: str | None = None
    #: Why it is not one of the run's training checkpoints, though it may be whole.
    aside: str | None = None
    #: The files that belong to it besides `location`: other ranks' and the EMA weights.
    companions: tuple[Location, ...] = ()

    @property
    def is_last_copy(self) -> bool:
        """Whether it is Lightning's resume point, which often repeats another checkpoint."""
        return bool(re.search(r"(^|-)last(-v\d+)?$", _stem(self.name)))


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def step_in_name(name: str) -> int | None:
    """The 6 in ``iter_0000006`` or ``gpt--val_loss=4.53-step=6-consumed_samples=24.0``."""
    if counted := _COUNTED.fullmatch(_stem(name)):
        return int(counted[2])
    steps = _STEP.findall(_stem(name))
    return int(steps[-1]) if steps else None


def step_of(checkpoint: Checkpoint) -> int | None:
    """The step that a checkpoint records, or else the one in its name."""
    named = None if checkpoint.location is None else step_in_name(checkpoint.location.name)
    return checkpoint.step if checkpoint.step or named is None else named  # a .ckpt that has no step says 0


def _series(name: str) -> str | None:
    match = _COUNTED.fullmatch(_stem(name)) or _METRICS.fullmatch(_stem(name))
    return match[1] if match else None


def tracked_names(run: Location) -> dict[str, str]:
    """The checkpoints that Megatron-LM and DeepSpeed would resume from, each with the file that says so."""
    tracked = {}
    try:
        tracked = dict.fromkeys(pointed_tags(run), "`latest`")
        if (run / TRACKER).is_file():
            text = (run / TRACKER).file().read_text().strip()
            tracked[f"iter_{int(text):07d}" if re.fullmatch(r"[0-9]{1,18}", text) else text] = TRACKER
    except CheckpointError:
        pass  # a pointer that cannot be read points at nothing
    return tracked


def survey(run: Location) -> list[Entry]:
    """The entries of `run`, newest first. Reads names, and the metadata of those whose names have no step."""
    if not run.is_dir():
        raise CheckpointError(f"{run} is not a folder. Give the folder that the run saves its checkpoints in.")
    if holds_checkpoint(run) or is_tag_folder(run):
        raise CheckpointError(f"{run} is itself a checkpoint. Give the folder that holds it, {run.parent}.")
    places = _places(run)
    entries = [entry for name in places for entry in _entry(name, places)]
    # At one step, the resume point comes first: it is the one that the trainer itself would take.
    return sorted(entries, key=lambda entry: (-1 if entry.step is None else entry.step, entry.is_last_copy))[::-1]


def _places(run: Location) -> dict[str, list[Location]]:
    """Where each name lies: in `run` itself or, for NeMo's per-rank files, once in each rank's folder."""
    places: dict[str, list[Location]] = {}
    for child in run.children():
        if _RANK_FOLDER.fullmatch(child.name) and child.is_dir():
            for file in child.children():
                if file.name.endswith(".ckpt"):
                    places.setdefault(file.name, []).append(file)
        elif (waiting := _REPLACED.fullmatch(child.name)) and not (run / waiting[1]).exists():
            places[waiting[1]] = [run / waiting[1]]
        else:
            places.setdefault(child.name, []).insert(0, child)
    return places


def _entry(name: str, places: dict[str, list[Location]]) -> Iterator[Entry]:
    location, *other_ranks = places[name]
    stem = _stem(name)
    if staging := STAGING_NAME.fullmatch(name):
        if not _stem(staging[1]).endswith("-averaged"):
            yield Entry(name, location, step_in_name(staging[1]), unfinished="a save that is running, or was killed")
        return
    if name.endswith("-unfinished"):
        if name.removesuffix("-unfinished") not in map(_stem, places):
            yield Entry(name, location, step_in_name(name), unfinished="the marker of a save that left nothing else")
        return
    if name.startswith(".") or not _is_a_save(location, numbered=_series(name) is not None):
        return
    ema = [each for suffix in ("", ".ckpt") for each in places.get(f"{stem}-EMA{suffix}", ())]
    entry = Entry(name, location, step_in_name(name), _series(name), companions=(*other_ranks, *ema))
    if stem.endswith("-EMA"):
        yield replace(entry, aside="the EMA companion of another checkpoint")
    elif stem.endswith("-averaged"):
        yield replace(entry, step=None, aside="an earlier average")
    elif name.endswith(".nemo"):
        yield replace(entry, aside="an exported model")
    elif f"{stem}-unfinished" in places:
        yield replace(entry, unfinished=f"its save is not finished: {stem}-unfinished is still there")
    elif location.is_dir() and os.access(str(location), os.R_OK) and all(map(STAGING_NAME.fullmatch, location.names())):
        yield replace(entry, unfinished="its save has only just begun, or was killed")
    else:
        yield entry if entry.step is not None else _with_stored_step(entry)


def _is_a_save(location: Location, numbered: bool) -> bool:
    if location.is_file():
        return bool(_SUFFIX.search(location.name)) and (numbered or location.name.endswith((".ckpt", ".nemo")))
    if not location.is_dir():
        return numbered and location.name not in location.parent.names()  # between the two renames of an overwrite
    try:
        names = location.names()
    except CheckpointError:
        return numbered
    if holds_checkpoint(location) or is_tag_folder(location) or any(map(_PART_OF_A_SAVE.fullmatch, names)):
        return True
    return numbered and (not names or any((child / ".zarray").is_file() for child in location.children()))


def _with_stored_step(entry: Entry) -> Entry:
    try:
        checkpoint = registry.open(entry.location)
    except CheckpointError as error:
        return replace(entry, unfinished=str(error))
    aside = reason_to_set_aside(checkpoint)
    if aside is None and checkpoint.step is None and entry.name != "release" and not entry.is_last_copy:
        aside = "it has no step, in its name or inside"
    return replace(entry, step=checkpoint.step, aside=aside)


def reason_to_set_aside(checkpoint: Checkpoint) -> str | None:
    """Why a whole checkpoint is not one that its run saved while training."""
    if "average" in checkpoint.notes:
        return "an earlier average"
    return "an exported model" if checkpoint.format in _EXPORTS else None
