"""Whole or absent: write in a staging folder, then put the result in its place in one step.

Which files make way is the caller's decision. Nothing else in the target's folder is touched.
"""

import contextlib
import ctypes
import errno
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shardbook.errors import CheckpointError, describe_os_error, some
from shardbook.storage import journal
from shardbook.storage.bucket import BucketLocation, renames
from shardbook.storage.disk import copy_permissions, entries, folders_above, is_real_folder, is_visible, sync_folder
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.output import MANIFEST, Output
from shardbook.storage.reading import replaced_path
from shardbook.storage.sink import Digest
from shardbook.storage.staging import Staging, clear_dead
from shardbook.team import Team

_SECONDS_TO_APPEAR = 3


class Room(NamedTuple):
    """How a new checkpoint fits in at its target."""

    #: The files of the old checkpoint, which make way, with its commit marker first.
    old: Sequence[str] = ()
    #: The new files that are left out, because somebody else's have their names.
    skipped: Sequence[str] = ()
    #: Whether `old` is a whole checkpoint, and not just the remains of a save.
    is_whole: bool = True


class Policy(Protocol):
    """Decides what a write replaces. Each method refuses by raising."""

    def check(self) -> Room:
        """What would be replaced, as far as that is known before anything is written."""

    def make_room(self, new: Collection[str]) -> Room:
        """What files of these names replace, now that they are ready."""


class ExistsError(CheckpointError):
    """A checkpoint is already there, and may not be replaced."""


