"""The list of formats, and the ways in: say what is at a location, open it, or write one."""

from collections.abc import Sequence

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some
from shardbook.formats import hf, megatron_lm, nemo, nemo2, qnemo, safetensors
from shardbook.formats.deepspeed import zero
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import torch_dist, zarr
from shardbook.formats.format import NONE, Format, Found, State, candidates, part_of
from shardbook.formats.lightning import ckpt
from shardbook.formats.writing import WriteOptions
from shardbook.gc_pause import without_collections
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.reading import settled, unchanged

#: Asked in this order: containers before their contents.
FORMATS = tuple(
    module.FORMAT for module in (zero, qnemo, nemo, nemo2, megatron_lm, zarr, torch_dist, hf, safetensors, ckpt)
)


def identify(location: Location, formats: Sequence[Format] = FORMATS) -> tuple[Format | None, Found]:
    """The format of what is at `location`, and how much of a checkpoint that is."""
    return next(candidates(location, formats), (None, NONE))


def own_files(folder: Location) -> list[str]:
    """The relative names of the files that belong to the checkpoint in `folder`."""
    return next((files for format, _ in candidates(folder, FORMATS) if (files := format.files(folder))), [])


@without_collections()
def open(path: PathLike) -> Checkpoint:
    """Open a checkpoint of any format, reading its metadata only.

    Args:
        path: A file, a folder, an fsspec URL, or the name of a model on the Hugging Face hub.

    Raises:
        CheckpointError: If there is no whole checkpoint at `path`. The message says what is there.
    """
    location = settled(locate(path))
    if not location.exists():
        downloaded = hf.from_hub(path) if isinstance(path, str) and isinstance(location, LocalLocation) else None
        if downloaded is None:
            raise CheckpointError(f"{location} does not exist.")
        location = downloaded
    return read(location)


def read(location: Location, formats: Sequence[Format] = FORMATS) -> Checkpoint:
    """The checkpoint at `location`, in the first of `formats` that fits."""
    with unchanged(location) as location:
        format, found = identify(location, formats)
        if format is None:
            raise _explain(location)
        if found.state is not State.WHOLE:
            raise (CheckpointError if found.state is State.PART else DamagedCheckpointError)(found.reason)
        with parsing(location, f"a {format.name} checkpoint"):
            return format.read(location)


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
