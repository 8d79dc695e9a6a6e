"""The hidden folder in which a write is prepared, and clearing away those of writers that died."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from shardbook.errors import CheckpointError
from shardbook.storage.disk import entries, idle_seconds, is_real_folder
from shardbook.storage.journal import CONTENT, JOURNAL, LOCK, STAGING_NAME, settle
from shardbook.storage.local import LocalLocation
from shardbook.storage.lock import Lock

#: How long a writer that cannot be asked must have been silent before it counts as dead.
SILENCE_SECONDS = 3600
_LOCK, _INVENTORY = "lock", "inventory"


class Staging:
    """A staging folder, held by this process until `discard`."""

    def __init__(self, path: Path, lock: Lock) -> None:
        self.path, self._lock = path, lock

    @classmethod
    def create(cls, folder: Path, target_name: str) -> "Staging":
        while True:
            path = _new_name(folder, target_name)
            path.mkdir()
            if staging := cls.take(path):  # unless another job has mistaken it for debris
                return staging

    @classmethod
    def take(cls, path: Path) -> "Staging | None":
        """The staging folder at `path`, unless it is gone or its writer may be alive."""
        with contextlib.suppress(FileNotFoundError):
            if lock := Lock.take(path / _LOCK, lambda: idle_seconds(path) > SILENCE_SECONDS):
                return cls(path, lock)
        return None

    @property
    def content(self) -> Path:
        return self.path / CONTENT

    @property
    def _target_name(self) -> str:
        return STAGING_NAME.sub(r"\1", self.path.name)

    def move_to(self, folder: Path) -> None:
        self.path = self.path.rename(_new_name(folder, self._target_name))
        self._lock.path = self.path / _LOCK

    def will_receive(self, names: Iterable[str]) -> None:
        """Call before the target's folder becomes `content`. `discard` then deletes `names`, and gives back the rest.

        That saves a file that somebody adds to the folder just after we last looked.
        """
        with LocalLocation(self.path / f"{_INVENTORY}.part").create() as sink:
            sink.write(json.dumps(list(names)).encode())
        os.rename(self.path / f"{_INVENTORY}.part", self.path / _INVENTORY)

    def release(self) -> None:
        self._lock.release()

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
            self.release()
        shutil.rmtree(self.path, ignore_errors=True)
        return not self.path.exists()

    def _give_back(self, target: Path) -> None:
        if not ((self.path / _INVENTORY).exists() and is_real_folder(self.content)):
            return
        for name in set(entries(self.content)).difference(json.loads((self.path / _INVENTORY).read_bytes())):
            if os.path.lexists(target / name):
                raise FileExistsError(target / name)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self.content / name, target / name)
        os.unlink(self.path / _INVENTORY)


def _new_name(folder: Path, target_name: str) -> Path:
    return folder / f".{target_name}.{secrets.token_hex(4)}.staging"


def clear_dead(folder: Path, target_name: str | None = None, dry_run: bool = False) -> list[str]:
    """Delete the staging folders in `folder` whose writers are dead, or just one target's, and return their names."""
    cleared = []
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        match = STAGING_NAME.fullmatch(name)
        if match and target_name in (None, match[1]) and is_real_folder(folder / name):
            with contextlib.suppress(OSError):  # it is another user's
                if staging := Staging.take(folder / name):
                    if dry_run:
                        staging.release()
                    if dry_run or staging.discard():
                        cleared.append(name)
    return cleared
