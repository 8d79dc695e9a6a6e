"""A tar as a folder whose files are byte ranges, and a tar written as a stream. Nothing is ever extracted."""

import contextlib
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

from shardbook import limits
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, printable
from shardbook.storage import gzip
from shardbook.storage.location import File, Location, check_relative_name
from shardbook.storage.output import Output
from shardbook.storage.sink import Sink

_BLOCK = tarfile.BLOCKSIZE
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSION_BYTES = 1 << 20
_PATH_BYTES = 4096


def is_tar(file: File) -> bool:
    """Whether the file starts as a tar does, plain or gzip."""
    head = file.head(_BLOCK)
    return head[257:262] == b"ustar" or gzip.unpacked_head(file, _BLOCK)[257:262] == b"ustar"


def as_folder(location: Location) -> Location | None:
    """`location` if it is a folder, the top of the archive if it is a tar, and otherwise None."""
    if location.is_dir():
        return location
    if not location.is_file():
        return None
    # Each reader in turn asks whether an archive is its own, and listing a gzip one takes a whole pass.
    file, archive = location.file(), vars(location).get("_archive")
    if archive is None or archive.identity != (file.size, file.identity):
        if not is_tar(file):
            return None
        archive = vars(location)["_archive"] = _Archive(location, file)
    return TarLocation(archive, "")


def _pax_fields(data: bytes) -> Iterator[tuple[str, str]]:
    """The records of an extended header, each ``<its length> <key>=<value>\\n``."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        key, value = data[space + 1 : max(space, end - 1)].decode("utf-8", "surrogateescape").split("=", 1)
        yield key, value
        start = end


def _members(file: File) -> Iterator[tarfile.TarInfo]:
    """Walk the headers. `tarfile` would take a damaged header for the end of the archive, and bounds nothing."""
    offset, count = 0, 0
    extended: dict[str, str] = {}
    while True:
        file.require(offset, _BLOCK, "the next header")
        header = file.read_bytes(offset, _BLOCK)
        if not any(header):
            return
        count += 1
        limits.enforce(f"The number of members in {file}", count, limits.TAR_MEMBERS)
        member = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
        member.offset_data = offset + _BLOCK
        if member.type in (*_PAX_TYPES, *_LONG_FIELDS):
            limits.enforce(f"The size of a header in {file}", member.size, _EXTENSION_BYTES)
            data = file.read_bytes(member.offset_data, member.size)
            if member.type in _LONG_FIELDS:
                extended[_LONG_FIELDS[member.type]] = data.rstrip(b"\0").decode("utf-8", "surrogateescape")
            else:
                extended.update(_pax_fields(data))
        elif member.type != tarfile.XGLTYPE:
            member.name, member.linkname = extended.get("path", member.name), extended.get("linkpath", member.linkname)
            member.size = int(extended.get("size", member.size)) if member.isreg() else 0
            if any(key.startswith("GNU.sparse") for key in extended):
                member.type = tarfile.GNUTYPE_SPARSE
            extended = {}
            yield member
        file.require(member.offset_data, member.size, repr(member.name))
        offset = member.offset_data + member.size + -member.size % _BLOCK


class _Archive:
    """The index of a tar: each file's offset and size, and the names in each folder."""

    def __init__(self, location: Location, file: File) -> None:
        self.location, self.identity = location, (file.size, file.identity)
        self.compressed = file.head(len(gzip.MAGIC)) == gzip.MAGIC
        self.file = gzip.GzipFile(file) if self.compressed else file
        self.ranges: dict[str, tuple[int, int]] = {}
        self.folders: dict[str, set[str]] = {"": set()}
        with parsing(file, "a tar archive"):
            for member in _members(self.file):
                self._add(member)

    def _add(self, member: tarfile.TarInfo) -> None:
        limits.enforce(f"The length of a name in {self.file}", len(member.name), _PATH_BYTES)
        path = _normal(check_relative_name(member.name, self.file))
        if member.isdir():
            self.folders.setdefault(path, set())
        elif member.islnk() and _normal(member.linkname) in self.ranges:
            self.ranges[path] = self.ranges[_normal(member.linkname)]
        elif member.isreg() and not member.issparse():
            self.ranges[path] = member.offset_data, member.size  # a later member replaces an earlier, as in tar -x
        else:
            raise CheckpointError(
                f"The member {member.name!r} of {self.file} is a link, a device or a sparse file, so it is refused. "
                "Pack the archive again with `tar --dereference`, and without --sparse."
            )
        while path:
            path, name = posixpath.split(path)
            if name in self.folders.setdefault(path, set()):
                break
            self.folders[path].add(name)


