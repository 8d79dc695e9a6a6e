"""Find the checkpoint that a run should resume from."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from functools import cache, cached_property

from shardbook.errors import CheckpointError, DamagedCheckpointError, printable
from shardbook.formats.megatron_lm import TRACKER
from shardbook.formats.trainers import files_of_save, tracked_step
from shardbook.storage.disk import is_visible
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.tools.runs.folder import RunEntry, find_run, series, traces, tracked_names
from shardbook.tools.runs.saves import OPTIMIZER_ALONE, Save, first_damage, save_or_flaw

_MOST_TRACES = 10
_SAME_MOMENT_SECONDS = 5


@dataclass(frozen=True)
class Latest:
    """What `latest` found."""

    directory: str
    #: The checkpoint to resume from, or None if the run has not saved one yet.
    path: str | None
    step: int | None
    #: Each newer checkpoint that cannot be used, with the reason.
    passed_over: dict[str, str]
    notes: tuple[str, ...] = ()

    def explanation(self) -> list[str]:
        """Everything in the report but the path."""
        lines = [f"passed over {name}: {reason}" for name, reason in self.passed_over.items()]
        return [printable(line) for line in (*lines, *self.notes)]

    def __str__(self) -> str:
        return "\n".join([*self.explanation(), *([printable(self.path)] if self.path else [])])


class NoUsableCheckpointError(DamagedCheckpointError):
    """A run has checkpoints but can resume from none, so starting from step 0 would hide a loss."""

    report: Latest


class Run:
    """The saves in a run's folder, newest first. Each is read only when something is asked about it."""

    def __init__(self, directory: PathLike) -> None:
        self.given = locate(directory)
        self.folder, self.entries = find_run(self.given)
        self.tracked = tracked_names(self.folder)
        self._read = cache(lambda entry: entry.flaw or save_or_flaw(entry.location))
        self._written_at = cache(_written_at)

    def save(self, entry: RunEntry) -> Save | None:
        """What `entry` holds, or None if it cannot be opened."""
        save = self._read(entry)
        return save if isinstance(save, Save) else None

    def flaw(self, entry: RunEntry, quick: bool) -> str | None:
        """Why the run could not resume from `entry`, or None if it could."""
        if reason := entry.aside or entry.flaw or self._is_uncommitted(entry):
            return reason
        if isinstance(save := self._read(entry), str):
            return save
        return save.aside or save.shortfall or self._lacks_optimizer(entry, save) or first_damage(entry.location, quick)

    def continues(self, newer: RunEntry, older: RunEntry) -> bool:
        """Whether the names and the content of two saves fit with their being of one run."""
        ours, theirs = self.save(newer), self.save(older)
        return (
            ours is not None
            and series(newer.name, ours.metrics) == series(older.name, ours.metrics)
            and (theirs is None or ours.continues(theirs))
        )

    def _is_uncommitted(self, entry: RunEntry) -> str | None:
        """Refuse Megatron-LM's per-rank files until the run's tracker file names them, since they have no marker."""
        if TRACKER not in self.tracked.values() or not entry.location.is_dir():
            return None
        committed = tracked_step(self.folder) or 0
        if (entry.step or 0) > committed and any(name.startswith("mp_rank_") for name in entry.location.names()):
            return f"its save is not finished: {TRACKER} still says {committed}"
        return None

    @cached_property
    def _with_optimizer(self) -> list[tuple[RunEntry, Save]]:
        saves = ((entry, self.save(entry)) for entry in self.entries if not entry.aside)
        return [(entry, save) for entry, save in saves if save and save.has_optimizer]

    def _lacks_optimizer(self, entry: RunEntry, save: Save) -> str | None:
        """Refuse a save with no optimizer if the run's other saves have one: we know no more of what a loop needs."""
        if save.has_optimizer:
            return None
        if any(theirs.is_optimizer_alone and other.step == entry.step for other, theirs in self._with_optimizer):
            return None
        for other, theirs in self._with_optimizer:
            if theirs.is_optimizer_alone or not theirs.weights.isdisjoint(save.weights):
                return f"it cannot be resumed: it lacks the optimizer, which {other.name} has"
        return None

    def was_written_after(self, entry: RunEntry, other: RunEntry) -> bool:
        """Whether `entry` is the later by the clock. A run that starts again writes low steps after old high ones."""
        return self._written_at(entry.location) > self._written_at(other.location) + _SAME_MOMENT_SECONDS


def _written_at(save: Location) -> float:
    with contextlib.suppress(OSError, CheckpointError):  # an object store gives no times
        return os.path.getmtime(str(next((save / name for name in files_of_save(save)), save)))
    return 0


def latest(directory: PathLike, *, quick: bool = False) -> Latest:
    """Find the newest checkpoint of a run that is safe to resume from. It is not collective.

    Args:
        directory: The folder that the run saves in. It need not exist yet.
        quick: Check sizes only, and do not read the checkpoint to compare its checksums.

    Returns:
        A report whose ``path`` is the checkpoint, or None if nothing in the folder looks like a save.

    Raises:
        CheckpointError: If there are checkpoints, but none of them is usable.
    """
    given = locate(directory)
    if not (is_visible(given.path) if isinstance(given, LocalLocation) else given.exists()):
        return _nothing_usable(given, _broken_links_above(given), f"No checkpoint yet: {given} does not exist.")
    run, passed_over = Run(given), {}
    for entry in run.entries:
        flaw = run.flaw(entry, quick)
        if not flaw and (save := run.save(entry)) and save.is_optimizer_alone:
            flaw = OPTIMIZER_ALONE
        if flaw:
            passed_over[entry.name] = flaw
            continue
        notes = [f"note: {file} names {name}." for name, file in run.tracked.items() if entry.name not in run.tracked]
        earlier = (
            each for each in run.entries if not (each.aside or each.flaw) and (each.step or 0) < (entry.step or 0)
        )
        if recent := next((each for each in earlier if run.was_written_after(each, entry)), None):
            notes.append(f"note: {recent.name} was written after it, perhaps by a run that was started again.")
        return Latest(str(run.folder), str(entry.location), entry.step, passed_over, tuple(notes))
    for name, file in run.tracked.items():
        passed_over.setdefault(name, f"{file} names it, but it is gone")
    if passed_over:
        return _nothing_usable(run.folder, passed_over, "")
    reason = "it looks like a save, but not one to resume this folder from. If a run is further down, give its folder"
    found = dict.fromkeys(itertools.islice(traces(given), _MOST_TRACES), reason)
    return _nothing_usable(given, found, f"No checkpoint yet in {given}.")


def _broken_links_above(folder: Location) -> dict[str, str]:
    """The broken links on the way to `folder`. Storage that is not mounted must not pass for a run with no saves."""
    paths = (folder.path, *folder.path.parents) if isinstance(folder, LocalLocation) else ()
    broken = [path for path in paths if os.path.islink(path) and not os.path.exists(path)]
    return {str(path): f"it is a link to {os.readlink(path)}, which is not there" for path in broken}


def _nothing_usable(folder: Location, found: dict[str, str], if_nothing: str) -> Latest:
    """Raise if some saves were `found` and are unusable. Otherwise report that the run has not saved yet."""
    if not found:
        return Latest(str(folder), None, None, {}, (if_nothing,))
    report = Latest(str(folder), None, None, found, (f"None of the checkpoints in {folder} is usable.",))
    error = NoUsableCheckpointError(str(report))
    error.report = report
    raise error
