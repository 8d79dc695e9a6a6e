"""What the names in a run's folder say: which entries are saves, of which step, and of which series."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats import registry
from shardbook.formats.deepspeed.folder import pointed_tags
from shardbook.formats.format import WHOLE, State
from shardbook.formats.megatron_lm import TRACKER
from shardbook.formats.torchfile.loading import is_torch_file
from shardbook.formats.trainers import BRIDGE_TRACKER, files_of_save, identify_save, load_record, tracked_step
from shardbook.storage.journal import STAGING_NAME, is_bookkeeping
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.reading import settled
from shardbook.storage.staging import REPLACED_NAME
from shardbook.tools.runs.saves import EXPORTED, save_or_flaw

_SUFFIX = re.compile(r"\.(ckpt|pt|pth|safetensors|nemo)$")
_RANK_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")
# `iter_0000006`, `global_step6`, `run-step-6`, `checkpoint-6`, `6`.
_COUNTED = re.compile(r"((?:.*[-_.])?(?:iter|iteration|step|checkpoint|ckpt)[-_]?|)(\d{1,18})", re.ASCII)
# Lightning's `name--val_loss=4.53-step=6-consumed_samples=24.0`, with `-v1` if the name was taken.
_FIELD = re.compile(r"(\w+)=(?:-?[\d.]+(?:e[-+]?\d+)?|nan|inf)", re.ASCII)
_FIELDS = re.compile(rf"[^=]*?{_FIELD.pattern}(?:-{_FIELD.pattern})*(?:-last)?(?:-v\d+)?", re.ASCII)
# The fields whose values change during a run. Any other, such as `seed=1`, may be what tells two runs apart.
_VARYING = re.compile(
    r"(?!(max|num|total|warmup)_)(\w*_)?(step|epoch|iter|iteration|samples|tokens|loss|acc|accuracy|wer|cer|ppl"
    r"|perplexity|bleu|rouge\w*|f1|auc|auroc|score|error|r?mse|mae|m?iou|map|reward|top\d)",
    re.IGNORECASE,
)
_STEP = re.compile(r"(?<![^-_.])(?:step|iter|iteration)[-_=]?(\d{1,18})(?![^-_.])", re.ASCII)
# Anybody's checkpoint, in a format that we know or not: by its ending, or by a word in its path if it is not a log.
_SAVE_ENDING = re.compile(r".*\.(pt|pth|th|ckpt|safetensors|q?nemo|distcp|metadata|zarray)([.-].*)?", re.IGNORECASE)
_SAVE_WORD = re.compile(
    r"ckpt|checkpoint|snapshot|model|weights|optim|state|step|iter|epoch|last|latest|best|^\d+/", re.IGNORECASE
)
_LOG_OR_CODE = re.compile(
    r".*(\.(log|out|err|txt|jsonl?|csv|tsv|ya?ml|toml|md|html|png|jpe?g|svg|pdf|pyc?|ipynb|sh|model|lock)|tfevents.*)"
    r"|(.*/)?(\.[^/]*|README|LICENSE|Thumbs\.db)"
)
INNER_FOLDERS = ("checkpoints", "checkpoint")
_TOOLS = re.compile(r"\..*|site-packages|wandb|lost\+found")
_DEEPEST_SAVE = 6


@dataclass(frozen=True)
class RunEntry:
    """Something in a run's folder that is a checkpoint, or was on its way to becoming one."""

    name: str
    location: Location
    #: The step in its name or, failing that, in its content.
    step: int | None = None
    #: Why it cannot be used, if its name or a marker already says so.
    flaw: str | None = None
    #: Whether that is because its save never finished.
    is_unfinished: bool = False
    #: Why it is not one of the run's training checkpoints, though it may be whole.
    aside: str | None = None
    #: What belongs to it besides `location`: other ranks' files, the EMA weights, NeMo's marker.
    companions: tuple[Location, ...] = ()

    @property
    def is_last_copy(self) -> bool:
        """Whether it is Lightning's resume point, which often repeats another checkpoint."""
        return bool(re.search(r"(^|-)last(-v\d+)?$", _stem(self.name)))


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def step_in_name(name: str) -> int | None:
    """The 6 in ``iter_0000006`` or ``gpt--val_loss=4.53-step=6-consumed_samples=24.0``."""
    if name.startswith("hpc_ckpt_"):  # Lightning counts requeues there
        return None
    if counted := _COUNTED.fullmatch(_stem(name)):
        return int(counted[2])
    steps = _STEP.findall(_stem(name))
    return int(steps[-1]) if steps else None


