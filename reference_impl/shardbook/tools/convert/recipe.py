"""Tell, without reading any weights, that a conversion is one that was finished or begun before."""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError
from shardbook.storage.journal import is_bookkeeping
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.resuming import Resumption
from shardbook.team import Team
from shardbook.tensors import finish_checks
from shardbook.tools.verify.in_passing import Watch

#: Raise it when the same source and options start to give another result.
_VERSION = 2


class Recipe:
    """The target format, the options that change the result, and the size and date of every file of the inputs."""

    def __init__(self, to: str, options: Sequence[object], inputs: Sequence[Location]) -> None:
        #: False if some file could be replaced by another of its size without our knowing.
        self.is_dated = True
        files = [(_absolute(each), self._identity(each)) for each in inputs]
        self._described = [_VERSION, to, {"options": options}, files]

    def _identity(self, location: Location, depth: int = 0) -> Any:
        try:
            if location.is_dir():
                names = [name for name in location.names() if name != ".git" and not is_bookkeeping(name) and depth < 4]
                inside = {name: self._identity(location / name, depth + 1) for name in names}
                return {name: each for name, each in inside.items() if each != {}}  # a new output may lie in its source
            if location.is_file():
                self.is_dated &= (stamp := location.stamp()) is not None
                return location.file().size, stamp
        except (CheckpointError, OSError):
            pass  # it is not ours to read or has just gone, so the output cannot depend on it
        return None

    def digest(self, *more: object) -> str:
        return hashlib.sha256(json.dumps([*self._described, *more], sort_keys=True, default=str).encode()).hexdigest()


def _absolute(location: Location) -> str:
    return os.path.realpath(location.path) if isinstance(location, LocalLocation) else str(location)


def resumption_for(recipe: Recipe, output: Checkpoint, watch: Watch, team: Team) -> Resumption | None:
    """What lets the write of `output` continue an earlier one. Collective."""
    # The order of the tensors and the number of ranks decide where each is written. A config may lie beside the source.
    digest = team.from_leader(
        lambda: recipe.is_dated and recipe.digest(repr((output.tensors, output.config)), team.size)
    )
    non_finite_blocks = 0

    def vouch() -> bool:
        """A later run will not read these tensors' sources. So check them now, and leave it any NaN to find again."""
        nonlocal non_finite_blocks
        finish_checks(output.tensors.values())
        before, non_finite_blocks = non_finite_blocks, watch.non_finite_blocks
        return before == non_finite_blocks

    return Resumption(digest, vouch) if digest else None
