"""What every offline writer shares: its options, and a commit that comes only after the sources have been checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.formats.torch_save import Progress
from shardbook.storage.commit import Stage
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.output import Output
from shardbook.storage.sink import Sink
from shardbook.team import Team
from shardbook.tensors import BLOCK_BYTES, finish_checks

DEFAULT_MAX_MEMORY = 256 << 20


@dataclass(frozen=True)
class WriteOptions:
    """How to write. A format uses the layout options that apply to it."""

    overwrite: bool = False
    max_memory: int = DEFAULT_MAX_MEMORY
    #: Called with the number of tensor bytes just written.
    progress: Progress | None = None
    #: The ranks that share the work. All must make the same call.
    team: Team = field(default_factory=Team)
    #: Inputs besides the checkpoint's own location, which the output must not replace.
    inputs: tuple[Location, ...] = ()
    tp: int | None = None
    pp: int | None = None
    max_shard_size: int | None = None
    compress: bool = False
    #: How many data files a rank writes at once, and how much it hands to the system at a time.
    thread_count: int = 1
    io_block_bytes: int | None = None

    @property
    def block_bytes(self) -> int:
        """The size of a streamed block. It leaves room for the copies that casting and averaging make."""
        return max(4096, min(BLOCK_BYTES, self.max_memory // 32))


def write_folder(
    checkpoint: Checkpoint, target: PathLike, options: WriteOptions, fill: Callable[[Output], None]
) -> None:
    """Have every rank `fill` a new folder with its share of `checkpoint`, and commit it with a manifest."""
    _write(checkpoint, locate(target), options, lambda stage: fill(stage.output), single_file=False)


def write_file(checkpoint: Checkpoint, target: PathLike, options: WriteOptions, fill: Callable[[Sink], None]) -> None:
    """Have the leading rank `fill` a new file, and commit it."""

    def fill_stage(stage: Stage) -> None:
        if options.team.leads:
            with stage.output.create(stage.file_name) as sink:
                fill(sink)
                finish_checks(checkpoint.tensors.values())  # on an object store, closing the file commits it

    _write(checkpoint, locate(target), options, fill_stage, single_file=True)


def _write(
    checkpoint: Checkpoint, target: Location, options: WriteOptions, fill: Callable[[Stage], None], single_file: bool
) -> None:
    stage = None
    try:
        with options.team.together():
            for source in (checkpoint.location, *options.inputs):
                protect_input(source, target)
            stage = Stage(target, options.team, overwrite=options.overwrite, single_file=single_file)
            fill(stage)
            finish_checks(checkpoint.tensors.values())
            stage.commit(checkpoint.notes)
    finally:
        if stage is not None:
            stage.abandon()


def protect_input(source: Location | None, target: Location) -> None:
    """Refuse a target that is the input, or holds it."""
    if source is None or not isinstance(target, LocalLocation):
        return
    if Path(str(source)).resolve().is_relative_to(target.path.resolve()):
        raise CheckpointError(f"Writing {target} would replace the input {source}. Choose another output.")
