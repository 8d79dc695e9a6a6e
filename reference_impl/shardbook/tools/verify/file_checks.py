"""Checks on a checkpoint's files as files: manifests, the CRCs inside ``torch.save`` archives, and pickled names."""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

from shardbook.dist_checkpointing.integrity import INTEGRITY, check_digest, read_digests
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, printable
from shardbook.formats.torchfile.loading import is_torch_file
from shardbook.formats.trainers import files_of_save
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.location import File, Location
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.record import HashedRange, Record
from shardbook.storage.sink import Digest
from shardbook.storage.tar import as_folder
from shardbook.storage.unpickle import Unpickler
from shardbook.storage.zip import MAGIC, ZipReader

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_DEEPEST_FOLDER = 4
# What the formats themselves are made of, and so not worth a mention.
_ORDINARY_NAME = re.compile(
    r"torch\.(\w+Storage|storage\.UntypedStorage|Tensor|_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2)"
    r"|_codecs\.encode|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
)


class Hashed:
    """Byte ranges whose digests are known, so that checking a whole file need not read them again."""

    def __init__(self) -> None:
        self.ranges: dict[str, list[HashedRange]] = {}

    def add(self, record: Record) -> None:
        """Note whatever reads of `record` have hashed."""
        label, start = record.file.origin()
        ranges = [(0, Digest(record.length, record.crc or 0))] if record.verified else record.hashed_ranges()
        self.ranges.setdefault(label, []).extend((start + record.offset + at, digest) for at, digest in ranges)

    @classmethod
    def merged(cls, parts: Iterable["Hashed"], labels: Iterable[str]) -> "Hashed":
        """What any of `parts` knows about the files with these `labels`."""
        whole = cls()
        whole.ranges = {
            label: sorted({each for part in parts for each in part.ranges.get(label, ())}) for label in labels
        }
        return whole

    def finish(self, record: Record) -> None:
        """Compare the record's CRC, reading only what nobody has hashed. The ranges must have been `merged`."""
        label, start = record.file.origin()
        start += record.offset
        ranges = self.ranges.get(label, [])
        inside = ranges[bisect.bisect_left(ranges, (start,)) : bisect.bisect_left(ranges, (start + record.length,))]
        record.finish((at - start, digest) for at, digest in inside if at - start + digest.size <= record.length)


@dataclass
class FileCheck:
    """One file, and what the manifests say it should be."""

    location: Location
    is_torch: bool = False
    digest: Digest | None = None
    sha256: str | None = None

    @property
    def listed(self) -> bool:
        """Whether a checksum covers every byte."""
        return self.digest is not None or self.sha256 is not None

    def check_size(self) -> File:
        file = self.location.file()
        if self.digest is not None and file.size != self.digest.size:
            file.refuse_lfs_pointer()
            raise DamagedCheckpointError(f"{file} has {file.size:,} bytes, but was saved with {self.digest.size:,}.")
        if self.digest is None and self.is_torch:
            file.refuse_lfs_pointer()
            if file.head(len(MAGIC)) == MAGIC or not file.size:
                with parsing(file, "a torch.save archive"):
                    ZipReader(file)  # whose directory is at the very end
        return file

    def check_content(self, hashed: Hashed, names: dict[tuple[str, int], str]) -> bool:
        """Compare every checksum, and say whether there was any. `names` has tensors' names by `File.origin`."""
        file, has_crcs = self.check_size(), False
        if self.digest is not None:
            try:
                hashed.finish(Record(file, 0, file.size, self.digest.crc))
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(
                    f"{file} is corrupt, or was changed after it was saved: its CRC-32 is not the one in {MANIFEST}."
                ) from error
        elif self.is_torch and file.head(len(MAGIC)) == MAGIC:
            with parsing(file, "a torch.save archive"):
                archive, (label, start) = ZipReader(file), file.origin()
                for record in map(archive.record, archive.entries):
                    record.name = names.get((label, start + record.offset), record.name)
                    hashed.finish(record)
                    has_crcs |= record.crc is not None
        check_digest(self.location, self.sha256)
        return self.listed or has_crcs


@dataclass
class Listing:
    """The files of a checkpoint by their full names, with those that a manifest lists and that are missing."""

    files: dict[str, FileCheck] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    #: Those of `files` that merely lie in the checkpoint's folder.
    strangers: set[str] = field(default_factory=set)

    def add(self, location: Location) -> FileCheck:
        return self.files.setdefault(str(location), FileCheck(location, location.name.endswith(_TORCH_SUFFIXES)))

    def add_all(self, location: Location) -> None:
        """Add a lone file, what a tar holds, or a folder's own files and whatever lies at its top."""
        folder = as_folder(location)
        if folder is None:
            self.add(location).is_torch = True
        elif location.is_file():
            self._walk(folder, lambda inner: True)
        else:
            own = {str(folder / name) for name in files_of_save(folder)}
            holders = {name.rsplit("/", up)[0] for name in own for up in range(1, _DEEPEST_FOLDER + 1)}
            self._walk(folder, holders.__contains__)
            self.strangers = {name for name, check in self.files.items() if name not in own and not check.listed}

    def _walk(self, folder: Location, enters: Callable[[str], bool], depth: int = _DEEPEST_FOLDER) -> None:
        for child in folder.children():
            try:
                if child.name == MANIFEST:
                    for name, digest in Manifest.read(folder).files.items():
                        self.add(folder / name).digest = digest
                elif child.name == INTEGRITY:
                    for name, sha256 in read_digests(folder).items():
                        self.add(folder / name).sha256 = sha256
                elif child.is_file() and not is_bookkeeping(child.name):
                    self.add(child)
                elif depth and child.is_dir() and enters(str(child)) and not re.fullmatch(r"\..*|.*\.sync", child.name):
                    self._walk(child, enters, depth - 1)
            except CheckpointError as error:
                self.errors.append(str(error))


def check_files(locations: Iterable[Location], quick: bool) -> Iterator[str]:
    """What is wrong with files that no checkpoint's reader looks at, such as a trainer's own."""
    listing = Listing()
    for check in map(listing.add, locations):
        try:
            check.check_size() if quick else check.check_content(Hashed(), {})
        except CheckpointError as error:
            yield str(error)


def foreign_classes(file: File) -> set[str]:
    """What ``pickle.load`` would import to read `file`, beyond plain data and tensors."""
    names: set[str] = set()
    streams: list[IO[bytes]] = []
    with parsing(file, "a pickle"):
        if file.head(len(MAGIC)) != MAGIC:
            streams = [file.stream()] * 5 if is_torch_file(file) else []  # the older torch.save: five pickles in a row
        elif "data.pkl" in (archive := ZipReader(file)).entries:
            streams = [archive.pickle()]
        for stream in streams:
            machine = Unpickler(stream, file)
            machine.load()
            names |= machine.foreign
    return {printable(name) for name in names if not _ORDINARY_NAME.fullmatch(name)}
