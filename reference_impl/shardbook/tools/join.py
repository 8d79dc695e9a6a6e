"""Put together a checkpoint whose ranks each saved to their own node's disk."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, DamagedCheckpointError, printable, some, warn
from shardbook.formats import registry
from shardbook.formats.destination import Destination
from shardbook.formats.distributed import dcp_metadata
from shardbook.formats.distributed.folder import MARKER
from shardbook.formats.distributed.torch_dist import INDEX, index_bytes
from shardbook.formats.writing import DEFAULT_MAX_MEMORY, WriteOptions
from shardbook.models import opening
from shardbook.storage.location import File, Location, PathLike, locate
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.union import UnionLocation
from shardbook.text import count, format_size, parse_size
from shardbook.tools.runs.folder import step_in_name
from shardbook.tools.scanning import Progress, meter
from shardbook.tools.verify.verification import Verification, verify


@dataclass(frozen=True)
class Joined:
    """What `join` found and did. Its ``str`` is the report that the command prints."""

    #: Where the whole checkpoint was written, or None if the folders were only checked.
    output: str | None
    files: int
    bytes: int
    #: For each folder, the files of the checkpoint that it does not have.
    lacks: dict[str, list[str]]
    #: The result of verifying the folders together.
    verification: Verification

    def __str__(self) -> str:
        size = f"{count(self.files, 'file')} ({format_size(self.bytes)})"
        result = f"Joined {size} in {self.output}." if self.output else f"Together they hold all {size}."
        return "\n".join([*_describe(self.lacks), str(self.verification), printable(result)])


def join(
    folders: Sequence[PathLike],
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Joined:
    """Verify that several folders together are one whole checkpoint, and copy their files into one.

    Args:
        folders: Each node's part of a Megatron, DCP or ZeRO checkpoint.
        output: The folder to write. With None, the folders are only checked.
        overwrite: Replace a checkpoint that is already at `output`.
        max_memory: The most memory to use for file contents.
        progress: Called with the bytes done and the bytes to do, while verifying and again while copying.

    Raises:
        CheckpointError: If no folder has some file, two copies of a file differ, or the union is damaged.
    """
    options = WriteOptions(overwrite, parse_size(max_memory), inputs=_members(folders))
    union = UnionLocation(options.inputs)
    _require_complete(union)
    try:
        checkpoint = opening.lazily(union)
    except DamagedCheckpointError as error:
        cause = re.sub(r" If each node .*", "", str(error))  # that advice has just been taken
        raise _refusal(union, list(union.walk()), cause) from error
    # Given run folders, this is the one checkpoint that they point to.
    if not isinstance(whole := checkpoint.location, UnionLocation):
        raise CheckpointError(f"{whole} is a single file, so there is nothing to join.")
    files = {name: _only_version(whole, name, options.block_bytes) for name in whole.walk()}

    verification = verify(checkpoint, max_memory=max_memory, progress=progress)
    if not verification.ok:
        raise _refusal(whole, list(files), f"The joined checkpoint would be damaged: {some(verification.errors, 3)}")
    if output is not None:
        _write(checkpoint, whole, files, output, options, progress)
    total = sum(file.size for file in files.values())
    return Joined(
        None if output is None else str(locate(output)), len(files), total, _lacks(whole, files), verification
    )


def _members(folders: Sequence[PathLike]) -> tuple[Location, ...]:
    if isinstance(folders, str) or not isinstance(folders, Sequence) or not folders:
        raise CheckpointError("Give a list of the folders to join, one for each node.")
    members = tuple({str(member): member for member in map(locate, folders)}.values())
    for member in members:
        if not member.is_dir():
            raise CheckpointError(f"{member} {'is not a folder' if member.exists() else 'does not exist'}.")
    # Megatron's data files do not record their step, so shards of two saves would fit together unnoticed.
    by_step = {step: member for member in members if (step := step_in_name(member.name)) is not None}
    if len(by_step) > 1 and not any(member.name.isdigit() for member in members):
        raise CheckpointError(f"The names of {some(by_step.values(), 2)} give different steps. Join parts of one save.")
    return members


def _require_complete(union: UnionLocation) -> None:
    """Where an index lists the files, name all that are missing; opening would stop at the first."""
    listed = set(Manifest.read(union).files)
    if (union / INDEX).is_file():
        metadata = dcp_metadata.decode(index_bytes(Manifest(), union), union / INDEX)
        spans = [*metadata.objects.values(), *(chunk[1] for entry in metadata.tensors.values() for chunk in entry[2])]
        listed |= {str(span[0]) for span in spans}
    if missing := sorted(name for name in listed if not (union / name).is_file()):
        raise _refusal(union, sorted({*union.walk(), *listed}), f"No folder has {some(missing, 20)}.")


def _only_version(union: UnionLocation, name: str, block_bytes: int) -> File:
    first, *others = [(member / name).file() for member in union.members if (member / name).exists()]
    for other in others:
        pairs = zip(first.blocks(block_bytes), other.blocks(block_bytes), strict=True)
        if first.size != other.size or any(ours != theirs for ours, theirs in pairs):
            raise CheckpointError(
                f"{first} and {other} differ, so they are from different saves or one is damaged. "
                "Remove the copy that does not belong."
            )
    return first


def _write(
    checkpoint: Checkpoint,
    whole: Location,
    files: dict[str, File],
    target: PathLike,
    options: WriteOptions,
    progress: Progress | None,
) -> None:
    advance = meter(progress, sum(file.size for file in files.values()))
    markers = [name for marker in (INDEX, MARKER) for name in files if name.rpartition("/")[2] == marker]

    def fill(output: Output) -> None:
        for name in sorted(files.keys() - {MANIFEST, *markers}):
            with output.create(name, files[name].size) as sink:
                for block in files[name].blocks(options.block_bytes):
                    sink.write(block)
                    advance(len(block))
        for name in markers:
            output.write_marker(name, files[name].read_bytes())

    notes = {**checkpoint.notes, "joined_from": [str(member) for member in options.inputs]}
    own = set(registry.own_files(whole))
    extras = {name: file for name, file in files.items() if name not in own}
    joined = dataclasses.replace(checkpoint, tensors={}, artifacts=extras, notes=notes)
    destination = Destination(locate(target), joined, options, registry.FORMATS)
    destination.write_folder(fill, MARKER if MARKER in own else None)
    if destination.skipped:
        warn(f"{target} already has other files named {some(destination.skipped)}, which are left as they are.")


def _lacks(union: UnionLocation, names: Sequence[str] | dict[str, File]) -> dict[str, list[str]]:
    return {str(member): [name for name in names if not (member / name).is_file()] for member in union.members}


def _describe(lacks: dict[str, list[str]]) -> list[str]:
    return [
        printable(
            f"{folder} lacks {count(len(names), 'file')}: {some(names, 6)}" if names else f"{folder} lacks nothing"
        )
        for folder, names in lacks.items()
    ]


def _refusal(union: UnionLocation, names: Sequence[str], cause: str) -> DamagedCheckpointError:
    lacking = {folder: missing for folder, missing in _lacks(union, names).items() if missing}
    return DamagedCheckpointError("\n  ".join([cause, *_describe(lacking)]))
