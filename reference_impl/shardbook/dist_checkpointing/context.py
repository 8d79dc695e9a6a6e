"""The folder that a strategy is given: a path, which also carries what one save or load has set up."""

from collections.abc import Callable
from pathlib import PosixPath
from typing import Any, TypeVar

from shardbook.formats.distributed.folder import Shards
from shardbook.storage.location import Location, PathLike, locate
from shardbook.storage.output import Output
from shardbook.storage.reading import settled

_Shards = TypeVar("_Shards", bound=Shards)


class Job:
    """What the steps of one save or load share. Megatron's strategies take only a path, so it travels inside that."""

    def __init__(self, location: Location, output: Output | None = None, verify: bool = True) -> None:
        self.location, self.verify = location, verify
        #: The ranks that load together, if not all.
        self.process_group: Any = None
        self.output = output or Output(location)
        #: Whether the main replicas are known to cover all that any rank reads, so that they alone need to hash.
        self.covered = False
        self._opened: dict[object, Shards] = {}

    @classmethod
    def of(cls, checkpoint_dir: PathLike) -> "Job":
        """The job that `checkpoint_dir` belongs to, or a new one for a strategy that is called directly."""
        return getattr(checkpoint_dir, "job", None) or cls(settled(locate(checkpoint_dir)))

    @property
    def folder(self) -> "_JobPath":
        path = _JobPath(str(self.location))
        path.job = self
        return path

    def shards(self, backend: Callable[[Location, bool], _Shards]) -> _Shards:
        """The checkpoint's index, read once."""
        if backend not in self._opened:
            self._opened[backend] = backend(self.location, self.verify)
        return self._opened[backend]  # type: ignore[return-value]


class _JobPath(PosixPath):
    job: Job | None = None