class Stage:
    """A checkpoint on its way to `target`. Creating it and `commit` are collective.

    Write through `output`. For a target that is a single file, create just `file_name` in it.
    """

    def __init__(self, target: Location, team: Team, policy: Policy, single_file: bool = False) -> None:
        self.target, self.team, self._policy, self._single_file = target, team, policy, single_file
        self._staging: Staging | None = None  # on the leader only
        self._committed = False
        self.file_name, self.output = target.name, Output(target)
        try:
            if isinstance(target, LocalLocation):
                self._path = Path(os.path.realpath(target.path))
                self.file_name = self._path.name
                folder, self.is_staged = team.agree(os.path.abspath(target.path), self._prepare)
                if self.is_staged:
                    require_shared(folder.path.parent, target, team)
            else:
                team.from_leader(lambda: self._require_unused(target.exists()))
                folder, self.is_staged = target.parent if single_file else target, False  # type: ignore[assignment]
        except BaseException:
            self.abandon()
            raise
        self.output = Output(folder)

    def _require_unused(self, is_used: bool) -> None:
        """Where nothing can be renamed, files go to their final names, and the marker alone commits them."""
        if is_used:
            raise ExistsError(
                f"{self.target} already exists, and an object store cannot replace it safely. Choose a new name."
            )

    def _prepare(self, targets: list[str]) -> tuple[LocalLocation, bool]:
        """The folder to write in, and whether that is a staging folder."""
        if len(set(targets)) > 1:
            raise CheckpointError(f"All ranks must save to one folder, but they named {some(sorted(set(targets)))}.")
        path = self._path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            clear_debris(path)
            is_folder = path.is_dir() and not self._single_file
            renames_folders, renames_files = renames(path if is_folder else path.parent, path.name)
            if not renames_files:
                self._clear_bucket(self._policy.check())
                return BucketLocation(path.parent if self._single_file else path), False
            with journal.exclusive(path) if is_folder else contextlib.nullcontext():
                replaces = bool(self._policy.check().old)
                self._staging = Staging.create(path if is_folder else path.parent, path.name)
                if is_folder and replaces:  # the caller is then free to move the old checkpoint away meanwhile
                    with contextlib.suppress(OSError):  # it is a mount point, or the folder above is not ours
                        self._staging.move_to(path.parent)
            self._staging.content.mkdir()
            if is_folder:
                copy_permissions(path, self._staging.content)  # so the new files take its group, and are as private
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.target}: {error.strerror}.") from error
        return (LocalLocation if renames_folders else BucketLocation)(self._staging.content), True

    def _clear_bucket(self, room: Room) -> None:
        """What a killed save left may go, but a whole checkpoint could not be replaced safely."""
        self._require_unused(bool(room.old) and room.is_whole)
        for name in room.old:
            os.unlink(self._path / name)

    def commit(self, notes: Mapping[str, Any] | None = None) -> Sequence[str]:
        """Make the checkpoint visible, once every rank has closed its files. Returns the files that were skipped."""

        def finish(reports: list[dict[str, Digest]]) -> Sequence[str]:
            for written in reports:
                self.output.written.update(written)
            try:
                self._require_all_files()
                if self._staging is None:
                    if not self._single_file:
                        self.output.seal(notes or {})
                    return ()
                if self._single_file:
                    self._place_file(self._staging.content / self.file_name)
                    return ()
                return self._place_folder(self._staging, notes or {})
            except OSError as error:
                raise CheckpointError(f"Cannot write {self.target}: {describe_os_error(error)}.") from error

        self._committed = True  # from here on, a rank that loses contact cannot tell that its files are not needed
        skipped = self.team.agree(self.output.written, finish)
        self.abandon()
        return skipped

    def _require_all_files(self) -> None:
        folder = self.output.location
        if isinstance(folder, LocalLocation) and (
            lost := [name for name in self.output.written if not is_visible(folder.path / name)]
        ):
            raise CheckpointError(
                f"{some(lost)} went missing while {self.target} was being written. "
                "Another job removed them, or the ranks do not share this file system."
            )

    def _place_file(self, new: Path) -> None:
        path = self._path
        sync_folder(new.parent)  # on macOS, the data is not on the disk until then
        try:
            os.link(new, path)  # which, unlike a rename, never replaces
        except OSError as error:
            # On a file system without hard links, jobs take turns.
            with contextlib.nullcontext() if error.errno == errno.EEXIST else journal.exclusive(path.parent):
                if self._policy.make_room([path.name]).old:
                    copy_permissions(path, new)
                os.replace(new, path)
        sync_folder(path.parent)

    def _place_folder(self, staging: Staging, notes: Mapping[str, Any]) -> Sequence[str]:
        path, output = self._path, self.output
        # A strategy may have written files of its own, which the next overwrite must know to be the checkpoint's.
        others = [name for name in entries(staging.content) if name not in output.written]
        others = sorted(name for name in others if not is_real_folder(staging.content / name))
        output.seal(notes, others)
        for folder, _, _ in os.walk(staging.content):
            sync_folder(folder)
        if not os.path.lexists(path):
            try:
                os.rename(staging.content, path)
            except OSError:
                pass  # the folder has appeared just now, or is in a bucket that renames only files
            else:
                sync_folder(path.parent)
                return ()
        path.mkdir(exist_ok=True)
        with journal.exclusive(path):
            last = {MANIFEST: 1, ".metadata": 2} | dict.fromkeys(output.markers, 3)  # plain DCP has no other marker
            new = sorted({*output.written, *others}, key=lambda name: (last.get(name, 0), name))
            old, skipped, _ = self._make_room_or_set_aside(staging, new)
            if skipped:
                for name in skipped:
                    os.unlink(staging.content / name)
                    del output.written[name]
                    new.remove(name)
                output.seal(notes, others)
            _inherit_permissions(path, old, staging.content, new)
            if not (old and _exchanged(path, old, staging, new)):
                with contextlib.suppress(OSError):
                    staging.move_to(path)  # should we be killed, the new files then go wherever the folder goes
                journal.replace_files(path, staging.path, old, new)
        return skipped

    def _make_room_or_set_aside(self, staging: Staging, new: list[str]) -> Room:
        """A file that has got in the way since the write began must not cost what was written."""
        try:
            return self._policy.make_room(new)
        except ExistsError:
            raise
        except CheckpointError as error:
            aside = self._path.with_name(f"{self._path.name}.unplaced-{secrets.token_hex(4)}")
            with contextlib.suppress(OSError):
                os.rename(staging.content, aside)
                raise CheckpointError(f"{error} The new checkpoint is whole, in {aside}.") from error
            raise

    def abandon(self) -> None:
        """Remove whatever was written and is not part of a committed checkpoint. Not collective."""
        if staging := self._staging:
            self._staging = None
            staging.discard()
        elif isinstance(folder := self.output.location, BucketLocation) and not self._committed:
            for name in self.output.written:
                with contextlib.suppress(OSError):
                    os.unlink(folder.path / name)


