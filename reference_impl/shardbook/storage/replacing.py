"""Put a new checkpoint into a folder that already exists, or take one out, and touch no other file there.

If the folder holds only the old checkpoint, one system call exchanges it for the staged folder. Otherwise the files
are moved one by one, under a `journal`.
"""

import contextlib
import ctypes
import os
import secrets
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from shardbook.errors import CheckpointError
from shardbook.storage import journal
from shardbook.storage.disk import copy_permissions, entries, folders_above, is_real_folder, sync_folder
from shardbook.storage.manifest import MANIFEST
from shardbook.storage.output import Output
from shardbook.storage.staging import Staging


class Replacement(NamedTuple):
    """What a write does to the files that are already at its target."""

    #: The files of the old checkpoint, which are removed, with its marker first.
    old: Sequence[str] = ()
    #: The new files that are left out, because somebody else's files have their names.
    skipped: Sequence[str] = ()
    #: Whether `old` is a whole checkpoint, and not just the remains of a save.
    is_whole: bool = True


class Policy(Protocol):
    """Decides what a write may replace, which takes knowledge of the formats. Each method refuses by raising."""

    #: The names of files that some other tool takes as proof of a whole checkpoint. They arrive just before the marker.
    indexes: Collection[str]

    def check(self) -> Replacement:
        """What would be replaced, as far as that is known before anything is written."""

    def replaced_by(self, new: Collection[str]) -> Replacement:
        """What the files named `new` replace, now that they have been written."""


class ExistsError(CheckpointError):
    """A checkpoint is already there, and may not be replaced."""


def stage_for(folder: Path, policy: Policy) -> Staging:
    """A staging folder for a write into `folder`: beside it if it holds a checkpoint to replace, and else inside it."""
    with journal.exclusive(folder):
        replaces = bool(policy.check().old)
        staging = Staging.create(folder, folder.name)
        if replaces:  # the caller is then free to move the old checkpoint away meanwhile
            with contextlib.suppress(OSError):  # it is a mount point, or the folder above is not ours
                staging.move_to(folder.parent)
        return staging


def move_into(folder: Path, staging: Staging, output: Output, policy: Policy) -> Sequence[str]:
    """Put the sealed checkpoint in `staging` into `folder`, in place of the old one. Returns the files left out."""
    folder.mkdir(exist_ok=True)
    with journal.exclusive(folder):
        notes, others = output.manifest.notes, output.manifest.others
        turn = {MANIFEST: 1} | dict.fromkeys(policy.indexes, 2) | dict.fromkeys(output.markers, 3)
        new = sorted({*output.written, *others}, key=lambda name: (turn.get(name, 0), name))
        old, skipped, _ = _decide_or_set_aside(folder, staging, new, policy)
        if skipped:
            for name in skipped:
                os.unlink(staging.content / name)
                del output.written[name]
                new.remove(name)
            output.seal(notes, others)
        _inherit_permissions(folder, old, staging.content, new)
        if not (old and _exchanged(folder, old, staging, new)):
            with contextlib.suppress(OSError):
                staging.move_to(folder)  # should we be killed, the new files then go wherever the folder goes
            journal.replace_files(folder, staging.path, old, new)
    return skipped


def _decide_or_set_aside(folder: Path, staging: Staging, new: list[str], policy: Policy) -> Replacement:
    """Ask what `new` replaces. If a file has got in the way since the write began, keep our work under another name."""
    try:
        return policy.replaced_by(new)
    except ExistsError:
        raise
    except CheckpointError as error:
        aside = folder.with_name(f"{folder.name}.unplaced-{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):
            os.rename(staging.content, aside)
            raise CheckpointError(f"{error} The new checkpoint is whole, in {aside}.") from error
        raise


def _inherit_permissions(folder: Path, old: Sequence[str], content: Path, new: Sequence[str]) -> None:
    """Give each new file the permissions of the old file of its name, or else those of any old file."""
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
    """Delete a checkpoint: a file, or the `files` of a folder. A kill never leaves half of it to be read."""
    if not is_real_folder(path):
        path.unlink(missing_ok=True)
        return
    staging = Staging.create(path.parent, path.name)
    try:
        with journal.exclusive(path):
            old = files()
            if _holds_only(path, set(old), staging):
                with contextlib.suppress(OSError):  # a bucket renames no folder, and a full disk takes no list
                    staging.will_receive([*old, journal.LOCK])
                    os.rename(path, staging.content)
                    return
            journal.replace_files(path, staging.path, old, ())
        with contextlib.suppress(OSError):  # it holds other files
            os.rmdir(path)
    finally:
        staging.discard()