def step_of(checkpoint: Checkpoint) -> int | None:
    """The step that a checkpoint records, or else the one in its name."""
    named = None if checkpoint.location is None else step_in_name(checkpoint.location.name)
    return checkpoint.step if checkpoint.step or named is None else named  # a .ckpt that has no step says 0


def series(name: str, metrics: Collection[str] = ()) -> str | None:
    """`name` without its step and metrics, which all saves of a run share. None if somebody chose it by hand."""

    def blanked(field: re.Match[str]) -> str:
        return f"{field[1]}=" if _VARYING.fullmatch(field[1]) or field[1] in metrics else field[0]

    stem = _stem(name)
    if counted := _COUNTED.fullmatch(stem):
        return counted[1].replace("tmp-checkpoint-", "checkpoint-") + name.removeprefix(stem)
    return (
        _FIELD.sub(blanked, stem).replace("=-last", "=") + name.removeprefix(stem) if _FIELDS.fullmatch(stem) else None
    )


def tracked_names(run: Location) -> dict[str, str]:
    """The saves that the run's trainer would resume from, each with the file that says so."""
    tracked = dict.fromkeys(pointed_tags(run), "`latest`")
    with contextlib.suppress(CheckpointError, KeyError, TypeError, ValueError):  # an unreadable pointer names nothing
        tracked[f"iter_{int(load_record(run / BRIDGE_TRACKER)['step']):07d}"] = BRIDGE_TRACKER
    with contextlib.suppress(CheckpointError):
        if (step := tracked_step(run)) is None:
            tracked[(run / TRACKER).file().read_text().strip()] = TRACKER
        else:
            is_verl = any(name.startswith("global_step_") for name in run.names())
            tracked[f"global_step_{step}" if is_verl else f"iter_{step:07d}"] = TRACKER
    return tracked


def find_run(directory: PathLike) -> tuple[Location, list[RunEntry]]:
    """The folder that holds a run's saves, and its entries, newest first.

    That is `directory`, or the ``checkpoints`` or ``checkpoint`` in it, as NeMo, Lightning and torchtitan make.
    """
    given = locate(directory)
    if not given.is_dir():
        raise CheckpointError(f"{given} is not a folder. Give the folder that the run saves its checkpoints in.")
    inner = [given / name for name in INNER_FOLDERS if (given / name).is_dir()]
    runs = [(run, _survey(run)) for run in (*inner, given) if run is given or not registry.own_files(run)]

    def newest(run: tuple[Location, list[RunEntry]]) -> int:
        own = [each for each in run[1] if not (each.aside or os.path.islink(str(each.location)))]
        return max((each.step or 0 for each in own if run[0] is not given or each.step is not None), default=-1)

    run, entries = max(runs, key=lambda run: (newest(run), bool(run[1]) and run[0] is not given, bool(run[1])))
    # The Trainer puts the final model beside its saves, so holding a checkpoint does not rule a folder out.
    has_saves = any(series(entry.name) for entry in entries) or tracked_names(run)
    if not has_saves and identify_save(given)[1] == WHOLE and files_of_save(given):
        raise CheckpointError(f"{given} is itself a checkpoint. Give the folder that holds it, {given.parent}.")
    return run, entries


def _survey(run: Location) -> list[RunEntry]:
    """The saves in `run`, newest first. Only those whose names have no step are opened."""
    places = _places(run)
    entries = [entry for name in places if (entry := _entry(name, places))]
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
        elif (waiting := REPLACED_NAME.fullmatch(child.name)) and not (run / waiting[1]).exists():
            places[waiting[1]] = [run / waiting[1]]
        else:
            places.setdefault(child.name, []).insert(0, child)
    return places


