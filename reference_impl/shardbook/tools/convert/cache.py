"""Where a conversion goes when no destination is given, and how jobs that race agree to convert once."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardbook.errors import CheckpointError
from shardbook.formats.format import Format
from shardbook.storage.disk import require_shared
from shardbook.storage.local import LocalLocation
from shardbook.storage.location import Location
from shardbook.storage.lock import Lock
from shardbook.storage.opened import Versions
from shardbook.team import Team
from shardbook.tools.convert.recipe import RECIPE_VERSION, resolved

VARIABLE = "NRL_MEGATRON_CHECKPOINT_DIR"
#: NeMo RL names its folders after hub models, and no hub name may hold two hyphens in a row.
SUBFOLDER = "shardbook--converted"


def default_checkpoint_dir() -> Path:
    """The folder under which conversions go, by the same rules as NeMo RL.

    It is ``$NRL_MEGATRON_CHECKPOINT_DIR``, else ``$HF_HOME/nemo_rl``, else ``~/.cache/huggingface/nemo_rl``.
    A blank variable counts as unset. The folder is not created.
    """
    return default_dir_and_rule()[0]


def default_dir_and_rule() -> tuple[Path, str]:
    rules = [(VARIABLE, "", f"${VARIABLE} is set"), ("HF_HOME", "nemo_rl", f"$HF_HOME is set and ${VARIABLE} is not")]
    for variable, inner, rule in rules:
        if value := os.environ.get(variable, "").strip():
            if "://" in value:
                raise CheckpointError(f"${variable} must be a folder, not {value!r}. Give a URL as the destination.")
            return Path(os.path.expanduser(value), inner), rule
    return Path.home() / ".cache" / "huggingface" / "nemo_rl", f"neither ${VARIABLE} nor $HF_HOME is set"


def _identity(location: Location, depth: int = 0) -> Any:
    """What changes when a file or folder does, without reading it. An object store's files are never replaced."""
    if location.is_dir():
        return {
            child.name: _identity(child, depth + 1)
            for child in location.children()
            if depth < 4 and child.name != ".git"
        }
    if not location.is_file():
        return None
    return location.file().size, location.path.stat().st_mtime_ns if isinstance(location, LocalLocation) else None


def _absolute(location: Location) -> str:
    return os.path.realpath(location.path) if isinstance(location, LocalLocation) else str(location)


def default_destination(
    name: str, inputs: list[Location], opened: Versions, to: Format, options: Mapping[str, Any]
) -> tuple[Path, str]:
    """A path that is the same for the same inputs and options, and the rule that chose its root."""
    root, rule = default_dir_and_rule()
    described: list[object] = [
        RECIPE_VERSION,
        to.name,
        options,
        [(_absolute(each), _identity(each)) for each in inputs],
    ]
    # An input that is a single file may have others beside it, such as a config or the other ranks' files.
    within = tuple(f"{each}/" for each in map(_absolute, inputs))
    described += sorted(each for each in resolved(opened).items() if not f"{each[0]}/".startswith(within))
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:16]
    readable = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[:80]
    return root.absolute() / SUBFOLDER / f"{readable}-{to.name}-{digest}{to.suffix}", rule


@contextlib.contextmanager
def converting_alone(destination: Path, team: Team) -> Iterator[None]:
    """Wait until no other job is writing `destination`, and keep others out. Collective.

    The lock dies with its process, so a killed job never blocks the next.
    """
    path = destination.with_name(f".{destination.name}.lock")
    with contextlib.ExitStack() as held:

        def take_lock() -> bool:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                # Where the file system has no locks, both jobs convert, and the first to commit wins.
                lock = Lock.take(path, is_stale=lambda: True)
            except OSError as error:
                if os.path.exists(path):
                    return True  # a folder that we may only read can still have a conversion to reuse
                raise CheckpointError(
                    f"Cannot write in {path.parent}: {error.strerror}. Set {VARIABLE} to another folder."
                ) from error
            if lock:
                held.callback(lock.unlock)  # the file stays, since the ranks of another job may be looking for it
            return lock is not None

        # Polling keeps the other ranks out of a collective that would time out during a long wait.
        while not team.from_leader(take_lock):
            time.sleep(0.2)
        require_shared(path, path.parent, team)
        yield
