"""What a commit needs of a local folder: listing it without following links, syncing it, and its permissions."""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from shardbook.errors import CheckpointError, some
from shardbook.team import Team

_SECONDS_TO_APPEAR = 3


def is_real_folder(path: Path) -> bool:
    """Whether `path` is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def entries(folder: Path) -> Iterator[str]:
    """The relative name of every file and link below `folder`, and of each folder that is empty or closed to us."""
    waiting = [""]
    for prefix in waiting:
        children = []
        with contextlib.suppress(*[PermissionError] if prefix else []), os.scandir(folder / prefix) as listing:
            children = list(listing)
        if prefix and not children:
            yield prefix.removesuffix("/")
        for child in children:
            if child.is_dir(follow_symlinks=False):
                waiting.append(f"{prefix}{child.name}/")
            else:
                yield prefix + child.name


def folders_above(name: str) -> list[str]:
    """``["a", "a/b"]`` for ``a/b/c``."""
    return [name[:at] for at, character in enumerate(name) if character == "/"]


def first_link(folder: Path, name: str) -> str:
    """`name`, or the link that the way to it leads through. What lies behind a link is not inside `folder`."""
    return next((above for above in folders_above(name) if os.path.islink(folder / above)), name)


def idle_seconds(path: Path) -> float:
    """How long it is since anything at or below `path` was written."""
    try:
        below = [path / name for name in entries(path)] if is_real_folder(path) else []
        return time.time() - max(os.lstat(each).st_mtime for each in (path, *below))
    except OSError:
        return 0  # it is changing at this moment, or is not ours to look into


def sync_folder(folder: str | Path) -> None:
    """Put the names in `folder` on the disk. Syncing a file saves its bytes, but not its name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, fsync stops at the drive's cache. This empties it, for all the files that were synced before.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            fcntl.fcntl(descriptor, full_sync)
    except OSError as error:
        cannot_sync = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY)  # network file systems and buckets
        if error.errno not in cannot_sync:
            raise
    finally:
        os.close(descriptor)


def copy_permissions(old: Path, new: Path) -> bool:
    """Give `new` the mode, owner, group and access list of `old`. False if it has ended up with others."""

    def permissions(path: Path) -> tuple[int, int, int]:
        status = os.lstat(path)
        return status.st_mode, status.st_uid, status.st_gid

    mode, user, group = wanted = permissions(old)
    if stat.S_IFMT(mode) != stat.S_IFMT(os.lstat(new).st_mode):
        return False
    for owner in ((-1, group), (user, -1)):  # any member may set the group, and only root the user
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)
    return permissions(new) == wanted


def is_visible(path: Path) -> bool:
    """Whether `path` exists, even if another machine has only just made it.

    NFS remembers for up to a minute that a name was not there, until the folder that holds the name is listed.
    """
    if not os.path.exists(path):
        for folder in reversed(path.absolute().parents):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                next(listing, None)
    return os.path.exists(path)


def require_shared(witness: Path, target: object, team: Team) -> None:
    """Refuse `target` unless every rank sees `witness`, a name that rank 0 has just made there. Collective."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (seen := is_visible(witness)) and time.monotonic() < deadline:
        time.sleep(0.2)

    def decide(blind_hosts: list[str | None]) -> None:
        if hosts := sorted({host for host in blind_hosts if host}):
            raise CheckpointError(
                f"{target} is not on a file system that all ranks share: {some(hosts, 20)} cannot see it. "
                "Use a shared folder or an object store. For conversions, set NRL_MEGATRON_CHECKPOINT_DIR to one."
            )

    team.agree(None if seen else socket.gethostname(), decide)
