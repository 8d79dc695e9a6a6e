"""Find the checkpoint that a run should resume from, and remove those that it no longer needs."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardbook.errors import CheckpointError, DamagedCheckpointError, describe_os_error, printable
from shardbook.formats import registry
from shardbook.storage.commit import STAGING_NAME
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.tools.run_folder import TRACKER, Entry, reason_to_set_aside, step_in_name, survey, tracked_names
from shardbook.tools.verify import verify

_PRUNED = ".shardbook-pruned-"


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


@dataclass(frozen=True)
class Pruning:
    """What `prune` removed or, in a dry run, would remove."""

    directory: str
    removed: tuple[str, ...]
    #: Each checkpoint that stays, with the reason.
    kept: dict[str, str]
    dry_run: bool

    def __str__(self) -> str:
        lines = [f"kept {name}: {reason}" for name, reason in self.kept.items()]
        lines += [f"{'would remove' if self.dry_run else 'removed'} {name}" for name in self.removed]
        return "\n".join(map(printable, lines + ([] if self.removed else ["Nothing to remove."])))


def latest(directory: PathLike, *, quick: bool = False) -> Latest:
    """Find the newest checkpoint of a run that is safe to resume from. It changes nothing, and is not collective.

    Args:
        directory: The folder that the run saves in. It need not exist yet.
        quick: Check sizes only, and do not read the checkpoint to compare its checksums.

    Returns:
        A report whose ``path`` is the checkpoint, or None if the run has not saved one yet.

    Raises:
        CheckpointError: If there are checkpoints, but none of them is usable.
    """
    run = _run_folder(directory)
    if not run.exists():
        return Latest(str(run), None, None, {}, (f"No checkpoint yet: {run} does not exist.",))
    entries, tracked, passed_over = survey(run), tracked_names(run), {}
    for entry in entries:
        if flaw := entry.aside or _flaw(entry, tracked, quick):
            passed_over[entry.name] = flaw
            continue
        notes = [] if entry.name in tracked else [f"note: {file} names {name}." for name, file in tracked.items()]
        return Latest(str(run), str(entry.location), entry.step, passed_over, tuple(notes))
    passed_over |= {
        name: f"{file} names it, but it is gone" for name, file in tracked.items() if name not in passed_over
    }
    if not passed_over:
        return Latest(str(run), None, None, {}, (f"No checkpoint yet in {run}.",))
    report = Latest(str(run), None, None, passed_over, (f"None of the checkpoints in {run} is usable.",))
    error = NoUsableCheckpointError(str(report))
    error.report = report
    raise error


def _run_folder(directory: PathLike) -> Location:
    """`directory` or, in the experiment folders of NeMo and Lightning, its ``checkpoints``."""
    run = locate(directory)
    return run / "checkpoints" if (run / "checkpoints").is_dir() and not any(_saves(run)) else run


def _saves(run: Location) -> Iterator[Entry]:
    return (entry for entry in survey(run) if not entry.aside and entry.name != "checkpoints")


def _flaw(entry: Entry, tracked: dict[str, str], quick: bool) -> str | None:
    """Why a run could not resume from `entry`, or None if it could."""
    if entry.unfinished:
        return entry.unfinished
    # Megatron-LM's per-rank files have no marker of their own: the tracker, written last, is all that commits them.
    committed = [step_in_name(name) or 0 for name, file in tracked.items() if file == TRACKER]
    is_newer = committed and (entry.step or 0) > committed[0] and entry.location.is_dir()
    if is_newer and any(name.startswith("mp_rank_") for name in entry.location.names()):
        return f"its save is not finished: {TRACKER} still says {committed[0]}"
    try:
        checkpoint = registry.open(entry.location)
        errors = verify(checkpoint, quick=quick).errors
        return reason_to_set_aside(checkpoint) or (errors[0] if errors else None)
    except CheckpointError as error:
        return str(error)


def prune(directory: PathLike, keep: int, *, dry_run: bool = False, quick: bool = False) -> Pruning:
    """Remove a run's checkpoints that are older than its newest `keep` good ones. Call it on one rank.

    It leaves alone whatever is unfinished, damaged, named by hand, not recognised, linked to, or named by
    Megatron-LM's or DeepSpeed's pointer file.

    Args:
        directory: The folder that the run saves in.
        keep: How many steps to keep, at least 1. Each run that shares the folder keeps its own.
        dry_run: Report what would go, and remove nothing.
        quick: Check only the sizes of the checkpoints that stay, and do not read them to compare their checksums.
    """
    if type(keep) is not int or keep < 1:
        raise CheckpointError(f"keep must be a whole number, 1 or more, but is {keep!r}.")
    run = _run_folder(directory)
    if not (dry_run or isinstance(run, LocalLocation)):
        raise CheckpointError(f"Only local folders can be pruned, not {run}. A dry run lists what to delete there.")
    entries, tracked = survey(run), tracked_names(run)
    protected = _protected(run, tracked)
    good_steps: dict[str, set[int]] = {}
    kept, doomed = {}, []
    for entry in entries:
        if entry.aside or entry.series is None or entry.step is None:
            kept[entry.name] = entry.aside or entry.unfinished or "its name is not one of a numbered series"
            continue
        steps = good_steps.setdefault(entry.series, set())
        needed = len(steps) < keep or entry.step in steps
        # Those that stay are read in full, since the others go on their word.
        if flaw := _flaw(entry, tracked, quick or not needed):
            kept[entry.name] = flaw
        elif needed:
            steps.add(entry.step)
            kept[entry.name] = "the newest good one" if keep == 1 else f"one of the newest {keep} good ones"
        elif entry.name in protected:
            kept[entry.name] = protected[entry.name]
        else:
            doomed.append(entry)
    removed = [each.name for each in doomed[::-1]]
    if not dry_run:
        _remove(
            Path(str(run)), [Path(str(each)) for entry in doomed[::-1] for each in (entry.location, *entry.companions)]
        )
    # An EMA companion goes with its checkpoint.
    gone = sorted({each.name for entry in doomed for each in entry.companions} - set(removed))
    return Pruning(str(run), (*removed, *gone), {name: why for name, why in kept.items() if name not in gone}, dry_run)


def _protected(run: Location, tracked: dict[str, str]) -> dict[str, str]:
    """Names that something else depends on, each with the reason."""
    protected = {name: f"{file} names it" for name, file in tracked.items()}
    for child in run.children():
        inside = child.names() if child.is_dir() and os.access(str(child), os.R_OK) else []
        for name in (child.name, *inside):
            if staging := STAGING_NAME.fullmatch(name):
                protected[staging[1]] = "a save over it is running, or was killed"
        if isinstance(child, LocalLocation) and child.path.is_symlink():
            protected[child.name] = "it is a link"
            target = os.path.relpath(os.path.realpath(child), os.path.realpath(child.parent))
            protected[Path(target).parts[0] if target != "." else target] = f"the link {child.name} points at it"
    return protected


def _remove(run: Path, paths: list[Path]) -> None:
    """Move everything into a hidden folder first, so that a kill never leaves half a checkpoint under its name."""
    try:
        if paths:
            trash = run / f"{_PRUNED}{secrets.token_hex(4)}"
            trash.mkdir()
            for number, path in enumerate(paths):
                with contextlib.suppress(FileNotFoundError):  # another prune was quicker
                    path.rename(trash / str(number))
        for trash in run.glob(f"{_PRUNED}*"):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(trash)
    except OSError as error:
        raise CheckpointError(f"Cannot prune {run}: {describe_os_error(error)}.") from error
