"""Replace some of a folder's files as if in one step: list the moves in a journal, make them, and delete the journal.

Whoever finds the journal of a killed job finishes its work, so the folder is only ever read whole. Other tools do not
know of the journal. For them, the old commit marker goes first and the new one comes last.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardbook.errors import CheckpointError, describe_os_error, parsing, some
from shardbook.storage.disk import first_link, folders_above, idle_seconds, is_real_folder, sync_folder
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import check_relative_name
from shardbook.storage.lock import Lock
from shardbook.storage.sink import Digest

JOURNAL, LOCK = ".shardbook-journal", ".shardbook-lock"
#: Matches the name of a staging folder; the group is its target's name.
STAGING_NAME = re.compile(r"\.([^/]*)\.[0-9a-f]{8}\.staging")
#: The folder, inside a staging folder, that holds the new checkpoint.
CONTENT = "new"
_LONGEST_COMMIT_SECONDS = 60


def staging_path(folder: Path, target_name: str) -> Path:
    """A new name in `folder` for a staging folder."""
    return folder / f".{target_name}.{secrets.token_hex(4)}.staging"


def is_bookkeeping(name: str) -> bool:
    """Whether this is one of the hidden names that a write uses while it runs."""
    return name in (JOURNAL, LOCK) or bool(STAGING_NAME.fullmatch(name))


class Journal(NamedTuple):
    #: The staging folder, inside the checkpoint's folder or beside it.
    staging: str
    #: The files to take out, in order, each with its fingerprint.
    old: dict[str, list[int]]
    #: The files to move in, with the commit marker last.
    new: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        """The journal in `folder`, if any. It may come from a stranger, so no name in it may lead outside."""
        if not os.path.exists(folder / JOURNAL):
            return None
        file = LocalLocation(folder / JOURNAL).file()
        with parsing(file, "a Shardbook journal"):
            journal = cls(**file.read_json())
            staging = folder / journal.staging
            if not STAGING_NAME.fullmatch(journal.staging.removeprefix("../")) or os.path.islink(staging):
                raise ValueError("it names no staging folder")
            for root, names in ((folder, journal.old.keys()), (staging, [f"{CONTENT}/{n}" for n in journal.new])):
                if any(first_link(root, check_relative_name(name, folder)) != name for name in names):
                    raise ValueError("it names a file behind a link")
            return journal

    def carry_out(self, folder: Path) -> None:
        """Make the moves that have not been made yet: the old files out, and then the new ones in.

        It can be killed and run again at any point. It refuses if a file has changed since the journal was written.
        """
        staging = folder / self.staging
        waiting = [name for name in self.new if os.path.lexists(staging / CONTENT / name)]
        arrived = set(self.new).difference(waiting)
        leaving = [name for name in self.old if name not in arrived and _is_file_or_link(folder / name)]
        surprises = [name for name in leaving if _fingerprint(folder / name) != self.old[name]]
        surprises += [name for name in waiting if name not in self.old and _is_file_or_link(folder / name)]
        surprises += [name for name in arrived if not os.path.lexists(folder / name)]
        if surprises:
            raise CheckpointError(
                f"A write to {folder} was cut off, and cannot be finished because {some(surprises)} changed since. "
                f"Move that away to have it finished, or delete {folder / JOURNAL} to give it up."
            )
        for number, name in enumerate(leaving):
            if self.new:  # deleting a large file is slow, and can wait until the checkpoint is whole again
                os.replace(folder / name, staging / f"old-{number}")
            else:
                os.unlink(folder / name)
            if number == 0:
                sync_folder(folder)
        needed = {above for name in self.new for above in folders_above(name)}
        for emptied in sorted({above for name in self.old for above in folders_above(name)} - needed, reverse=True):
            with contextlib.suppress(OSError):  # it holds other files
                os.rmdir(folder / emptied)
        for name in waiting:
            if first_link(folder, name) != name:
                raise CheckpointError(f"Cannot finish writing {folder}: {first_link(folder, name)} is a link.")
            if name == self.new[-1]:
                for changed in ("", *needed):
                    sync_folder(folder / changed)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / CONTENT / name, folder / name)
        sync_folder(folder)
        os.unlink(folder / JOURNAL)


def _is_file_or_link(path: Path) -> bool:
    return os.path.lexists(path) and not is_real_folder(path)


def _fingerprint(path: Path) -> list[int]:
    """The size, and a checksum of the last bytes. Unlike a time, these survive a copy."""
    size = os.lstat(path).st_size
    if os.path.islink(path) or not os.access(path, os.R_OK):
        return [size]
    return [size, Digest.of(LocalLocation(path).file().read_bytes(max(0, size - 4096))).crc]


def replace_files(folder: Path, staging: Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Take `old` out of `folder`, and move `new` in from `staging`. The caller holds the folder, with `exclusive`."""
    for holder in {(folder / name).parent for name in (*old, *new)}:
        if holder.is_dir() and not os.access(holder, os.W_OK):  # found now, while the old checkpoint is whole
            raise CheckpointError(f"Cannot write in {holder}: Permission denied.")
    marker_first = sorted(old, key=lambda name: name not in new[-1:])
    journal = Journal(
        os.path.relpath(staging, folder), {name: _fingerprint(folder / name) for name in marker_first}, list(new)
    )
    with LocalLocation(staging / JOURNAL).create() as sink:
        sink.write(json.dumps(journal._asdict()).encode())
    try:
        os.rename(staging / JOURNAL, folder / JOURNAL)
    except OSError:
        if new:
            raise
        shutil.copyfile(staging / JOURNAL, folder / JOURNAL)  # a bucket renames nothing, and a file there appears whole
    sync_folder(folder)
    journal.carry_out(folder)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[Journal | None]:
    """Wait until no other job is committing in `folder`, and keep the others out.

    If a killed job left a journal, its work is finished first, and that journal is yielded.
    """
    path = folder / LOCK
    while not (lock := Lock.take(path, lambda: idle_seconds(path) > _LONGEST_COMMIT_SECONDS)):
        time.sleep(0.005)
    try:
        if journal := Journal.read(folder):
            if journal.new and _is_file_or_link(folder / journal.new[-1]):
                # With a marker in place, the work was not begun, or is done, or another tool has saved here since.
                os.unlink(folder / JOURNAL)
            else:
                journal.carry_out(folder)
        yield journal
    finally:
        lock.release()


def settle(folder: Path, signs: Sequence[str] = (JOURNAL,)) -> None:
    """Return once no commit is half done in `folder`. It is left untouched unless it has a file named in `signs`."""
    try:
        if any(os.path.exists(folder / sign) for sign in signs):
            with exclusive(folder) as finished:
                was_removal = finished is not None and not finished.new
            if was_removal:
                with contextlib.suppress(OSError):  # it holds other files
                    os.rmdir(folder)
    except OSError as error:
        if os.path.exists(folder / JOURNAL):
            raise CheckpointError(
                f"A write to {folder} is under way or was cut off, and cannot be finished from here "
                f"({describe_os_error(error)}). Run `shardbook inspect` on it as a user who may write there."
            ) from error