def _entry(name: str, places: dict[str, list[Location]]) -> RunEntry | None:
    """What `name` is to the run, or None if it is no save. NeMo's markers and EMA files are matched to their saves."""
    location, *other_ranks = places[name]
    stem = _stem(name)
    if staging := STAGING_NAME.fullmatch(name):
        entry = RunEntry(name, location, step_in_name(staging[1]), "a save that is running, or was killed")
        return None if _stem(staging[1]).endswith("-averaged") else entry
    if name.endswith("-unfinished"):
        entry = RunEntry(name, location, step_in_name(name), "the marker of a save that left nothing else")
        return None if name.removesuffix("-unfinished") in map(_stem, places) else entry
    related = (f"{stem}-EMA", f"{stem}-EMA.ckpt", f"{stem}-unfinished")
    companions = (*other_ranks, *(each for other in related for each in places.get(other, ())))
    entry = RunEntry(name, location, step_in_name(name), companions=companions)
    if name.startswith(".") or not (found := _as_found(entry)):
        return None
    if stem.endswith("-EMA"):
        return replace(found, aside="the EMA companion of another checkpoint")
    if stem.endswith("-averaged"):
        return replace(found, step=None, aside="an earlier average")
    if name.endswith(".nemo"):
        return replace(found, aside=EXPORTED)
    if f"{stem}-unfinished" in places:
        return replace(found, flaw=f"its save is not finished: {stem}-unfinished is still there", is_unfinished=True)
    return found if found.step is not None or found.flaw or found.aside else _with_stored_step(found)


def _as_found(entry: RunEntry) -> RunEntry | None:
    """`entry` with any flaw that its files' names and markers show, or None if it is not a save."""
    is_numbered = series(entry.name) is not None
    if entry.location.is_file():
        is_save = _SUFFIX.search(entry.name) and (is_numbered or entry.name.endswith((".ckpt", ".nemo")))
        return entry if is_save else None
    try:
        folder = settled(entry.location)
        if not folder.is_dir():
            return None
        _, found = identify_save(folder)
        if found.state is State.UNFINISHED:
            return replace(entry, flaw=found.reason, is_unfinished=True)
        if found == WHOLE and files_of_save(folder):  # the folder of another run opens too, but owns no files
            return entry
        if is_numbered and all(map(is_bookkeeping, folder.names())):
            return replace(entry, flaw="its save has only just begun, or was killed", is_unfinished=True)
        if is_numbered and any(traces(folder, f"{entry.name}/")):
            return replace(entry, flaw="it is not a save of any trainer or format that Shardbook knows")
    except CheckpointError as error:
        return replace(entry, flaw=str(error)) if is_numbered else None
    return None


def _with_stored_step(entry: RunEntry) -> RunEntry:
    """Open a save whose name has no step, and take the step from its content."""
    if isinstance(save := save_or_flaw(entry.location), str):
        return replace(entry, flaw=save)
    aside = save.aside
    if aside is None and save.step is None and entry.name != "release" and not entry.is_last_copy:
        aside = "it has no step, in its name or inside"
    return replace(entry, step=save.step, aside=aside)


def traces(folder: Location, prefix: str = "") -> Iterator[str]:
    """The relative name of everything below `folder` that looks like somebody's save, or may hide one."""
    for child in folder.children():
        path, has_word = prefix + child.name, _SAVE_WORD.search(prefix + child.name)
        if child.is_file():
            is_named = _SAVE_ENDING.fullmatch(path) or child.name in (TRACKER, MANIFEST, "trainer_state.json")
            if is_named or (not _LOG_OR_CODE.fullmatch(path) and (has_word or (not prefix and _is_torch(child)))):
                yield path
        elif not child.exists():
            yield from [f"{path} (a broken link)"] if _SAVE_WORD.search(child.name) else []
        elif path.count("/") < _DEEPEST_SAVE and (_SAVE_WORD.search(child.name) or not _TOOLS.fullmatch(child.name)):
            try:
                yield from traces(child, f"{path}/")
            except CheckpointError:
                yield f"{path} (which cannot be listed)"


def _is_torch(file: Location) -> bool:
    return not file.name.endswith((".zip", ".npz", ".whl")) and is_torch_file(file.file())
