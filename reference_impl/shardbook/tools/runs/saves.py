"""What the content of one save says: whether training can go on from it, which run it is of, and what it refers to."""

import argparse
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import ChangedError, CheckpointError
from shardbook.formats import registry
from shardbook.formats.format import Holds
from shardbook.formats.torchfile.state_dicts import recorded_step
from shardbook.formats.trainers import TRAINERS, Trainer, files_of_save, identify_save
from shardbook.models import opening
from shardbook.storage.location import Location
from shardbook.storage.reading import unchanged
from shardbook.tools.verify.file_checks import check_files
from shardbook.tools.verify.verification import check

EXPORTED, OPTIMIZER_ALONE = "an exported model", "it holds only an optimizer's state"
# Wider than what a conversion treats as the optimizer's, since a hand-written loop may call it anything.
_OPTIMIZER = re.compile(
    r"(^|[._])(optim(izer)?s?|opt(?=$|_state|\.state))($|[._/])|exp_avg|momentum_buffer|^state\.\d+\."
)
#: Settings that stay the same when a run is resumed, and are what usually differs between two runs.
_RUN_SETTINGS = ("seed", "lr", "learning_rate", "run_name", "wandb_exp_name")
_LIGHTNING = "pytorch-lightning_version"


@dataclass(frozen=True)
class Save:
    """A summary of one whole save, small enough to keep for each of a long run's."""

    step: int | None
    #: Why it is not something that its run saved while training.
    aside: str | None
    #: Why its trainer could not resume from it.
    shortfall: str | None
    #: Whether it is weights in a format for inference, with nothing of a trainer's.
    is_export: bool
    has_optimizer: bool
    #: Whether it is the optimizer's half of a save that its loop writes under two names.
    is_optimizer_alone: bool
    #: A hash of the name and shape of each weight.
    weights: frozenset[int]
    settings: dict[str, str]
    #: A hash of each line that the trainer has logged so far.
    history: tuple[int, ...]
    #: The metrics by which the trainer ranks its saves.
    metrics: frozenset[str]
    #: The names of the saves that it calls the best or builds on, each with the reason.
    refers_to: dict[str, str]
    #: Each of Lightning's lists of the best saves.
    rankings: tuple[frozenset[str], ...]

    @classmethod
    def read(cls, location: Location) -> "Save":
        """Summarise the save at `location`, from its metadata and the trainer's small files. No tensor is read."""
        with unchanged(location) as location:
            trainer, parts = open_parts(location)
            record = {key: value for part in parts[::-1] for key, value in part.common.items()}
            record |= trainer.record(location) if trainer else {}
            lacking = trainer.lacks(location) if trainer else None
        has_optimizer = lacking == [] or any(map(_has_optimizer, parts))
        monitors = [each for each in _mapping(record.get("callbacks")).values() if isinstance(each, dict)]
        args = _mapping(record.get("args"))
        references = {
            "it is recorded as the best": [record.get("best_model_checkpoint")]
            + [each.get("best_model_path") for each in monitors],
            "it is the base of an adapter": [record.get("base_model"), args.get("pretrained_checkpoint")],
        }
        settings = {"seed": record["seed"]} if "seed" in record else {}
        for holder in ("config", "cfg", "hparams", "args", "hyper_parameters"):
            settings |= _mapping(record.get(holder))
        logged = record.get("log_history")
        tensors = parts[0].tensors if parts else {}
        is_export = (
            lacking is None
            and not has_optimizer
            and not any(Holds.STATE in registry.format_of(part).holds for part in parts)
        )
        return cls(
            step=parts[0].step if parts and parts[0].step is not None else recorded_step(record),
            aside=next(filter(None, map(reason_to_set_aside, parts)), None),
            shortfall=EXPORTED if is_export else _shortfall(location, trainer, record, lacking, has_optimizer),
            is_export=is_export,
            has_optimizer=has_optimizer,
            is_optimizer_alone=bool(tensors) and all(map(_OPTIMIZER.search, tensors)),
            weights=frozenset(
                hash((name, each.shape)) for name, each in tensors.items() if not _OPTIMIZER.search(name)
            ),
            settings={name: repr(settings[name]) for name in _RUN_SETTINGS if name in settings},
            history=tuple(hash(json.dumps(line, default=str)) for line in logged) if isinstance(logged, list) else (),
            metrics=frozenset(str(each.get("monitor")) for each in monitors),
            refers_to={name: reason for reason, paths in references.items() for name in _names(paths)},
            rankings=tuple(frozenset(_names(_mapping(each.get("best_k_models")))) for each in monitors),
        )

    def continues(self, older: "Save") -> bool:
        """Whether all that is known fits with this save coming after `older` in one run."""
        return (
            self.weights == older.weights
            and self.settings == older.settings
            and self.history[: len(older.history)] == older.history
        )


