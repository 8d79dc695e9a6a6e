"""The two interfaces to stored bytes. A reader sees only these, so it works on disks, tars and object stores."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import Any

from shardbook import limits
from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing, printable
from shardbook.storage.sink import Sink


class File(ABC):
    """A run of bytes of known size that can be read at any offset."""

    #: How much to fetch at once. On a disk this should fit the CPU's cache, so that hashing finds it there.
    block_bytes = 512 << 10
    #: Differs once the file has been changed or replaced, where the storage can tell.
    identity: object = None

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from `offset`, or raise. Callers stay within `size`: see `require`."""

    def window(self, offset: int, length: int) -> memoryview:
        """A view of a range, for a caller that wants scattered parts of it. A local file maps it, with no copy."""
        buffer = memoryview(bytearray(length))
        self.read_into(offset, buffer)
        return buffer

    def origin(self) -> tuple[str, int]:
        """The outermost file that these bytes lie in, and where they start there."""
        return self.label, 0

    def require(self, offset: int, length: int, what: str = "its data") -> None:
        """Refuse a byte range that the file does not have."""
        if offset < 0 or length < 0 or offset + length > self.size:
            self.refuse_lfs_pointer()
            raise DamagedCheckpointError(
                f"{self} is cut short or damaged: it has {self.size:,} bytes, but {what} "
                f"should lie at bytes {offset:,} to {offset + length:,}. Copy or download it again."
            )

    def refuse_lfs_pointer(self) -> None:
        """Name the usual reason why a large file is tiny."""
        if self.size < 1024 and self.head(32).startswith(b"version https://git-lfs"):
            raise DamagedCheckpointError(f"{self} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")

    def read_bytes(self, offset: int = 0, length: int | None = None) -> bytes:
        """The whole file, or a range of it."""
        length = self.size - offset if length is None else length
        self.require(offset, length)
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def blocks(self, block_bytes: int = 4 << 20) -> Iterator[bytes]:
        """The whole file, a block at a time."""
        for offset in range(0, self.size, block_bytes):
            yield self.read_bytes(offset, min(block_bytes, self.size - offset))

    def windows(self, length: int = 8 << 20) -> Iterator[memoryview]:
        """The whole file, a `window` at a time."""
        for offset in range(0, self.size, length):
            yield self.window(offset, min(length, self.size - offset))

    def head(self, length: int) -> bytes:
        """Up to `length` bytes from the start."""
        return self.read_bytes(0, min(length, self.size))

    def read_text(self) -> str:
        """The text of a small file: UTF-8, or UTF-16 as Windows saves it, with or without a byte order mark."""
        limits.enforce(f"The size of {self}", self.size, limits.TEXT_BYTES)
        data = self.read_bytes()
        with parsing(self, "UTF-8 text"):
            return data.decode(json.detect_encoding(data))

    def read_json(self) -> dict[str, Any]:
        """The object in a JSON file."""
        with parsing(self, "a JSON object"):
            value = json.loads(self.read_text())
            if not isinstance(value, dict):
                raise TypeError(f"it holds a {type(value).__name__}")
            return value

    def part(self, offset: int, length: int, label: str | None = None) -> "File":
        """A range of this file as a file of its own, such as a tar member."""
        self.require(offset, length, label or "its data")
        return _Part(self, offset, length, label or self.label)

    def stream(self) -> io.BufferedReader:
        """A seekable binary stream, for libraries that want one."""
        return _BoundedReader(self)

    def __str__(self) -> str:
        return printable(self.label)

    def __repr__(self) -> str:
        return f"<File {self}, {self.size:,} bytes>"


class MemoryFile(File):
    """Bytes that are already in memory."""

    def __init__(self, label: str, data: bytes) -> None:
        super().__init__(label, len(data))
        self.data, self._view = data, memoryview(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._view[offset : offset + len(buffer)]


class _Part(File):
    def __init__(self, outer: File, offset: int, size: int, label: str) -> None:
        super().__init__(label, size)
        self._outer, self._offset = outer, offset
        self.block_bytes = outer.block_bytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._outer.read_into(self._offset + offset, buffer)

    def origin(self) -> tuple[str, int]:
        label, start = self._outer.origin()
        return label, start + self._offset

    def window(self, offset: int, length: int) -> memoryview:
        return self._outer.window(self._offset + offset, length)


class _RawStream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._file.size - self._position)]
        if view:
            self._file.read_into(self._position, view)
        self._position += len(view)
        return len(view)


class _BoundedReader(io.BufferedReader):
    """Never allocates more than the file holds, whatever length a damaged header asks for."""

    def __init__(self, file: File) -> None:
        super().__init__(_RawStream(file))
        self._size = file.size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, self._size) if size else size)


def check_relative_name(name: str, owner: object) -> str:
    """Refuse a name, usually taken from a file, that would reach outside the folder of `owner`."""
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or "\0" in name or PureWindowsPath(name).is_absolute():
        raise CheckpointError(f"The name {name!r} points outside {owner}, so it is refused.")
    return name


class Location(ABC):
    """A name that may be a file, a folder or nothing yet."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the path."""

    @property
    @abstractmethod
    def parent(self) -> "Location":
        """The folder above."""

    @abstractmethod
    def _child(self, name: str) -> "Location": ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The sorted names in this folder."""

    @abstractmethod
    def file(self) -> File:
        """The bytes here. A missing file is a `DamagedCheckpointError` that names it."""

    @abstractmethod
    def __str__(self) -> str: ...

    def create(self) -> Sink:
        """Start a new file here."""
        raise CheckpointError(f"{self} cannot be written to.")

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def children(self) -> list["Location"]:
        return [self._child(name) for name in self.names()]

    def files(self, skip: Callable[[str], bool] = lambda name: False, depth: int = 8) -> dict[str, File]:
        """The files in this folder and up to `depth` folders below it, by relative path, less the paths to `skip`."""
        found: dict[str, File] = {}
        folders = [("", self)] if self.is_dir() else []
        for prefix, folder in folders:
            for child in folder.children():
                if skip(name := prefix + child.name):
                    continue
                if child.is_file():
                    found[name] = child.file()
                elif child.is_dir() and name.count("/") < depth:
                    folders.append((f"{name}/", child))
        return dict(sorted(found.items()))

    def __truediv__(self, name: str) -> "Location":
        return self._child(check_relative_name(name, self))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self}>"
