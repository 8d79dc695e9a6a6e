"""The files around a checkpoint's tensors, so that a report can name each one that a tool did not carry over."""

import os
import re
from collections.abc import Iterator, Sequence

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats import registry
from shardbook.formats.deepspeed.folder import POINTERS
from shardbook.formats.format import candidates
from shardbook.formats.megatron_lm import TRACKER
from shardbook.models.ledger import FILES, Ledger
from shardbook.storage.disk import folders_above
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.tar import as_folder

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|q?nemo|gguf|onnx|h5|msgpack|distcp|metadata)")
_UNREAD = " of other weights or training state, which were not read"
_MOST_NAMED = 20


def _walk(folder: Location, prefix: str = "") -> Iterator[tuple[str, Location]]:
    """Every file. A hidden folder such as ``.git``, one behind a link, and one that cannot be listed count as one."""
    for child in folder.children():
        if is_bookkeeping(child.name):
            continue
        if not child.is_dir():
            yield prefix + child.name, child
        elif child.name.startswith(".") or os.path.islink(str(child)):
            yield f"{prefix}{child.name}/", child
        else:
            try:
                yield from _walk(child, f"{prefix}{child.name}/")
            except CheckpointError:
                yield f"{prefix}{child.name}/", child


def other_files(given: PathLike, checkpoint: Checkpoint) -> dict[str, Location]:
    """By relative name, the files under `given` whose content is neither in `checkpoint` nor among its artifacts."""
    if checkpoint.location is None:
        return {}
    inner = as_folder(checkpoint.location) or checkpoint.location
    top = locate(given) if str(inner).startswith(f"{locate(given)}/") else inner  # a run's folder, or a trainer's save
    if not top.is_dir():
        return {}
    defined = (format.defined_files(inner) for format, _ in candidates(inner, registry.FORMATS))
    read = {str(inner / name) for name in next(filter(None, defined), set()).difference(checkpoint.unread)}
    read |= {str(inner), *(file.label for file in checkpoint.artifacts.values())}
    read |= {str(inner / MANIFEST), *(str(top / name) for name in (TRACKER, *POINTERS) if top is not inner)}
    through = {above for name in read for above in folders_above(name)}
    return {name: place for name, place in _walk(top) if str(place) not in read and str(place) not in through}


def account_for_files(given: PathLike, source: Checkpoint, output: Checkpoint, target: object, ledger: Ledger) -> None:
    """Record as dropped each file of the source that `output` does not have. Call it before writing."""
    entered = {name for names in ledger.dropped.values() for name in names}
    carried = set(map(id, output.artifacts.values()))
    lost = [name for name, file in source.artifacts.items() if id(file) not in carried and name not in entered]
    ledger.drop_files(lost, ", which the output has no place for")
    itself = os.path.realpath(str(target))
    for name, place in other_files(given, source).items():
        if not f"{os.path.realpath(str(place))}/".startswith(f"{itself}/"):
            is_state = _WEIGHTS.fullmatch(name)
            ledger.drop_files([name], _UNREAD if is_state else " that are no part of the checkpoint")


def account_for_skipped(skipped: Sequence[str], ledger: Ledger) -> None:
    ledger.drop_files(skipped, " whose names are taken in the output's folder; those that were there have been kept")


def name_files(names: Sequence[str]) -> str:
    """File names for a report, with those in one folder counted together."""
    by_top: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: ("/" in name, name)):
        by_top.setdefault(name.partition("/")[0], []).append(name)
    shown = [inside if len(inside) < 3 else [f"{top}/ ({len(inside):,} files)"] for top, inside in by_top.items()]
    return some([name for names in shown for name in names], _MOST_NAMED)


def describe_dropped_files(ledger: Ledger) -> list[str]:
    """One line for each reason, for a report that has only notes."""
    dropped = ledger.dropped.items()
    return [f"Dropped {reason}: {name_files(names)}." for reason, names in dropped if reason.startswith(FILES)]


def file_names(given: PathLike, checkpoint: Checkpoint) -> set[str]:
    """The names of the artifacts and the other files, less the random prefix that a .nemo gives to each."""
    return {*other_files(given, checkpoint), *(re.sub(r"^[0-9a-f]{32}_", "", name) for name in checkpoint.artifacts)}
