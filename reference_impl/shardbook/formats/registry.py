"""Find a checkpoint's format from its content."""

import importlib
from types import ModuleType

from shardbook.checkpoint import Checkpoint
from shardbook.collector import without_collections
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, some
from shardbook.formats.writing import WriteOptions
from shardbook.storage.local import LocalLocation, see_through_overwrite
from shardbook.storage.location import Location, PathLike, locate

#: Modules with ``detect(location)`` and ``read(location)``, asked in this order: containers before their contents.
READERS = ("zero", "qnemo", "nemo", "nemo2", "megatron_lm", "zarr", "torch_dist", "hf", "safetensors", "ckpt")
#: Modules with ``write(checkpoint, target, options)``.
WRITERS = ("torch_dist", "zarr", "nemo", "ckpt", "hf", "safetensors", "qnemo")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"shardbook.formats.{name}")


def detect(location: Location) -> ModuleType | None:
    """The module that reads `location`, if there is one."""
    with parsing(location, "a checkpoint"):
        return next((module for module in map(_module, READERS) if module.detect(location)), None)


@without_collections()
def open(path: PathLike) -> Checkpoint:
    """Open a checkpoint of any format, reading its metadata only.

    Args:
        path: A file, a folder, an fsspec URL, or the name of a model on the Hugging Face hub.

    Raises:
        CheckpointError: If there is no whole checkpoint at `path`. The message says what is there.
    """
    location = see_through_overwrite(locate(path))
    if not location.exists():
        downloaded = (
            _module("hf").from_hub(path) if isinstance(path, str) and isinstance(location, LocalLocation) else None
        )
        if downloaded is None:
            raise CheckpointError(f"{location} does not exist.")
        location = downloaded
    reader = detect(location)
    if reader is None or _is_one_part(location):
        raise _explain(location)
    with parsing(location, f"a {reader.__name__.rpartition('.')[2]} checkpoint"):
        checkpoint: Checkpoint = reader.read(location)
    return checkpoint


def write(checkpoint: Checkpoint, target: PathLike, format: str, options: WriteOptions | None = None) -> None:
    """Stream `checkpoint` out under the names it has. The result is whole or absent."""
    if format not in WRITERS:
        raise CheckpointError(f"Cannot write the format {format!r}. Choose from {', '.join(WRITERS)}.")
    _module(format).write(checkpoint, target, options or WriteOptions())


def _is_one_part(location: Location) -> bool:
    """Whether this is a file that would open by itself, but is only a piece of a checkpoint."""
    name = location.name
    if not location.is_file():
        return False
    by_name = name == "common.pt" or name.endswith((".distcp", "_model_states.pt", "_optim_states.pt"))
    by_folder = location.parent.name.startswith(("mp_rank_", "tp_rank_")) and not name.endswith(".ckpt")
    return (by_name or by_folder or name == "model_weights.ckpt") and _enclosing(location) is not None


def _enclosing(location: Location) -> tuple[Location, str] | None:
    for _ in range(2):
        location = location.parent
        try:
            if reader := detect(location):
                return location, reader.__name__.rpartition(".")[2]
        except CheckpointError:
            return None
    return None


def _explain(location: Location) -> CheckpointError:
    if location.is_file():
        head = location.file().head(64)
        location.file().refuse_lfs_pointer()
        if not head:
            return DamagedCheckpointError(f"{location} is empty: its download or its save was cut off.")
    if enclosing := _enclosing(location):
        folder, format = enclosing
        return CheckpointError(f"{location} is part of the {format} checkpoint {folder}. Give that folder instead.")
    if location.is_dir():
        found = f"it holds {some(location.names())}" if location.names() else "it is empty"
        hint = " If it is a run's folder, `shardbook latest` finds its newest checkpoint." * bool(location.names())
        return CheckpointError(f"{location} is not a checkpoint in any known format: {found}.{hint}")
    return CheckpointError(f"{location} is not a checkpoint in any known format: it starts with {head[:16]!r}.")
