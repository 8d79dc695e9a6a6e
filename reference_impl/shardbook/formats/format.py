"""What a format knows of the files at a location: whether they are one of its checkpoints, and which belong to it."""

import contextlib
import enum
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardbook import limits
from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, parsing
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.location import Location, MemoryFile
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.sink import Digest

if TYPE_CHECKING:
    from shardbook.formats.destination import Destination
    from shardbook.formats.writing import WriteOptions

_EDITABLE_BYTES = 1 << 20


class State(enum.Enum):
    """How much of a checkpoint there is, going by names and markers. Only reading it can show damage."""

    NONE = "none"
    #: A piece that means nothing alone, such as one rank's file.
    PART = "part"
    #: A save that is still running, or was cut off.
    UNFINISHED = "unfinished"
    WHOLE = "whole"


class Found(NamedTuple):
    state: State
    #: For a part or an unfinished save, what to tell the user.
    reason: str = ""

    def __bool__(self) -> bool:
        return self.state is not State.NONE


NONE, WHOLE = Found(State.NONE), Found(State.WHOLE)


def unfinished(reason: str) -> Found:
    return Found(State.UNFINISHED, reason)


class Holds(enum.Flag):
    """What a format can store besides plain tensors. A conversion drops the rest, and says so."""

    NOTHING = 0
    #: The common state and the sharded objects.
    STATE = enum.auto()
    CONFIG = enum.auto()
    #: Artifacts, such as a tokenizer's files.
    FILES = enum.auto()
    #: Quantized weights beside their scales.
    CODES = enum.auto()


class Format(NamedTuple):
    """All that the rest of the package knows about one way of laying a checkpoint out in files.

    A pattern is a relative path whose parts are regular expressions. A last part of ``**`` stands for all below.
    """

    name: str
    detect: Callable[[Location], Found]
    read: Callable[[Location], Checkpoint]
    write: "Callable[[Checkpoint, Destination, WriteOptions], None] | None" = None
    #: The file that is written last, and so says that a folder is whole.
    marker: str | None = None
    #: Patterns of the files that a folder of this format owns.
    owns: tuple[str, ...] = ()
    #: The further files that it owns, which only its content can tell.
    also_owns: Callable[[Location], Iterable[str]] = lambda folder: ()
    #: One pattern for each group of files that usually travel with a checkpoint, such as a tokenizer's.
    extras: tuple[str, ...] = ()
    #: Patterns of its files that would open alone, and give only a piece of it.
    pieces: tuple[str, ...] = ()
    #: The names and the config that its readers expect. With None, a conversion keeps the source's names.
    dialect: Dialect | None = None
    holds: Holds = Holds.NOTHING
    #: The options of a conversion that apply to it, of ``tp``, ``pp``, ``ep`` and ``max_shard_size``.
    options: tuple[str, ...] = ()
    #: What its name usually ends in.
    suffix: str = ""
    #: Whether it is made for inference, so that no trainer resumes from it.
    is_export: bool = False
    #: Whether an overwrite of its folder removes it. If not, the new checkpoint is written beside it.
    is_replaceable: bool = True

    def find(self, location: Location) -> Found:
        """What this format makes of `location`."""
        for pattern in self.pieces if location.is_file() else ():
            folder = location
            for part in reversed(pattern.split("/")):
                if not re.fullmatch(part, folder.name):
                    break
                folder = folder.parent
            else:
                if self.detect(folder):
                    return part_of(location, self, folder)
        return self.detect(location)

    def defined_files(self, folder: Location) -> set[str]:
        """The files in `folder` that the format itself defines."""
        further = self.also_owns(folder) if folder.is_dir() else ()
        return {*matching(folder, self.owns), *(name for name in further if (folder / name).is_file())}

    def files(self, folder: Location, replaced_by: Collection[str] = ()) -> list[str]:
        """All the files in `folder` that belong to its checkpoint, with the marker first. It may be damaged.

        Where we wrote it, the manifest says what came with it. A tokenizer that was added later counts only if the
        checkpoint is `replaced_by` files that include another.
        """
        names = self.defined_files(folder)
        listed = manifest_files(folder, certain=names) if names else []
        is_listed = not names.isdisjoint(listed)
        came_with_it = bool(names) and not is_listed and self.detect(folder) == WHOLE
        groups = [each for each in self.extras if came_with_it or any(map(re.compile(each).fullmatch, replaced_by))]
        names.update(matching(folder, groups), listed if is_listed else ())
        return sorted(names, key=lambda name: (name != self.marker, name))

    def would_claim(self, name: str) -> bool:
        """Whether a new file or folder of this name could be taken for a part of the checkpoint beside it."""
        return any(re.fullmatch(pattern.partition("/")[0], name) for pattern in (*self.owns, *self.extras))


def part_of(location: Location, format: Format, folder: Location) -> Found:
    return Found(State.PART, f"{location} is part of the {format.name} checkpoint {folder}. Give that folder instead.")


def candidates(location: Location, formats: Sequence[Format]) -> Iterator[tuple[Format, Found]]:
    """The formats that recognise `location`, best first. What is whole goes before stray traces of something else."""
    traces = []
    for format in formats:
        with parsing(location, "a checkpoint"):
            found = format.find(location)
        if found == WHOLE or (found and location.is_file()):
            yield format, found
        elif found:
            traces.append((format, found))
    yield from traces


def matching(folder: Location, patterns: Iterable[str]) -> Iterator[str]:
    """The relative name of each file below `folder` that fits one of the `patterns`."""
    names = [name for name in folder.names() if not is_bookkeeping(name)] if folder.is_dir() else []
    for pattern in patterns:
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from folder.files(is_bookkeeping)
            continue
        for name in filter(re.compile(first).fullmatch, names):
            if rest:
                yield from (f"{name}/{inner}" for inner in matching(folder / name, [rest]))
            elif not (folder / name).is_dir():
                yield name


def manifest_files(folder: Location, certain: Collection[str] = ()) -> list[str]:
    """The manifest and the files that it lists, less any that is not `certain` and that somebody has edited since."""

    def is_ours(name: str, digest: Digest) -> bool:
        if name in certain or not (folder / name).is_file():
            return name in certain
        file = (folder / name).file()
        return file.size == digest.size and (file.size > _EDITABLE_BYTES or Digest.of(file.read_bytes()) == digest)

    with contextlib.suppress(CheckpointError):  # one that cannot be read shows nothing
        if (manifest := Manifest.read(folder)).files:
            others = [name for name in manifest.others if (folder / name).is_file()]
            return [MANIFEST, *others, *(name for name, digest in manifest.files.items() if is_ours(name, digest))]
    return []


def read_metadata(manifest: Manifest, folder: Location, name: str, limit: int = limits.TEXT_BYTES) -> MemoryFile:
    """A config or an index, checked against the manifest. One that is too large is refused unread."""
    limits.enforce(f"The size of {folder / name}", (folder / name).file().size, limit)
    return MemoryFile(str(folder / name), manifest.read_checked(folder, name))
