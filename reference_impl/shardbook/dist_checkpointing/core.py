"""``metadata.json``, the file that marks a distributed checkpoint as complete."""

from shardbook.errors import CheckpointError
from shardbook.formats.distributed.folder import MARKER, CheckpointingConfig, read_config
from shardbook.storage.location import PathLike, locate
from shardbook.storage.reading import settled

CheckpointingException = CheckpointError


def maybe_load_config(checkpoint_dir: PathLike) -> CheckpointingConfig | None:
    """The backends that wrote a checkpoint, or None if the folder holds no complete one."""
    return read_config(settled(locate(checkpoint_dir)))


def save_config(config: CheckpointingConfig, checkpoint_dir: PathLike) -> None:
    """Mark a folder as complete. ``save`` does this itself."""
    with (locate(checkpoint_dir) / MARKER).create() as sink:
        sink.write(config.encode())


def check_is_distributed_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether the folder holds a Megatron distributed checkpoint whose save finished. Not collective."""
    try:
        return maybe_load_config(checkpoint_dir) is not None
    except CheckpointError:
        return False