def save_or_flaw(location: Location) -> Save | str:
    """The summary of a save, or the reason why it cannot be opened."""
    try:
        return Save.read(location)
    except ChangedError:
        raise  # to pass it over would be to resume from an older step, for no fault of this one
    except CheckpointError as error:
        return str(error)


def open_parts(location: Location) -> tuple[Trainer | None, list[Checkpoint]]:
    """The trainer whose save this is, if it is more than a checkpoint, and the checkpoints in it."""
    format, _ = identify_save(location)
    trainer = TRAINERS.get(format.name) if format else None
    return trainer, list(map(opening.joined, trainer.parts(location))) if trainer else [opening.lazily(location)]


def reason_to_set_aside(checkpoint: Checkpoint) -> str | None:
    """Why a whole checkpoint is not one that its run saved while training."""
    if "average" in checkpoint.notes:
        return "an earlier average"
    return EXPORTED if registry.format_of(checkpoint).is_export else None


def first_damage(location: Location, quick: bool) -> str | None:
    """The first thing that is wrong with any file of a save, or None. Raises if the save is replaced meanwhile."""
    try:
        with unchanged(location) as location:
            trainer, parts = open_parts(location)
            errors = [error for part in parts for error in check(part, against_config=False, quick=quick).errors]
            if trainer:
                verified = {str(part.location) for part in parts}
                files = (location / name for name in files_of_save(location))
                errors += check_files(
                    [each for each in files if verified.isdisjoint(map(str, (each, each.parent)))], quick
                )
    except ChangedError:
        raise
    except CheckpointError as error:
        return str(error)
    return errors[0] if errors else None


def _shortfall(
    location: Location, trainer: Trainer | None, record: dict[Any, Any], lacking: list[str] | None, has_optimizer: bool
) -> str | None:
    """Why the trainer could not resume from a save: going by its files if they tell, and else by its `record`."""
    if lacking is not None:
        return f"it cannot be resumed: it lacks the {' and the '.join(lacking)}" if lacking else None
    if location.name == "release":  # Megatron-LM starts from this one, and asks it for no optimizer
        return None
    # Asked for weights alone, Lightning leaves its schedules out, even where DeepSpeed saves the optimizer anyway.
    is_lightning = _LIGHTNING in record
    if is_lightning and "lr_schedulers" not in record and "optimizer_states" not in record:
        return "it cannot be resumed: Lightning saved only the weights"
    is_megatron = "no_save_optim" in _mapping(record.get("args"))
    if not has_optimizer and (is_megatron or (trainer and trainer.needs_optimizer)):
        return "it cannot be resumed: it lacks the optimizer"
    return None


def _has_optimizer(checkpoint: Checkpoint) -> bool:
    saved = (name for name, value in checkpoint.common.items() if not isinstance(value, str | None))
    names = map(str, (*checkpoint.tensors, *checkpoint.objects, *saved))
    return checkpoint.has_unread_optimizer or any(map(_OPTIMIZER.search, names))


def _mapping(value: Any) -> dict[Any, Any]:
    return dict(vars(value) if isinstance(value, argparse.Namespace) else value if isinstance(value, dict) else {})


def _names(paths: Iterable[Any]) -> list[str]:
    """The last part of each path. The rest is as it was typed, on a machine where the run may no longer be."""
    return [PureWindowsPath(path).name for path in paths if isinstance(path, str) and path]
