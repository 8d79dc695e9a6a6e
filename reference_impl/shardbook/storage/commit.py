"""The commit, which leaves a checkpoint whole or absent whenever its job is killed. It has three steps.

1. Stage: every rank writes its files into a hidden staging folder, and syncs each to the disk as it closes it.
2. Seal: once all have finished, rank 0 adds the manifest, and last the marker, which says that the folder is whole.
3. Publish: rank 0 syncs the folder, and renames it. That one step cannot be left half done.

The special cases are next door: `replacing` for a target folder that exists, `bucket` for storage that cannot rename,
`staging` for what killed jobs leave behind, and `resuming` for continuing their work.
"""

import contextlib
import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardbook.errors import CheckpointError, describe_os_error, some
from shardbook.storage import bucket, journal, replacing, resuming
from shardbook.storage.disk import copy_permissions, entries, is_real_folder, is_visible, require_shared, sync_folder
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.output import Output
from shardbook.storage.replacing import Policy
from shardbook.storage.sink import Digest
from shardbook.storage.staging import Staging, clear_debris
from shardbook.team import Team


class Stage:
    """A checkpoint on its way to `target`. Every rank creates one, writes through its `output`, and calls `commit`.

    `policy` decides what may be replaced. A checkpoint that is a `single_file` must be created as `file_name`.
    """

    def __init__(
        self,
        target: Location,
        team: Team,
        policy: Policy,
        single_file: bool = False,
        resumption: resuming.Resumption | None = None,
    ) -> None:
        self.target, self.team, self._policy, self._single_file = target, team, policy, single_file
        self._resumption = None if single_file else resumption
        self._staging: Staging | None = None  # on rank 0 only
        self._committed = self.is_staged = False
        self.file_name, self.output = target.name, Output(target.parent if single_file else target)
        if not isinstance(target, LocalLocation):
            team.from_leader(lambda: bucket.require_unused(target, target.exists()))
            return
        self._path = Path(os.path.realpath(target.path))
        try:
            folder, self.is_staged = team.agree(os.path.abspath(target.path), self._prepare)
            if self.is_staged:
                require_shared(folder.path.parent, target, team)
        except BaseException:
            self.abandon()
            raise
        self.file_name, self.output = self._path.name, Output(folder)
        if self._resumption and not isinstance(folder, bucket.BucketLocation):
            self.output = resuming.ResumableOutput(folder.path, team.rank, self._resumption)

    def _prepare(self, targets: list[str]) -> tuple[LocalLocation, bool]:
        """On rank 0, given every rank's target: make the folder to write in, and say whether it is a staging folder."""
        if len(set(targets)) > 1:
            raise CheckpointError(f"All ranks must save to one folder, but they named {some(sorted(set(targets)))}.")
        path = self._path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._staging = self._resumption.adopt(path, self._policy.check) if self._resumption else None
            clear_debris(path)
            is_folder = path.is_dir() and not self._single_file
            renames_folders, renames_files = bucket.renames(path if is_folder else path.parent, path.name)
            if not renames_files:
                bucket.clear_unfinished(self.target, path, self._policy.check())
                return bucket.BucketLocation(path.parent if self._single_file else path), False
            if is_folder and not self._staging:
                self._staging = replacing.stage_for(path, self._policy)
            else:
                self._policy.check()
                self._staging = self._staging or Staging.create(path.parent, path.name)
            self._staging.content.mkdir(exist_ok=True)
            if self._resumption:
                self._resumption.mark(self._staging)
            if is_folder:
                copy_permissions(path, self._staging.content)  # so the new files take its group, and are as private
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.target}: {error.strerror}.") from error
        return (LocalLocation if renames_folders else bucket.BucketLocation)(self._staging.content), True

    def commit(self, notes: Mapping[str, Any] | None = None) -> Sequence[str]:
        """Make the checkpoint visible, once every rank has closed its files. Returns the files that were left out."""
        self._committed = True  # from here on, a rank that loses contact cannot tell that its files are not needed
        skipped = self.team.agree(self.output.written, lambda written: self._publish(written, notes or {}))
        self.abandon()
        return skipped

    def _publish(self, written_by_rank: list[dict[str, Digest]], notes: Mapping[str, Any]) -> Sequence[str]:
        """On rank 0, given the files that every rank has written: check that they are there, and publish them."""
        output, folder = self.output, self.output.location
        for written in written_by_rank:
            output.written.update(written)
        lost = isinstance(folder, LocalLocation) and [n for n in output.written if not is_visible(folder.path / n)]
        if lost:
            raise CheckpointError(
                f"{some(lost)} went missing while {self.target} was being written. "
                "Another job removed them, or the ranks do not share this file system."
            )
        try:
            if self._staging and not self._single_file:
                if self._resumption:
                    resuming.drop_unwritten(self._staging, output.written)
                return publish_folder(self._staging, self._path, output, notes, self._policy)
            if self._staging:
                publish_file(self._staging.content / self.file_name, self._path, self._policy)
            elif not self._single_file:
                output.seal(notes)  # the files have their final names already, so the marker commits them
            return ()
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.target}: {describe_os_error(error)}.") from error

    def abandon(self) -> None:
        """Remove whatever was written and is neither committed nor worth continuing. Not collective."""
        if staging := self._staging:
            self._staging = None
            if not resuming.set_aside(staging):
                staging.discard()
        elif isinstance(folder := self.output.location, bucket.BucketLocation) and not self._committed:
            for name in self.output.written:
                with contextlib.suppress(OSError):
                    os.unlink(folder.path / name)


def publish_folder(
    staging: Staging, path: Path, output: Output, notes: Mapping[str, Any], policy: Policy
) -> Sequence[str]:
    """Seal and sync the staged checkpoint, and give it the name `path`. Returns the files that were left out."""
    # A user's strategy may have written files by itself. The manifest lists them, so that an overwrite removes them.
    others = (name for name in entries(staging.content) if name not in output.written)
    output.seal(notes, sorted(name for name in others if not is_real_folder(staging.content / name)))
    for folder, _, _ in os.walk(staging.content):
        sync_folder(folder)
    resuming.unmark(staging)
    if not os.path.lexists(path):
        try:
            os.rename(staging.content, path)
        except OSError:
            pass  # the folder has appeared just now, or is in a bucket that renames only files
        else:
            sync_folder(path.parent)
            return ()
    return replacing.move_into(path, staging, output, policy)


def publish_file(staged: Path, path: Path, policy: Policy) -> None:
    """Give a staged file the name `path`. A file that is there already is replaced only if `policy` agrees."""
    sync_folder(staged.parent)  # on macOS, the data is not on the disk until then
    try:
        os.link(staged, path)  # which, unlike a rename, never replaces
    except OSError as error:
        # On a file system without hard links, jobs take turns.
        with contextlib.nullcontext() if error.errno == errno.EEXIST else journal.exclusive(path.parent):
            if policy.replaced_by([path.name]).old:
                copy_permissions(path, staged)
            os.replace(staged, path)
    sync_folder(path.parent)
