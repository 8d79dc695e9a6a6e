"""Turn a path or a URL into a `Location`. The rest of the package takes the storage's basic types from here."""

import os
from pathlib import Path

from shardbook.errors import CheckpointError
from shardbook.storage.base import File, Location, MemoryFile, check_relative_name
from shardbook.storage.local import LocalLocation
from shardbook.storage.remote import RemoteLocation

__all__ = ["File", "Location", "MemoryFile", "PathLike", "check_relative_name", "locate"]

PathLike = str | os.PathLike[str] | Location


def locate(path: PathLike) -> Location:
    """The location that a path or an fsspec URL names."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise CheckpointError(f"Expected a path or URL, found {path!r}.")
    text = os.fspath(path).removeprefix("file://")
    return RemoteLocation(text) if "://" in text else LocalLocation(Path(os.path.expanduser(text)))
