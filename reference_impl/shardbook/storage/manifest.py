"""The manifest, which lets every byte of a folder that we wrote be checked later."""

import json
from dataclasses import dataclass, field
from typing import Any

from shardbook.errors import CheckpointError, DamagedCheckpointError, parsing
from shardbook.storage.location import Location
from shardbook.storage.sink import Digest

MANIFEST = "shardbook.json"
_MANIFEST_VERSION = 1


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
