"""Read one version of a checkpoint, while another job may be replacing it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from shardbook.errors import ChangedError, CheckpointError
from shardbook.storage.disk import is_visible
from shardbook.storage.journal import JOURNAL, settle
from shardbook.storage.local import LocalLocation, identity
from shardbook.storage.location import Location
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.staging import replaced_path


def settled(location: Location) -> Location:
    """Where to read the checkpoint at `location`, once no commit is half done there."""
    if not isinstance(location, LocalLocation):
        return location
    if not is_visible(location.path) and os.path.exists(old := replaced_path(Path(os.path.realpath(location.path)))):
        return LocalLocation(old)
    settle(location.path)
    return location


def _version(path: Path) -> object:
    """A value that changes with every commit at `path`, as each brings a new file or manifest. None during one."""

    def look() -> object:
        with contextlib.suppress(OSError):
            if not os.path.isdir(path):
                return identity(os.stat(path))
            return os.stat(path).st_ino, os.path.exists(path / MANIFEST) and identity(os.stat(path / MANIFEST))
        return "absent"

    before = look()
    return before if not os.path.exists(path / JOURNAL) and look() == before else None


@contextlib.contextmanager
def unchanged(location: Location) -> Iterator[Location]:
    """Raise, in place of the block's own result or refusal, if the checkpoint is replaced during the block."""
    location = settled(location)
    if not isinstance(location, LocalLocation):
        yield location  # we never replace what is in an object store
        return
    while (version := _version(location.path)) is None:
        settle(location.path)
    try:
        yield location
    except (CheckpointError, OSError) as error:
        if _version(location.path) == version:
            raise
        changed = ChangedError.of(location)
        vars(changed).update(vars(error))  # which records whether the other ranks know of it
        raise changed from error
    if _version(location.path) != version:
        raise ChangedError.of(location)