def _normal(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("", "."))


class TarLocation(Location):
    """A name inside an archive."""

    def __init__(self, archive: _Archive, path: str) -> None:
        self._archive, self._path = archive, path
        self.compressed = archive.compressed

    @property
    def name(self) -> str:
        return posixpath.basename(self._path) or self._archive.location.name

    @property
    def parent(self) -> Location:
        if not self._path:
            return self._archive.location.parent
        return TarLocation(self._archive, posixpath.dirname(self._path))

    def _child(self, name: str) -> "TarLocation":
        return TarLocation(self._archive, _normal(f"{self._path}/{name}"))

    def is_file(self) -> bool:
        return self._path in self._archive.ranges

    def is_dir(self) -> bool:
        return self._path in self._archive.folders and not self.is_file()

    def names(self) -> list[str]:
        if not self.is_dir():
            raise DamagedCheckpointError(f"{self} should be a folder, and is not.")
        return sorted(self._archive.folders[self._path])

    def file(self) -> File:
        if not self.is_file():
            raise DamagedCheckpointError(f"{self} is missing.")
        return self._archive.file.part(*self._archive.ranges[self._path], str(self))

    def __str__(self) -> str:
        return f"{self._archive.location}/{printable(self._path)}".removesuffix("/")


def _header(name: str, size: int = 0, kind: bytes = tarfile.REGTYPE) -> bytes:
    """A GNU header, whose length does not depend on `size`. It has no owner or date, so output is reproducible."""
    member = tarfile.TarInfo(f"./{name}")
    member.size, member.type, member.mode = size, kind, 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")


class _MemberSink(Sink):
    """Writes one file into the archive. Its header holds its size, and so is filled in last."""

    def __init__(self, archive: Sink, name: str) -> None:
        super().__init__(f"{archive.label}/{name}")
        self._archive, self._name, self.block_bytes = archive, name, archive.block_bytes
        self._header_offset = archive.reserve(len(_header(name)))
        self._start = archive.position

    def _append(self, data: memoryview) -> None:
        self._archive.write(data)

    def _leave_gap(self, length: int) -> None:
        self._archive.reserve(length)

    def _patch(self, offset: int, data: bytes) -> None:
        self._archive.fill(self._start + offset, data)

    def _finish(self) -> None:
        self._archive.write(bytes(-self.position % _BLOCK))
        self._archive.fill(self._header_offset, _header(self._name, self.position))


class _TarOutput(Output):
    def __init__(self, location: Location, archive: Sink) -> None:
        super().__init__(location)
        self._archive = archive
        self._folders: set[str] = set()

    def _enter_folder(self, folder: str) -> None:
        if folder not in self._folders:
            self._folders.add(folder)
            self._enter_folder(posixpath.dirname(folder))
            self._archive.write(_header(folder, kind=tarfile.DIRTYPE))

    def _open(self, name: str) -> Sink:
        self._enter_folder(posixpath.dirname(name))
        return _MemberSink(self._archive, name)


@contextlib.contextmanager
def tar_output(
    sink: Sink, target: Location, notes: Mapping[str, Any] | None = None, compress: bool = False
) -> Iterator[Output]:
    """An `Output` whose files, created one at a time, stream into `sink` as a tar. It is sealed with a manifest."""
    with gzip.GzipSink(sink) if compress else contextlib.nullcontext(sink) as archive:
        output = _TarOutput(target, archive)
        yield output
        output.seal(notes or {})
        archive.write(bytes(2 * _BLOCK))
