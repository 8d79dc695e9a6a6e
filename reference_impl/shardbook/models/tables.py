"""The families that are known: ours, those that installed packages register, and those in the file of ``--family``."""

import contextlib
import difflib
import functools
import inspect
import os
import re
import runpy
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path

from shardbook.errors import CheckpointError, warn
from shardbook.models.families import FAMILIES
from shardbook.models.settings import NUMBERS, SIZES, TRAITS, ZERO_CENTRED
from shardbook.models.table import Family, Weight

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
            found.append(_checked(loaded))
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
    if found := tuple(_checked(each) for each in values if isinstance(each, Family) and each not in before):
        return found
    raise CheckpointError(f"{path} defines no Family of its own. Assign one to a name at the top of the file.")


def _checked(family: Family) -> Family:
    if mistake := next(_mistakes(family), None):
        raise CheckpointError(f"The table of {family.name} {mistake}.")
    return family


def _mistakes(family: Family) -> Iterator[str]:
    """The usual slips in a table, which would otherwise show as a traceback or as a setting that is not applied."""
    if not all(isinstance(row, Weight) for row in family.weights):
        yield "has an entry in `weights` that is not a Weight. A list of rows needs a * before it"
    named = [*family.fixed, *family.optional, *(field.setting for field in family.fields if field.setting)]
    for row in family.weights:
        named += [each for each in (*(row.shape or ()), *filter(None, [row.only_if])) if not callable(each)]
        if not callable(row.layers):
            yield f"needs a function of the settings for the `layers` of {row.megatron}"
        if odd := re.findall(r"\{(?!(?:layer|expert|mtp)\})[^}]*\}", " ".join((row.megatron, *row.hf_names))):
            yield f"has {odd[0]} in a name, where only {{layer}}, {{expert}} and {{mtp}} may stand"
    known = [*TRAITS, *SIZES, *NUMBERS, ZERO_CENTRED]
    for name in (name for name in named if name not in known):
        close = difflib.get_close_matches(str(name), known, 1)
        yield f"names the setting {name!r}, which Shardbook does not know" + "".join(
            f". A known one is {each!r}" for each in close
        )
    for field in family.fields:
        if field.read and len(inspect.signature(field.read).parameters) != 2:
            yield f"needs a function of the config and the settings for the `read` of {field.name}"
    try:
        re.compile(family.built_by or "")
    except re.error as error:
        yield f"has a `built_by` that is not a regular expression: {error}"
