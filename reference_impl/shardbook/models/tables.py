"""The families that are known: ours, those that installed packages register, and those in the file of ``--family``."""

import contextlib
import functools
import os
import runpy
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path

from shardbook.errors import CheckpointError, warn
from shardbook.models.families import FAMILIES
from shardbook.models.table import Family

FamilyFile = str | os.PathLike[str] | None
_given: ContextVar[tuple[Family, ...]] = ContextVar("families", default=())


def all_families() -> list[Family]:
    """In the order in which a Megatron model tries them. A user's table replaces ours for its model type."""
    by_type = {family.model_type: family for family in (*_given.get(), *FAMILIES, *_installed(), *_given.get())}
    return list(by_type.values())


def family(model_type: str) -> Family:
    """The table for a ``model_type`` of config.json, such as ``"qwen3_moe"``, to look at or to start another from."""
    for each in (*_given.get(), *FAMILIES):  # not the installed ones, since they may ask this as they are loaded
        if each.model_type == model_type:
            return each
    raise CheckpointError(f"Shardbook has no table for the model type {model_type!r}.")


@functools.cache
def _installed() -> list[Family]:
    found = []
    for entry in metadata.entry_points(group="shardbook.families"):
        try:
            loaded = entry.load()
            if not isinstance(loaded, Family):
                raise TypeError(f"expected a Family, found a {type(loaded).__name__}")
            found.append(loaded)
        except Exception as error:  # another package's fault must not stop the jobs that do not need it
            warn(f"The installed family {entry.name} ({entry.value}) was skipped: {type(error).__name__}: {error}")
    return found


@contextlib.contextmanager
def tables_in(file: FamilyFile) -> Iterator[None]:
    """Within this, the families that the user's Python file defines are known too."""
    token = _given.set(_given.get() if file is None else _defined_in(Path(file).expanduser()))
    try:
        yield
    finally:
        _given.reset(token)


def _defined_in(path: Path) -> tuple[Family, ...]:
    if not path.is_file():
        raise CheckpointError(f"--family takes a Python file that defines a Family, and {path} is not a file.")
    before = list(FAMILIES)
    try:
        values = [*runpy.run_path(str(path)).values(), *FAMILIES]  # it may also have appended to the list
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        place = f"{path}, line {lines[-1]}," if lines else path
        raise CheckpointError(f"The family file {place} failed: {type(error).__name__}: {error}") from error
    finally:
        FAMILIES[:] = before
    if found := tuple(each for each in values if isinstance(each, Family) and each not in before):
        return found
    raise CheckpointError(f"{path} defines no Family of its own. Assign one to a name at the top of the file.")
