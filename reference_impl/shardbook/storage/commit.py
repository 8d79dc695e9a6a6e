"""Whole or absent: write beside the target, then put the result in its place in one step."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardbook.errors import CheckpointError, describe_os_error, some
from shardbook.storage.local import LocalLocation, replaced_path
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.output import MANIFEST, Output
from shardbook.storage.sink import Digest
from shardbook.team import Team

#: Matches the name of a staging folder; the group is its target's name.
STAGING_NAME = re.compile(r"\.(.*)\.[0-9a-f]{8}\.staging", re.DOTALL)


def holds_checkpoint(folder: Location) -> bool:
    """Whether `folder` is itself a complete checkpoint, which an overwrite may therefore remove."""
    names = set(folder.names())
    return (
        ("metadata.json" in names and bool(names & {"common.pt", ".metadata", MANIFEST}))
        or (".metadata" in names and "common.pt" not in names)
        or "model_config.yaml" in names
        or ("config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names))
        or any(name.endswith("_model_states.pt") for name in names)
    )


class Stage:
    """A checkpoint on its way to `target`. Creating it and `commit` are collective.

    Write through `output`. For a target that is a single file, create just `file_name` in it. With `share_folder`,
    a target folder may already hold other files, which stay.
    """

    def __init__(
        self, target: PathLike, team: Team, *, overwrite: bool, single_file: bool = False, share_folder: bool = False
    ) -> None:
        self.target = target = locate(target)
        self.team = team
        self._overwrite, self._single_file, self._share_folder = overwrite, single_file, share_folder
        self._lock: int | None = None
        self._staging: Path | None = None
        if isinstance(target, LocalLocation):
            self._path = Path(os.path.realpath(target.path))
            self.file_name = self._path.name
            self._staging = team.agree(os.path.abspath(target.path), self._prepare)
            self.output = Output(LocalLocation(self._staging))
            try:
                team.agree(None if self._staging.is_dir() else socket.gethostname(), self._require_shared)
            except BaseException:
                self.abandon()
                raise
        else:
            # An object store cannot rename, so files go to their final names and the marker alone commits them.
            team.from_leader(self._require_unused)
            self.file_name = target.name
            self.output = Output(target.parent if single_file else target)

    def _require_unused(self) -> None:
        if self.target.exists():
            raise CheckpointError(
                f"{self.target} already exists, and an object store cannot replace it safely. Choose a new name."
            )

    def _require_shared(self, blind_hosts: list[str | None]) -> None:
        if hosts := sorted({host for host in blind_hosts if host}):
            raise CheckpointError(
                f"{self.target} is not on a file system that all ranks share: {some(hosts, 20)} cannot see it. "
                "Use a shared folder or an object store. For conversions, set NRL_MEGATRON_CHECKPOINT_DIR to one."
            )

    def _prepare(self, targets: list[str]) -> Path:
        if len(set(targets)) > 1:
            raise CheckpointError(f"All ranks must save to one folder, but they named {some(sorted(set(targets)))}.")
        path = self._path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            clear_debris(path)
            # An existing folder is filled from inside: it may be a mount point, or someone's working directory.
            beside = self._replaces() or not path.exists()
            staging = (path.parent if beside else path) / f".{path.name}.{secrets.token_hex(4)}.staging"
            staging.mkdir()
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.target}: {error.strerror}.") from error
        self._lock = _try_lock(staging)
        return staging

    def _replaces(self) -> bool:
        """Whether the target has to make way. Refuses if it may not."""
        path = self._path
        if not path.exists():
            return False
        if not (path.is_file() if self._single_file else path.is_dir()):
            kind = "file" if self._single_file else "folder"
            raise CheckpointError(f"The output is a {kind}, but {self.target} exists and is not one.")
        if self._single_file or holds_checkpoint(LocalLocation(path)):
            if not self._overwrite:
                raise CheckpointError(
                    f"{self.target} already exists. To replace it, pass overwrite=True, or --overwrite to a command."
                )
            return True
        others = [name for name in sorted(os.listdir(path)) if not STAGING_NAME.fullmatch(name)]
        if others and not self._share_folder and MANIFEST not in others:
            raise CheckpointError(
                f"{self.target} is not a checkpoint and holds other files ({some(others)}), so it is left alone. "
                "Choose a new or empty folder."
            )
        return False

    def commit(self, notes: Mapping[str, Any] | None = None) -> None:
        """Make the checkpoint visible, once every rank has closed its files."""

        def finish(reports: list[dict[str, Digest]]) -> None:
            for written in reports:
                self.output.written.update(written)
            try:
                if not self._single_file:
                    self.output.seal(notes or {})
                if self._staging is not None:
                    self._move_into_place(self._staging)
            except OSError as error:
                raise CheckpointError(f"Cannot write {self.target}: {describe_os_error(error)}.") from error

        self.team.agree(self.output.written, finish)
        self.abandon()

    def _move_into_place(self, staging: Path) -> None:
        if lost := [name for name in self.output.written if not (staging / name).exists()]:
            raise CheckpointError(f"Another job writing {self.target} removed {some(lost)} from this one.")
        for folder, _, _ in os.walk(staging):
            _sync_folder(folder)
        path, replaces = self._path, self._replaces()  # asked again, since another job may have finished meanwhile
        if self._single_file:
            os.replace(staging / self.file_name, path)
        elif staging.parent == path and not replaces:
            self._move_up(staging)
        elif replaces:
            if staging.parent == path:
                self._staging = staging = staging.rename(path.parent / staging.name)
            _swap(staging, path)
        else:
            os.rename(staging, path)
        _sync_folder(path.parent)

    def _move_up(self, staging: Path) -> None:
        # The manifest goes first, to mark the rest as ours. `.metadata` is all that marks a plain DCP checkpoint.
        order = {MANIFEST: -1, ".metadata": 1} | dict.fromkeys(self.output.markers, 2)
        for name in sorted(os.listdir(staging), key=lambda name: order.get(name, 0)):
            if name in self.output.markers:
                _sync_folder(self._path)
            if (self._path / name).is_dir() and (self._path / MANIFEST).exists():
                os.rename(self._path / name, staging / f"{name}.unfinished")
            os.replace(staging / name, self._path / name)
        _sync_folder(self._path)

    def abandon(self) -> None:
        """Remove whatever is left in the staging folder. Not collective."""
        if self._staging is not None and self.team.leads:
            shutil.rmtree(self._staging, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def _swap(new: Path, target: Path) -> None:
    """Put `new` at `target`, and leave the old folder at `new`."""
    if not _exchange(new, target):
        old = replaced_path(target)
        os.rename(target, old)
        try:
            os.rename(new, target)
        except OSError:
            os.rename(old, target)
            raise
        _sync_folder(target.parent)
        os.rename(old, new)


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two names atomically, if the system can."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    working_directory, rename_exchange = -100, 2
    if renameat2 is None:
        return False
    if renameat2(working_directory, bytes(first), working_directory, bytes(second), rename_exchange) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def _sync_folder(folder: str | Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _try_lock(folder: Path) -> int | None:
    """A descriptor that holds `folder` until it is closed or its process dies, or None if a live writer holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # no locks here; a writer that loses its folder finds out when it commits
    return descriptor


def clear_debris(target: Path) -> None:
    """Undo what killed writers of `target` left behind."""

    def discard(folder: Path) -> None:
        # Renamed first, so that nobody takes a half-deleted folder for a whole one.
        doomed = folder.rename(folder.parent / f".{target.name}.{secrets.token_hex(4)}.staging")
        shutil.rmtree(doomed, ignore_errors=True)

    old = replaced_path(target)
    if old.exists():
        discard(old) if target.exists() else old.rename(target)
    for folder in (target.parent, target):
        for name in os.listdir(folder) if folder.is_dir() else ():
            match = STAGING_NAME.fullmatch(name)
            with contextlib.suppress(FileNotFoundError):
                if match and match[1] == target.name and (lock := _try_lock(folder / name)) is not None:
                    os.close(lock)
                    discard(folder / name)
