"""The list of formats, and the ways in: say what is at a location, read it, or write one."""

from collections.abc import Sequence
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some
from shardbook.formats import hf, megatron_lm, nemo, nemo2, peft, qnemo, safetensors
from shardbook.formats.deepspeed import zero
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist, torchtitan, zarr
from shardbook.formats.format import NONE, Format, Found, State, candidates, part_of
from shardbook.formats.fsdp import saves as fsdp
from shardbook.formats.lightning import ckpt
from shardbook.formats.writing import WriteOptions
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.reading import settled, unchanged

#: Asked in this order: containers before their contents.
FORMATS = tuple(
    module.FORMAT
    for module in (
        *(zero, qnemo, nemo, nemo2, megatron_lm, zarr, torch_dist, torchtitan),
        *(hf, peft, safetensors, fsdp, ckpt),
    )
)

#: Formats whose writer needs a checkpoint that only `shardbook quantize` can make.
_NOT_TARGETS = (qnemo.FORMAT,)


def targets() -> dict[str, Format]:
    """The formats that a conversion can write, by name."""
    return {each.name: each for each in FORMATS if each.write and each not in _NOT_TARGETS}


def format_of(checkpoint: Checkpoint) -> Format:
    """The format that read the checkpoint. Plain DCP folders and ``torch.save`` files are read by their next of kin."""
    name = {"dcp": torch_dist.FORMAT.name, "torch": ckpt.FORMAT.name}.get(checkpoint.format, checkpoint.format)
    return next(each for each in FORMATS if each.name == name)


def target_like(checkpoint: Checkpoint) -> Format:
    """The writable format that is nearest to the checkpoint's own. For one save of a run, that is not a whole run."""
    if checkpoint.dialect is Dialect.TRANSFORMERS:
        return hf.FORMAT
    own = None if checkpoint.format == megatron_lm.FORMAT.name else targets().get(checkpoint.format)
    return own or targets().get(checkpoint.backend or "", torch_dist.FORMAT)


def identify(location: Location, formats: Sequence[Format] = FORMATS) -> tuple[Format | None, Found]:
    """The format of what is at `location`, and how much of a checkpoint that is."""
    return next(candidates(location, formats), (None, NONE))


def own_files(folder: Location) -> list[str]:
    """The relative names of the files that belong to the checkpoint in `folder`."""
    return next((files for format, _ in candidates(folder, FORMATS) if (files := format.files(folder))), [])


def find(path: PathLike) -> Location:
    """The place that a user means by `path`. A model on the Hugging Face hub is downloaded."""
    location = settled(locate(path))
    if not location.exists():
        downloaded = hf.from_hub(path) if isinstance(path, str) and isinstance(location, LocalLocation) else None
        if downloaded is None:
            raise CheckpointError(f"{location} does not exist.")
        location = downloaded
    return location


def read(location: Location, formats: Sequence[Format] = FORMATS) -> Checkpoint:
    """The checkpoint at `location`, in the first of `formats` that fits. Its ranks' files are not yet joined."""
    with unchanged(location) as location:
        format, found = identify(location, formats)
        if format is None:
            raise _explain(location)
        if found.state is not State.WHOLE:
            raise (CheckpointError if found.state is State.PART else DamagedCheckpointError)(found.reason)
        with parsing(location, f"a {format.name} checkpoint"):
            checkpoint = format.read(location)
    return replace(checkpoint, dialect=checkpoint.dialect or format.dialect)


def write(checkpoint: Checkpoint, target: PathLike, format: str, options: WriteOptions | None = None) -> Sequence[str]:
    """Stream `checkpoint` out under the names it has. The result is whole or absent.

    Returns the artifacts that were left out, because files of somebody else's already have their names.
    """
    writers = {each.name: each.write for each in FORMATS if each.write}
    if format not in writers:
        raise CheckpointError(f"Cannot write the format {format!r}. Choose from {', '.join(writers)}.")
    options = options or WriteOptions()
    destination = Destination(locate(target), checkpoint, options, FORMATS)
    writers[format](checkpoint, destination, options)
    return destination.skipped


def _enclosing(location: Location) -> Found:
    """Whether `location` is among the files of a checkpoint one or two folders up."""
    folder, name = location, ""
    for _ in range(2):
        folder, name = folder.parent, f"{folder.name}/{name}"
        try:
            for format, _ in candidates(folder, FORMATS):
                if any(f"{each}/".startswith(name) for each in format.files(folder)):
                    return part_of(location, format, folder)
        except CheckpointError:
            break
    return NONE


def _explain(location: Location) -> CheckpointError:
    if location.is_file():
        head = location.file().head(64)
        location.file().refuse_lfs_pointer()
        if not head:
            return DamagedCheckpointError(f"{location} is empty: its download or its save was cut off.")
    if enclosing := _enclosing(location):
        return CheckpointError(enclosing.reason)
    if location.is_dir():
        found = f"it holds {some(location.names())}" if location.names() else "it is empty"
        hint = " If it is a run's folder, `shardbook latest` finds its newest checkpoint." * bool(location.names())
        return CheckpointError(f"{location} is not a checkpoint in any known format: {found}.{hint}")
    return CheckpointError(f"{location} is not a checkpoint in any known format: it starts with {head[:16]!r}.")
