"""A folder being written, which keeps the size and CRC-32 of each file for its manifest."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardbook.storage.location import File, Location, check_relative_name
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.sink import Digest, Sink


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
