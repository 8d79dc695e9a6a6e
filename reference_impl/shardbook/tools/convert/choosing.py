"""``--select`` and ``--rename``: the edits that need no Python."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.torchfile.state_dicts import flatten
from shardbook.models.hf_names import with_common_tensors
from shardbook.models.ledger import Ledger
from shardbook.models.optimizer import is_optimizer_state, without_optimizer
from shardbook.objects import Objects
from shardbook.tensors import LazyTensor, as_lazy

T = TypeVar("T")
Patterns = str | Sequence[str] | None
Renames = str | Sequence[str] | Mapping[str, str] | None


def selected(source: Checkpoint, select: Patterns, ledger: Ledger) -> Checkpoint:
    """Only the tensors whose whole names fit a pattern. They may lie in the common state, as an EMA copy often does."""
    if not (patterns := [select] if isinstance(select, str) else list(select or ())):
        return source

    def fits(name: str, among: Sequence[str] = patterns) -> bool:
        return any(name == each or fnmatch.fnmatchcase(name, each) for each in among)

    tensors, common, every = dict(source.tensors), dict(source.common), list(source.tensors)
    for key, value in source.common.items():
        leaves = flatten({key: value}, source.location) if not is_optimizer_state(key) else {}
        inside = [name for name, each in leaves.items() if isinstance(each, LazyTensor | torch.Tensor)]
        every += inside
        if any(map(fits, inside)):
            tensors = {name: as_lazy(leaves.pop(name), name) for name in inside} | tensors
            del common[key]
            common |= leaves
    for pattern in patterns:
        if not any(fits(name, [pattern]) for name in every):
            tops = dict.fromkeys(re.sub(r"\..*", ".*", name) for name in every)
            raise CheckpointError(f"--select {pattern!r} fits no tensor's whole name. There are {some(tops, 12)}.")
    source = replace(source, tensors=tensors, common=common)
    if not any(is_optimizer_state(name) and fits(name) for name in tensors):
        source = without_optimizer(source, ledger, "optimizer state, which was not selected")
    ledger.drop((name for name in source.tensors if not fits(name)), "tensors that were not selected")
    return replace(source, tensors={name: each for name, each in source.tensors.items() if fits(name)})


def renamed(source: Checkpoint, rename: Renames, ledger: Ledger) -> Checkpoint:
    """Replace each old text where it first stands in a name as whole words. All do so at once, so two may swap."""
    if not (rules := _rules(rename)):
        return source
    source = with_common_tensors(source)
    finder = re.compile("|".join(map(_as_words, sorted(rules, key=len, reverse=True))))
    used: set[str] = set()

    def new_name(name: str) -> str:
        left = dict(rules)
        new = finder.sub(lambda match: left.pop(match[0], match[0]), name)
        used.update(rules.keys() - left.keys())
        return new if new == name else re.sub(r"^\.|\.(?=\.|$)", "", new)  # a part that went leaves no stray dot

    def with_new_names(entries: Mapping[str, T]) -> dict[str, T]:
        old_names: dict[str, str] = {}
        for name in entries:
            if not (new := new_name(name)):
                raise CheckpointError(f"--rename would leave {name!r} with no name.")
            if old_names.setdefault(new, name) != name:
                raise CheckpointError(
                    f"After --rename, both {old_names[new]!r} and {name!r} would be {new!r}. Choose one with --select."
                )
        return {new: entries[name] for new, name in old_names.items()}

    tensors = with_new_names(source.tensors)
    if unused := [old for old in rules if old not in used]:
        raise CheckpointError(f"--rename found {unused[0]!r} in no tensor's name. There are {some(source.tensors)}.")
    changes = [f"{old} to {new}" for old, new in zip(source.tensors, tensors, strict=True) if old != new]
    ledger.note(f"Renamed {some(changes, 1) or 'nothing'}.")
    return replace(source, tensors=tensors, objects=Objects(with_new_names(source.objects.entries)))


def _rules(rename: Renames) -> dict[str, str]:
    if isinstance(rename, Mapping):
        pairs = [list(each) for each in rename.items()]
    else:
        pairs = [each.split("=") for each in ([rename] if isinstance(rename, str) else rename or ())]
    rules: dict[str, str] = {}
    for pair in pairs:
        if len(pair) != 2 or not pair[0]:
            raise CheckpointError(f"--rename takes OLD=NEW, such as ema.=model., not {'='.join(pair)!r}.")
        if rules.setdefault(*pair) != pair[1]:
            raise CheckpointError(f"--rename gives {pair[0]!r} two new names.")
    return rules


def _as_words(text: str) -> str:
    """A pattern for `text` that cuts no word or number, so that ``layers.1`` is not found in ``layers.10``."""
    return r"(?<![^\W_])" * text[0].isalnum() + re.escape(text) + r"(?![^\W_])" * text[-1].isalnum()
