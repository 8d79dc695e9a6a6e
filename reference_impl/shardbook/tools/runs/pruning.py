"""Remove the saves that a run no longer needs, and nothing else."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardbook.errors import ChangedError, CheckpointError, DamagedCheckpointError, describe_os_error, printable, some
from shardbook.formats.torchfile.loading import is_torch_file
from shardbook.formats.trainers import files_of_save
from shardbook.storage import replacing
from shardbook.storage.disk import entries, first_link, idle_seconds, is_real_folder
from shardbook.storage.journal import STAGING_NAME, is_bookkeeping
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike
from shardbook.storage.staging import REPLACED_NAME, SILENCE_SECONDS, clear_dead, clear_debris
from shardbook.tools.runs.folder import INNER_FOLDERS, RunEntry, series
from shardbook.tools.runs.latest import Run
from shardbook.tools.runs.saves import open_parts

_OLD_TRASH = ".shardbook-pruned-"  # where release 0.1.0 put what it was deleting
_POINTER_NAME = re.compile(r"best|last|latest|adapter_config", re.IGNORECASE)
_MARK = re.compile(r"\.?(best|keep)(\.txt)?", re.IGNORECASE)
_POINTER_BYTES = 16 << 20


@dataclass(frozen=True)
class Pruning:
    """What `prune` removed or, in a dry run, would remove."""

    directory: str
    removed: tuple[str, ...]
    #: Each checkpoint that stays, and whatever else a removed one had in its folder, with the reason.
    kept: dict[str, str]
    dry_run: bool

    def __str__(self) -> str:
        lines = [f"kept {name}: {reason}" for name, reason in self.kept.items()]
        lines += [f"{'would remove' if self.dry_run else 'removed'} {name}" for name in self.removed]
        return "\n".join(map(printable, lines + ([] if self.removed else ["Nothing to remove."])))


def prune(directory: PathLike, keep: int, *, dry_run: bool = False, quick: bool = False) -> Pruning:
    """Remove a run's saves that are older than its newest `keep` resumable ones. Call it on one rank.

    It leaves alone whatever is being written, damaged, exported, named by hand, not recognised, linked to, named by a
    pointer file or recorded as the best, and other files in a save's folder. It clears away what dead saves left.

    Args:
        directory: The folder that the run saves in.
        keep: How many steps to keep, at least 1. Each run that shares the folder keeps its own.
        dry_run: Report what would go, and remove nothing.
        quick: Check only the sizes of the checkpoints that stay, and do not read them to compare their checksums.
    """
    if type(keep) is not int or keep < 1:
        raise CheckpointError(f"keep must be a whole number, 1 or more, but is {keep!r}.")
    run = Run(directory)
    if not (dry_run or isinstance(run.folder, LocalLocation)):
        raise CheckpointError(
            f"Only local folders can be pruned, not {run.folder}. A dry run lists what to delete there."
        )
    try:
        debris = _clear_debris(run, dry_run)
        kept, superseded = _sort_out(run, keep, quick)
        kept |= _still_needed(run, superseded, debris)
    except OSError as error:
        raise CheckpointError(f"Cannot prune {run.folder}: {describe_os_error(error)}.") from error
    doomed, failures = [entry for entry in superseded[::-1] if entry.name not in kept], {}
    for entry in doomed:
        try:
            kept |= _remove(entry, dry_run)
        except (CheckpointError, OSError) as error:  # one save that cannot go must not keep the disk full
            failures[entry.name] = describe_os_error(error) if isinstance(error, OSError) else str(error)
    if failures:
        gone = some(entry.name for entry in doomed if entry.name not in failures) or "nothing"
        raise CheckpointError(f"Cannot remove {some(failures)}: {min(failures.values()).rstrip('.')}. Removed {gone}.")
    removed = [entry.name for entry in doomed]
    removed += sorted({each.name for entry in doomed for each in entry.companions}.difference(removed)) + debris
    return Pruning(str(run.folder), tuple(removed), {n: why for n, why in kept.items() if n not in removed}, dry_run)


def _clear_debris(run: Run, dry_run: bool) -> list[str]:
    """Delete what our own writes and prunes left when they were killed."""
    if not isinstance(run.folder, LocalLocation):
        return []
    folder, cleared = run.folder.path, []
    for name in run.folder.names():
        if name.startswith(_OLD_TRASH) and is_real_folder(folder / name):
            cleared.append(name)
            if not dry_run:
                shutil.rmtree(folder / name, ignore_errors=True)
        elif (old := REPLACED_NAME.fullmatch(name)) and not dry_run:
            clear_debris(folder / old[1])
    cleared += clear_dead(folder, dry_run=dry_run)
    for entry in run.entries:
        if is_real_folder(folder / entry.name) and not is_bookkeeping(entry.name):
            cleared += [f"{entry.name}/{name}" for name in clear_dead(folder / entry.name, dry_run=dry_run)]
    return cleared


def _sort_out(run: Run, keep: int, quick: bool) -> tuple[dict[str, str], list[RunEntry]]:
    """Divide the entries into those that stay, each with the reason, and those that are superseded.

    Going from the newest, a save is superseded once its own run has `keep` good saves at later steps.
    """
    good: list[RunEntry] = []
    kept, superseded = {}, []
    for entry in run.entries:
        if entry.aside or entry.step is None or series(entry.name) is None:
            kept[entry.name] = entry.aside or entry.flaw or "its name is not one of a numbered series"
            continue
        try:
            is_needed = len({newer.step for newer in good if _follows(run, newer, entry)}) < keep
            # A save that stays is read in full, since older ones are deleted on the strength of it.
            flaw = run.flaw(entry, quick or not is_needed)
        except ChangedError:
            is_needed, flaw = True, "another job is replacing or removing it"
        if flaw and (is_needed or not _is_dead(entry)):
            kept[entry.name] = flaw
        elif is_needed:
            has_rivals = any(not _follows(run, newer, entry) for newer in good if newer.step != entry.step)
            newest = "the newest good one" if keep == 1 else f"one of the newest {keep} good ones"
            kept[entry.name] = newest + " of what may be another run" * has_rivals
            good.append(entry)
        else:
            superseded.append(entry)
    # A loop may write one save under several names, such as one for each rank. A step that stays, stays whole.
    steps = {entry.step: entry.name for entry in good}
    kept |= {each.name: f"it may belong with {steps[each.step]}" for each in superseded if each.step in steps}
    return kept, [entry for entry in superseded if entry.name not in kept]


def _follows(run: Run, newer: RunEntry, older: RunEntry) -> bool:
    """Whether `newer` is a later save of the run that `older` is of."""
    is_later = (newer.step or 0) > (older.step or 0)
    return is_later and run.continues(newer, older) and not run.was_written_after(older, newer)


def _is_dead(entry: RunEntry) -> bool:
    """Whether it is a save that never finished, has no weights to be rescued, and has been silent for a long time."""
    places = (entry.location, *entry.companions)
    if not (entry.is_unfinished and all(idle_seconds(Path(str(each))) > SILENCE_SECONDS for each in places)):
        return False
    try:
        return not open_parts(entry.location)[1]
    except CheckpointError as error:
        return isinstance(error, DamagedCheckpointError)


def _still_needed(run: Run, superseded: list[RunEntry], debris: list[str]) -> dict[str, str]:
    """Those of `superseded` that something which stays refers to, each with the reason."""
    references = list(_references(run, debris)) if superseded else []
    going = {entry.name for entry in superseded}
    needed: dict[str, str] = {}
    while found := {name: why for source, name, why in references if name in going and source not in going}:
        needed |= found  # and what these refer to is needed in its turn
        going -= found.keys()
    return needed


def _references(run: Run, debris: list[str]) -> Iterator[tuple[str | None, str, str]]:
    """Every reason to keep a save, as (who refers to it, its name, the reason).

    The first is the name of another save, whose reference counts only if that save stays, or None if it always counts.
    """
    yield from ((None, name, f"{file} names it") for name, file in run.tracked.items())
    steps = {entry.name: entry.step or 0 for entry in run.entries}
    goes_with = {each.name: entry.name for entry in run.entries for each in entry.companions}
    for entry in run.entries:
        if save := run.save(entry):
            source = goes_with.get(entry.name, entry.name)
            yield from ((source, name, why) for name, why in save.refers_to.items())
            so_far = {step for step in steps.values() if 0 < step <= steps[entry.name]}
            for ranking in save.rankings:
                if not so_far <= {steps.get(name) for name in ranking}:  # unless it simply lists every save
                    yield from ((source, name, "it is recorded as one of the best") for name in ranking)
        inside = entry.location.names() if entry.location.is_dir() and not entry.flaw else []
        yield from ((None, entry.name, f"it is marked by {name}") for name in inside if _MARK.fullmatch(name))
        for name in (entry.name, *(f"{entry.name}/{each}" for each in inside)):
            if (staging := STAGING_NAME.fullmatch(name.rpartition("/")[2])) and name not in debris:
                yield None, staging[1], "a save over it is running"
    for file in _records(run):
        text = file.file().head(_POINTER_BYTES).replace(b"\0", b"").decode(errors="replace")  # UTF-16 too
        if not _POINTER_NAME.search(file.name):  # of any other record, only what it says of the best counts
            text = "\n".join(re.findall(r"best[^,\n]*", text))
        for entry in run.entries:
            spellings = [entry.name, re.sub(r"\.[a-z]+$", "", entry.name), *[str(entry.step)] * ("best" in file.name)]
            if any(each in text and re.search(rf"(?<![\w.-]){re.escape(each)}(?![\w=-])", text) for each in spellings):
                yield None, entry.name, f"{file.name} names it"
    if isinstance(run.folder, LocalLocation):
        yield from _links(run, run.folder.path.resolve())


def _records(run: Run) -> Iterator[Location]:
    """The files, in the run's folder and its experiment's, that may name the best save or the base of an adapter."""
    saves = {entry.name for entry in run.entries}
    for folder in [run.folder, *[run.folder.parent] * (run.folder.name in INNER_FOLDERS)]:
        for child in folder.children():
            if child.name in saves:
                continue
            is_record = _POINTER_NAME.search(child.name) or child.name.endswith((".json", ".yaml"))
            if is_record and child.is_file() and not is_torch_file(child.file()):
                yield child
            elif (child / "adapter_config.json").is_file():
                yield child / "adapter_config.json"


def _links(run: Run, folder: Path) -> Iterator[tuple[str | None, str, str]]:
    """As `_references`, for the links below the folder that `prune` was given, and those beside the run's folder."""
    places = {
        Path(str(place.parent)).resolve() / place.name: entry.name
        for entry in run.entries[::-1]
        for place in (entry.location, *entry.companions)
        if not entry.aside
    }
    tops = dict.fromkeys((folder, Path(str(run.given)).resolve()))
    links = [Path(root, name) for top in tops for root, inner, files in os.walk(top) for name in (*inner, *files)]
    with contextlib.suppress(OSError):
        links += folder.parent.iterdir()
    for link in filter(os.path.islink, dict.fromkeys(links)):
        if link in places:
            yield None, places[link], "it is a link"
        # A link stays, unless it is one of the files of a save that goes.
        holder = next((above for above in link.parents if above in places), None)
        owner = holder and str(link.relative_to(holder)) in files_of_save(LocalLocation(holder)) and places[holder]
        for target in (Path(os.path.realpath(link)), Path(os.path.normpath(link.parent / os.readlink(link)))):
            for place in filter(places.__contains__, (target, *target.parents)):
                yield owner or None, places[place], f"the link {os.path.relpath(link, folder)} points at it"


def _remove(entry: RunEntry, dry_run: bool) -> dict[str, str]:
    """Delete the save's own files, and say what stays in its folder. A marker that it is unfinished goes last."""
    kept = {}
    for place in (entry.location, *entry.companions):
        if not isinstance(place, LocalLocation):
            continue

        def own(folder: LocalLocation = place) -> list[str]:
            return list(dict.fromkeys(first_link(folder.path, name) for name in files_of_save(folder)))

        with contextlib.suppress(FileNotFoundError):  # another prune was quicker
            if is_real_folder(place.path):
                unowned = set(entries(place.path)).difference(own())
                if others := sorted(name for name in unowned if not is_bookkeeping(name.partition("/")[0])):
                    kept[f"{place.name}/"] = f"{some(others)} in it, which the save does not own"
            if not dry_run:
                replacing.remove(place.path, own)
    return kept
