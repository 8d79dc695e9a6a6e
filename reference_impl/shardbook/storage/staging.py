"""The hidden folder in which a write is prepared, and clearing away those of writers that died."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardbook.errors import CheckpointError
from shardbook.storage.disk import entries, idle_seconds, is_real_folder
from shardbook.storage.journal import CONTENT, JOURNAL, LOCK, STAGING_NAME, settle, staging_path
from shardbook.storage.local import LocalLocation
from shardbook.storage.lock import Lock

#: How long a writer that cannot be asked must have been silent before it counts as dead.
SILENCE_SECONDS = 3600
_LOCK, _INVENTORY = "lock", "inventory"
#: Matches the name that `replaced_path` gives; the group is the checkpoint's name.
REPLACED_NAME = re.compile(r"\.(.+)\.replaced", re.DOTALL)


class Staging:
    """A staging folder, locked by this process until `discard`. The new checkpoint goes in its subfolder `content`."""

    def __init__(self, path: Path, lock: Lock) -> None:
        self.path, self.lock = path, lock

    @classmethod
    def create(cls, folder: Path, target_name: str) -> "Staging":
        while True:
            path = staging_path(folder, target_name)
            path.mkdir()
            if staging := cls.take(path):  # unless another job has mistaken it for debris
                return staging

    @classmethod
    def take(cls, path: Path, silence: float | None = None) -> "Staging | None":
        """The staging folder at `path`, unless it is gone or its writer may be alive."""
        with contextlib.suppress(FileNotFoundError):
            if lock := Lock.take(path / _LOCK, lambda: idle_seconds(path) > (silence or SILENCE_SECONDS)):
                return cls(path, lock)
        return None

    @property
    def content(self) -> Path:
        return self.path / CONTENT

    @property
    def _target_name(self) -> str:
        return STAGING_NAME.sub(r"\1", self.path.name)

    def move_to(self, folder: Path) -> None:
        self.path = self.path.rename(staging_path(folder, self._target_name))
        self.lock.path = self.path / _LOCK

    def will_receive(self, names: Iterable[str]) -> None:
        """List the files that may be deleted, before the target's own folder is moved here to become `content`.

        Somebody may add a file to that folder just after we last looked. It is not listed, so `discard` moves it back.
        """
        with LocalLocation(self.path / f"{_INVENTORY}.part").create() as sink:
            sink.write(json.dumps(list(names)).encode())
        os.rename(self.path / f"{_INVENTORY}.part", self.path / _INVENTORY)

    def discard(self) -> bool:
        """Delete the folder, and say whether it is gone. It stays if a commit that cannot be finished needs it."""
        try:
            target = self.path.parent / self._target_name
            settle(self.path.parent)
            settle(target, signs=(JOURNAL, LOCK))
            self._give_back(target)
            with contextlib.suppress(OSError):
                self.move_to(self.path.parent)  # so a writer that was wrongly taken for dead fails, and commits nothing
        except (CheckpointError, OSError, ValueError):
            return False
        finally:
            self.lock.release()
        shutil.rmtree(self.path, ignore_errors=True)
        return not self.path.exists()

    def _give_back(self, target: Path) -> None:
        """Move back to `target` whatever came here with its folder and was not listed by `will_receive`."""
        if not ((self.path / _INVENTORY).exists() and is_real_folder(self.content)):
            return
        for name in set(entries(self.content)).difference(json.loads((self.path / _INVENTORY).read_bytes())):
            if os.path.lexists(target / name):
                raise FileExistsError(target / name)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self.content / name, target / name)
        os.unlink(self.path / _INVENTORY)


def stagings_in(folder: Path, target_name: str | None = None) -> Iterator[Path]:
    """The staging folders in `folder`, or just one target's."""
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        match = STAGING_NAME.fullmatch(name)
        if match and target_name in (None, match[1]) and is_real_folder(folder / name):
            yield folder / name


def clear_dead(folder: Path, target_name: str | None = None, dry_run: bool = False) -> list[str]:
    """Delete the staging folders in `folder` whose writers are dead, or just one target's, and return their names."""
    cleared = []
    for path in stagings_in(folder, target_name):
        with contextlib.suppress(OSError):  # it is another user's
            if staging := Staging.take(path):
                if dry_run:
                    staging.lock.release()
                if dry_run or staging.discard():
                    cleared.append(path.name)
    return cleared


def replaced_path(path: Path) -> Path:
    """Where release 0.1.0 kept the old checkpoint between the two renames of an overwrite."""
    return path.parent / f".{path.name}.replaced"


def clear_debris(target: Path) -> None:
    """Undo what killed writers of `target` left behind."""
    if is_real_folder(old := replaced_path(target)):
        if target.exists():
            old.rename(staging_path(target.parent, target.name))
        else:
            old.rename(target)
    for folder in (target.parent, target):
        clear_dead(folder, target.name)
