"""Open a checkpoint: a format reads its files, and the model's dialect joins what several ranks saved."""

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import parsing
from shardbook.formats import registry
from shardbook.formats.distributed.folder import state_in_memory
from shardbook.formats.fsdp.saves import with_config_beside
from shardbook.gc_pause import without_collections
from shardbook.models import editing, joining
from shardbook.models.dialects import trtllm
from shardbook.storage.location import PathLike


def open(path: PathLike | Checkpoint) -> Checkpoint:
    """Open a checkpoint of any format, reading its metadata only.

    Args:
        path: A file, a folder, an fsspec URL, or the name of a model on the Hugging Face hub.

    Raises:
        CheckpointError: If there is no whole checkpoint at `path`. The message says what is there.
    """
    before = state_in_memory.set(True)
    try:
        return lazily(path)
    finally:
        state_in_memory.reset(before)


@without_collections()
def lazily(path: PathLike | Checkpoint) -> Checkpoint:
    """As `open`, for the tools: the large tensors in a distributed checkpoint's other state stay in their files too."""
    if isinstance(path, Checkpoint):
        return editing.with_edits_applied(path)
    return editing.with_snapshot(with_config_beside(joined(registry.read(registry.find(path)))))


def place(given: PathLike | Checkpoint) -> PathLike:
    """The path that was given, or the one from which the checkpoint that was given was read."""
    if not isinstance(given, Checkpoint):
        return given
    assert given.location is not None
    return given.location


def joined(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with whole tensors in place of its ranks' pieces."""
    if not checkpoint.ranks:
        return checkpoint
    with parsing(checkpoint.location, f"a {checkpoint.format} checkpoint"):
        return (trtllm if checkpoint.dialect is Dialect.TENSORRT_LLM else joining).merged(checkpoint)
