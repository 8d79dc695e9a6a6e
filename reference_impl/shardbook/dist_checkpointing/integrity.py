"""``integrity.json``: the SHA-256 of each file, which Megatron writes and checks when asked to verify integrity."""

import hashlib
import json

from shardbook.errors import DamagedCheckpointError, parsing
from shardbook.formats.distributed.torch_dist import INDEX, index_bytes
from shardbook.storage.commit import Stage
from shardbook.storage.location import Location
from shardbook.storage.manifest import Manifest

INTEGRITY = "integrity.json"


def _sha256(location: Location) -> str:
    return hashlib.file_digest(location.file().stream(), "sha256").hexdigest()


def write_digests(stage: Stage) -> None:
    """Collective. Each rank reads back the files that it wrote."""
    output = stage.output

    def write(digests_by_rank: list[dict[str, str]]) -> None:
        files = {name: hashlib.sha256(data).hexdigest() for name, data in output.markers.items()}
        for digests in digests_by_rank:
            files |= digests
        # A user's strategy may have written files by itself.
        files |= {name: _sha256(output.location / name) for name in output.location.files() if name not in files}
        output.write_bytes(INTEGRITY, json.dumps({"algorithm": "sha256", "files": files}, indent=2).encode())

    stage.team.agree({name: _sha256(output.location / name) for name in output.written}, write)


def read_digests(folder: Location) -> dict[str, str]:
    """The SHA-256 that ``integrity.json`` lists for each file."""
    file = (folder / INTEGRITY).file()
    body = file.read_json()
    with parsing(file, "Megatron's list of SHA-256 digests"):
        if body["algorithm"] != "sha256":
            raise ValueError(f"it names the algorithm {body['algorithm']!r}")
        return {name: digest.lower() for name, digest in body["files"].items()}


def check_digest(file: Location, expected: str | None) -> None:
    if expected is not None and expected != _sha256(file):
        raise DamagedCheckpointError(
            f"{file} is corrupt, or was changed after it was saved: its SHA-256 is not the one in {INTEGRITY}. "
            f"If the change was meant, delete {INTEGRITY}."
        )


def check_index(folder: Location) -> None:
    """Check the index, of which a rank may read only a part. All else that a load reads has CRCs of its own."""
    if INDEX in (manifest := Manifest.read(folder)).files:
        index_bytes(manifest, folder)
    if (folder / INTEGRITY).is_file():
        check_digest(folder / INDEX, read_digests(folder).get(INDEX))