def _inherit_permissions(folder: Path, old: Sequence[str], content: Path, new: Sequence[str]) -> None:
    """Each new file takes after the old one of its name, or else after another of them."""
    regular = dict.fromkeys(name for name in old if not os.path.islink(folder / name))
    for name in new if regular else ():
        copy_permissions(folder / (name if name in regular else next(iter(regular))), content / name)
    for name in {above for each in new for above in folders_above(each)}:
        if is_real_folder(folder / name):
            copy_permissions(folder / name, content / name)


def _holds_only(folder: Path, names: Collection[str], staging: Staging) -> bool:
    """Whether `folder` can go as a whole: it has nothing else in it, and is not where this program is working."""
    ours = (journal.LOCK, staging.path.name)
    if not all(name in names or name.partition("/")[0] in ours for name in entries(folder)):
        return False
    with contextlib.suppress(OSError):
        return not Path.cwd().is_relative_to(folder)
    return True


def _exchanged(folder: Path, old: Sequence[str], staging: Staging, new: Sequence[str]) -> bool:
    """Replace the whole folder in one system call, if it holds just the checkpoint and the system can."""
    if not (_holds_only(folder, set(old), staging) and copy_permissions(folder, staging.content)):
        return False
    try:
        staging.move_to(folder.parent)
    except OSError:  # it is a mount point, or the folder above is not ours to write in
        return False
    staging.will_receive([*old, *new, journal.LOCK, *(above for name in new for above in folders_above(name))])
    if not _exchange(staging.content, folder):
        return False
    sync_folder(folder.parent)
    return True


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two names atomically, if the system can."""
    system, working_directory = ctypes.CDLL(None), -100
    exchange = 2  # both RENAME_EXCHANGE on Linux and RENAME_SWAP on macOS
    if renameat2 := getattr(system, "renameat2", None):
        return renameat2(working_directory, bytes(first), working_directory, bytes(second), exchange) == 0
    renamex_np = getattr(system, "renamex_np", None)
    return renamex_np is not None and renamex_np(bytes(first), bytes(second), exchange) == 0


def remove(path: Path, files: Callable[[], Sequence[str]]) -> None:
    """Delete a checkpoint: a file, or those `files` of a folder. A kill never leaves half of it to be read."""
    if not is_real_folder(path):
        path.unlink(missing_ok=True)
        return
    staging = Staging.create(path.parent, path.name)
    try:
        with journal.exclusive(path):
            old = files()
            if _holds_only(path, set(old), staging):
                with contextlib.suppress(OSError):  # a bucket renames no folder, and a full disk takes no note
                    staging.will_receive([*old, journal.LOCK])
                    os.rename(path, staging.content)
                    return
            journal.replace_files(path, staging.path, old, ())
        with contextlib.suppress(OSError):  # it holds other files
            os.rmdir(path)
    finally:
        staging.discard()


def clear_debris(target: Path) -> None:
    """Undo what killed writers of `target` left behind."""
    if is_real_folder(old := replaced_path(target)):
        if target.exists():
            old.rename(old.with_name(f".{target.name}.{secrets.token_hex(4)}.staging"))
        else:
            old.rename(target)
    for folder in (target.parent, target):
        clear_dead(folder, target.name)


def require_shared(witness: Path, target: object, team: Team) -> None:
    """Refuse `target` unless every rank sees `witness`, which the leader has just made. Collective."""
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
