"""Tell, without reading any weights, that a conversion is one that was begun before."""

import functools
import hashlib
import os

from shardbook.checkpoint import Checkpoint
from shardbook.storage.opened import Versions
from shardbook.storage.resuming import Resumption
from shardbook.team import Team
from shardbook.tensors import finish_checks
from shardbook.tools.verify.in_passing import Watch

#: Raise it when the same source and options start to give another result.
RECIPE_VERSION = 2


def resolved(opened: Versions) -> Versions:
    """Under names that do not depend on the working folder. A link that is a file, as in a hub's cache, is kept."""
    parts = ((os.path.split(name), version) for name, version in opened.items())
    real = functools.cache(lambda folder: folder if "://" in folder else os.path.realpath(folder))
    return {f"{real(folder)}/{name}": version for (folder, name), version in parts}


def resumption_for(
    output: Checkpoint, opened: Versions, options: object, watch: Watch, team: Team
) -> Resumption | None:
    """What lets the write of `output`, which was planned from the `opened` files, continue an earlier one."""
    if None in opened.values():
        return None
    # The order of the tensors and the number of ranks decide where each is written.
    plan = repr((RECIPE_VERSION, options, output.tensors, output.config, team.size))
    recipe = {"the options or the number of ranks": hashlib.sha256(plan.encode()).hexdigest(), **resolved(opened)}
    non_finite_blocks = 0

    def vouch() -> bool:
        """A later run will not read these tensors' sources. So check them now, and leave it any NaN to find again."""
        nonlocal non_finite_blocks
        finish_checks(output.tensors.values())
        before, non_finite_blocks = non_finite_blocks, watch.non_finite_blocks
        return before == non_finite_blocks

    return Resumption(recipe, vouch)
