"""A folder being written, and the manifest that lets its every byte be checked later."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.storage.location import File, Location, check_relative_name
from shardbook.storage.sink import Digest, Sink

MANIFEST = "shardbook.json"
_MANIFEST_VERSION = 1


class Output:
    """Creates the files of a new checkpoint, and remembers their digests. Archives override `_open`."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.written: dict[str, Digest] = {}
        self.markers: dict[str, bytes] = {}
        self.manifest = Manifest()  # as `seal` wrote it

    def _open(self, name: str) -> Sink:
        return (self.location / name).create()

    @contextlib.contextmanager
    def create(self, name: str, expected_bytes: int = 0) -> Iterator[Sink]:
        """A new file at a relative path. If it may be very large, say roughly how large."""
        with self._open(check_relative_name(name, "the output")) as sink:
            sink.expected_bytes = expected_bytes
            yield sink
        self.written[name] = sink.digest

    def write_bytes(self, name: str, data: bytes) -> None:
        with self.create(name) as sink:
            sink.write(data)

    def copy(self, name: str, source: File) -> None:
        with self.create(name, source.size) as sink:
            for block in source.blocks():
                sink.write(block)

    def write_marker(self, name: str, data: bytes) -> None:
        """Set the file whose presence says that the checkpoint is complete. `seal` writes it, last of all."""
        self.markers[name] = data

    def seal(self, notes: Mapping[str, Any], others: Sequence[str] = ()) -> None:
        """Write the manifest, then the markers. `others` are files of the checkpoint that were not created here."""
        files = {**self.written, **{name: Digest.of(data) for name, data in self.markers.items()}}
        files.pop(MANIFEST, None)
        self.manifest = Manifest(files, dict(notes), tuple(others))
        self.write_bytes(MANIFEST, self.manifest.encode())
        for name, data in self.markers.items():
            self.write_bytes(name, data)

    @contextlib.contextmanager
    def subfolder(self, name: str) -> Iterator["Output"]:
        """A checkpoint inside this one, with a manifest and markers of its own."""
        inner = _Subfolder(self, name)
        yield inner
        inner.seal({})


class _Subfolder(Output):
    def __init__(self, outer: Output, name: str) -> None:
        super().__init__(outer.location / name)
        self._outer, self._name = outer, name

    def _open(self, name: str) -> Sink:
        return self._outer._open(f"{self._name}/{name}")


@dataclass(frozen=True)
class Manifest:
    """The size and CRC-32 of each file we wrote, in a file that the formats' own loaders ignore."""

    files: dict[str, Digest] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    #: The files that a strategy wrote by itself. They belong to the checkpoint, and have no checksum.
    others: tuple[str, ...] = ()

    def _body(self) -> dict[str, Any]:
        body = {"version": _MANIFEST_VERSION, "notes": self.notes, "files": dict(sorted(self.files.items()))}
        return body | ({"others": self.others} if self.others else {})

    def encode(self) -> bytes:
        return json.dumps({"crc32": Digest.of(json.dumps(self._body()).encode()).crc, **self._body()}).encode()

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        """The manifest of `folder`, which is empty if another tool wrote the folder."""
        if not (folder / MANIFEST).is_file():
            return cls()
        file = (folder / MANIFEST).file()
        body = file.read_json()
        with parsing(file, "a Shardbook manifest"):
            if body.pop("crc32") != Digest.of(json.dumps(body).encode()).crc:
                raise DamagedCheckpointError(f"{file} is corrupt. Delete it to open the checkpoint without its checks.")
            if body["version"] != _MANIFEST_VERSION:
                raise CheckpointError(f"{file} has version {body['version']!r}. Upgrade Shardbook to read it.")
            files = {name: Digest(int(size), int(crc)) for name, (size, crc) in body["files"].items()}
            return cls(files, dict(body["notes"]), tuple(map(str, body.get("others", ()))))

    def read_checked(self, folder: Location, name: str) -> bytes:
        """The bytes of a file that describes tensors, where a flipped bit could misplace them unnoticed."""
        data = (folder / name).file().read_bytes()
        if name in self.files and self.files[name] != Digest.of(data):
            raise DamagedCheckpointError(
                f"{folder / name} is corrupt, or was changed after it was saved: its CRC-32 is not the one in "
                f"{MANIFEST}. If the change was meant, delete {MANIFEST}."
            )
        return data
