"""Continue a long write that was interrupted, in the staging folder that it left.

The second run takes the same steps as the first, and so comes to each tensor at the same place in the same file. A log
says which tensors were finished, with their CRC-32. One whose bytes still match is stepped over, and all else is
written again. Nothing has to be synced for this, since what a power cut lost fails the check.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardbook.errors import some, warn
from shardbook.storage.disk import entries, idle_seconds
from shardbook.storage.local import LocalLocation, LocalSink
from shardbook.storage.output import Output
from shardbook.storage.sink import Digest, Sink
from shardbook.storage.staging import Staging, stagings_in

#: How often the log is added to. A write that ends sooner leaves nothing behind.
LOG_SECONDS = 20
#: This writer never rests, so one on another machine counts as dead much sooner than a trainer would.
_SILENCE_SECONDS = 300
_RECIPE, _LOG = "recipe", "finished"
#: The name of a file, and the offset and length of a tensor in it.
_Place = tuple[str, int, int]


@dataclass
class Resumption:
    """Lets a write continue an earlier one."""

    #: The version of everything that the bytes depend on, by a name that the user knows it by.
    recipe: Mapping[str, str | None]
    #: Whether the tensors written since the last call can be logged. It raises if their source is damaged.
    vouch: Callable[[], bool]
    #: How much this rank did not have to write.
    kept_bytes: int = 0

    def adopt(self, target: Path, require_writable: Callable[[], object]) -> Staging | None:
        """Take over what a write of `target` with this recipe has left. The caller goes on to delete any other."""
        for path in (*stagings_in(target.parent, target.name), *stagings_in(target, target.name)):
            with contextlib.suppress(OSError, ValueError):
                if path.stat().st_uid != os.getuid() or not _has_progress(path):
                    continue
                old, new = dict(json.loads((path / _RECIPE).read_bytes())), dict(self.recipe)
                if changed := [name for name in old | new if old.get(name) != new.get(name)]:
                    require_writable()  # a command that is refused deletes nothing
                    warn(f"{path} cannot be continued, and is given up. These have changed: {some(changed, 3)}.")
                elif staging := _taken_once_dead(path):
                    staging.move_to(path.parent)  # so a writer that was wrongly taken for dead commits nothing
                    return staging
        return None

    def mark(self, staging: Staging) -> None:
        if not (staging.path / _RECIPE).exists():
            (staging.path / _RECIPE).write_text(json.dumps(self.recipe))


def _taken_once_dead(path: Path) -> Staging | None:
    """A job often starts again on another machine, where only silence can show that the last one is dead."""
    if staging := Staging.take(path, _SILENCE_SECONDS):
        return staging
    warn(f"Waiting up to {_SILENCE_SECONDS} seconds to see whether another job is still writing {path}.")
    last = 0.0
    while last < (idle := idle_seconds(path)) <= _SILENCE_SECONDS:
        last = idle
        time.sleep(1)
    return Staging.take(path, _SILENCE_SECONDS)


def drop_unwritten(staging: Staging, written: Collection[str]) -> None:
    """Delete the files of an earlier run that this one has not come to."""
    for name in set(entries(staging.content)).difference(written):
        if not (staging.content / name).is_dir():
            os.unlink(staging.content / name)


def unmark(staging: Staging) -> None:
    """Call this just before publishing, after which the folder may hold the old checkpoint."""
    (staging.path / _RECIPE).unlink(missing_ok=True)


def _has_progress(staging: Path) -> bool:
    return (staging / _RECIPE).exists() and any(staging.glob(f"{_LOG}.*"))


def set_aside(staging: Staging) -> bool:
    """Leave the folder for a later write to continue, if there is anything to continue."""
    if not _has_progress(staging.path):
        return False
    staging.lock.release()
    warn(f"The finished part is kept in {staging.path}. Run the same conversion to continue it, or delete that folder.")
    return True


class ResumableOutput(Output):
    """One rank's files in a staging folder, and its log."""

    def __init__(self, content: Path, rank: int, resumption: Resumption) -> None:
        super().__init__(LocalLocation(content))
        self.resumption, self._content, self._log = resumption, content, content.with_name(f"{_LOG}.{rank}")
        self.finished: dict[_Place, int] = {}
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # the line that was being written
                self.finished |= {(name, offset, length): crc for name, offset, length, crc in json.loads(line)}
        self.unlogged: list[tuple[str, int, int, int]] = []
        self.logged_at = time.monotonic()

    def _open(self, name: str) -> Sink:
        (self._content / name).parent.mkdir(parents=True, exist_ok=True)
        return _ResumableSink(self._content / name, name, self)

    def log(self) -> None:
        if self.resumption.vouch():
            with self._log.open("a") as log:
                log.write(f"\n{json.dumps(self.unlogged)}")
        self.unlogged, self.logged_at = [], time.monotonic()


class _ResumableSink(LocalSink):
    """Writes over the file that is there, without emptying it first."""

    def __init__(self, path: Path, name: str, output: ResumableOutput) -> None:
        super().__init__(path, "r+" if path.exists() else "w")
        self._name, self._output = name, output

    def step_over(self, length: int) -> int | None:
        crc = self._output.finished.get((self._name, self.position, length))
        if crc is None:
            return None
        descriptor, end = self._file.fileno(), self.position + length
        starts = range(self.position, end, self.block_bytes)
        found = Digest.joined(Digest.of(os.pread(descriptor, min(self.block_bytes, end - at), at)) for at in starts)
        if found != (length, crc):
            return None
        self._file.seek(end)
        self._advance(length, crc)
        self._output.resumption.kept_bytes += length
        return crc

    def note(self, tensor: Digest) -> None:
        self._output.unlogged.append((self._name, self.position - tensor.size, *tensor))
        if time.monotonic() - self._output.logged_at >= LOG_SECONDS:
            try:
                self._file.flush()
                self._output.log()
            except OSError as error:
                raise self._failure(error) from error

    def _finish(self) -> None:
        if os.fstat(self._file.fileno()).st_size > self.position:
            self._file.truncate(self.position)
        super()._finish()
