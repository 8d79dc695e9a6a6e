"""Choose the saves of a run that go into an average."""

from collections.abc import Sequence
from dataclasses import replace

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, some, warn
from shardbook.formats import registry
from shardbook.formats.format import WHOLE
from shardbook.formats.fsdp import saves as fsdp
from shardbook.formats.trainers import identify_save
from shardbook.models import opening
from shardbook.storage.location import Location
from shardbook.text import count
from shardbook.tools.runs.folder import RunEntry, step_of
from shardbook.tools.runs.latest import Run
from shardbook.tools.runs.saves import EXPORTED, OPTIMIZER_ALONE


def _reason_to_skip(run: Run, entry: RunEntry) -> str | None:
    """Weights are all that an average needs, so a save that cannot be resumed will do."""
    if entry.aside or entry.flaw:
        return entry.aside or entry.flaw
    if entry.name == "release":
        return "the weights that the run started from"
    if entry.is_last_copy or entry.step is None:
        return "a -last copy" if entry.is_last_copy else "it has no step"
    try:
        weights_in(entry.location, entry.step)
    except DamagedCheckpointError as error:
        return str(error)
    save = run.save(entry)
    if save and save.is_export and any(each and not each.shortfall for each in map(run.save, run.entries)):
        return EXPORTED  # of one of the run's own saves
    if save and save.is_optimizer_alone:
        return OPTIMIZER_ALONE
    return save.aside if save else None


def weights_in(save: Location, step: int) -> Checkpoint:
    """The model in one of a run's saves, which may be one of several checkpoints in its folder."""
    format, _ = identify_save(save)
    own, found = registry.identify(save)
    is_inside = format is not None and (found != WHOLE or own is fsdp.FORMAT)  # verl may have gathered the model too
    checkpoint = opening.joined(registry.read(save, [format])) if format and is_inside else opening.lazily(save)
    return checkpoint if step_of(checkpoint) is not None else replace(checkpoint, step=step)


def choose(run: Run, steps: Sequence[int] | None, last: int | None) -> tuple[dict[str, int], dict[str, str]]:
    """The paths to average with their steps, and why the run's other checkpoints are skipped."""
    folder, entries, skipped = run.folder, run.entries, {}
    by_step: dict[int, list[RunEntry]] = {}
    for entry in entries:
        if (steps and entry.step not in (None, *steps)) or (len(by_step) == last and entry.step not in by_step):
            continue
        if reason := _reason_to_skip(run, entry):
            skipped[entry.name] = reason
        elif entry.step is not None:
            by_step.setdefault(entry.step, []).append(entry)
    named = sorted({entry.step for entry in entries if entry.step is not None and entry.name not in skipped})
    found = f"its steps are {some(named, 20)}" if named else "it has no finished checkpoint with a step"
    for step in steps or ():
        if step not in by_step:
            why = "".join(f" Skipped {each.name}: {skipped[each.name]}." for each in entries if each.step == step)
            raise CheckpointError(f"{folder} has no usable checkpoint of step {step}: {found}.{why}")
    if len(by_step) < (last or 1):
        raise CheckpointError(f"Cannot average {count(last, 'checkpoint') + ' of ' if last else ''}{folder}: {found}.")
    chosen = list(steps or sorted(by_step))
    for step in chosen:
        if len(by_step[step]) > 1:
            twins = some(each.name for each in by_step[step])
            raise CheckpointError(
                f"{folder} has several checkpoints of step {step}: {twins}. List the ones to average."
            )
    used = [by_step[step][0] for step in chosen]
    newest = by_step[max(chosen)][0]
    if strangers := [each.name for each in used if each is not newest and not run.continues(newest, each)]:
        warn(f"{some(strangers)} and {newest.name} may be from different runs. If so, list the checkpoints to average.")
    return {str(each.location): each.step or 0 for each in used}, skipped
