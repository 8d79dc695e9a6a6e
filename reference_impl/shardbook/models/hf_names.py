"""Give a training script's weights the names that transformers expects, and check that none is missing.

A family's table says what those names are. For other architectures transformers itself does, if it is installed.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.torchfile.state_dicts import flatten
from shardbook.models.hf_config import find_family, settings_of, with_defaults
from shardbook.models.keys import EMBEDDING, OUTPUT, Tensors
from shardbook.models.known_settings import unknown_fields
from shardbook.models.ledger import Ledger
from shardbook.models.model import UNTIED, without_copy
from shardbook.models.optimizer import is_optimizer_state
from shardbook.models.quantized import quantized_names
from shardbook.models.settings import Settings
from shardbook.models.table import Family
from shardbook.models.transformers_classes import Expected, expected_weights
from shardbook.models.weights import MismatchError, placed_rows, require_names, require_shape, to_megatron
from shardbook.tensors import LazyTensor, in_memory

#: What torch.compile, activation checkpointing, FSDP and Lightning put into the names of the modules that they wrap.
WRAPPERS = re.compile(r"\b_(orig_mod|(checkpoint|fsdp|offload)_wrapped_module|(fpw|forward)_module)\.")
_DDP = re.compile(r"\bmodule\.")


def with_common_tensors(source: Checkpoint) -> Checkpoint:
    """Count the plain tensors that were saved among the weights, as FSDP's buffers are, with the weights."""
    names = [name for name in source.tensors if "." in name and not is_optimizer_state(name)]
    scope, tops = os.path.commonprefix(names).rpartition(".")[0], {name.partition(".")[0] for name in names}
    beside = {key: value for key, value in source.common.items() if str(key).partition(".")[0] in tops}
    leaves = flatten(beside, source.location)
    found = {
        name: value if isinstance(value, LazyTensor) else in_memory(value)
        for name, value in leaves.items()
        if isinstance(value, torch.Tensor | LazyTensor) and name.startswith(scope) and "_extra_state" not in name
    }
    if not found:
        return source
    common = {key: value for key, value in (source.common | leaves).items() if key not in found and key not in beside}
    return replace(source, tensors={**found, **source.tensors}, common=common)


def checked(source: Checkpoint, ledger: Ledger, keep_copies: bool = True) -> tuple[Checkpoint, Tensors]:
    """The model under the right names, and the tensors that were saved beside it, such as a value head or an EMA copy.

    It is refused if its weights do not fit its config.
    """
    family, settings = find_family(source.config), None
    if quantized_names(source):
        ledger.note("The names of a quantized model are not checked against its config.")
        return by_table(source, family, ledger) if family else _unwrapped(source, has_ddp=False), {}
    if family and source.config.get("architectures") in (None, [family.architecture]):
        source = by_table(source, replace(family, copies={}) if keep_copies else family, ledger)
        with contextlib.suppress(CheckpointError):  # a setting that Megatron lacks is no obstacle here
            settings = settings_of(source.config)
    if family and settings:
        return _held_to_table(source, family, settings, ledger)
    if found := _best_class(source):
        return _by_class(source, *found, ledger)
    ledger.note("Neither a table nor transformers describes this model, so its names were kept and not checked.")
    is_all_in_ddp = all(name.startswith("module.") for name in source.tensors)
    return _renamed(_unwrapped(source, has_ddp=False), "module." if is_all_in_ddp else ""), {}


def _held_to_table(
    source: Checkpoint, family: Family, settings: Settings, ledger: Ledger
) -> tuple[Checkpoint, Tensors]:
    model, beside = _apart(source, (name for row in family.weights for name in row.hf_names))
    own = {name: each for name, each in model.tensors.items() if not copied_by(family, name)}
    try:
        to_megatron(family, settings, own)
    except MismatchError:
        # transformers may read the config by a name that the table does not know. If so, it has the last word.
        if unknown_fields(source.config, family) and (found := _best_class(source)):
            with contextlib.suppress(MismatchError):
                return _by_class(source, *found, ledger)
        raise
    return model, beside


def copied_by(family: Family, name: str) -> str | None:
    """The weight that some files repeat under this name, if it is such a name."""
    return next((original for pattern, original in family.copies.items() if re.search(pattern, name)), None)


def is_wrapped(source: Checkpoint) -> bool:
    """Whether the names include those of a module around the model, so that transformers would not find the weights."""
    if any(map(WRAPPERS.search, source.tensors)):
        return True
    with contextlib.suppress(CheckpointError):
        if family := find_family(source.config):
            embedding = family.hf_name(EMBEDDING)
            inner = embedding.partition(".")[2]
            stored = [name for name in source.tensors if f".{name}".endswith(f".{inner}")]
            return bool(stored) and {embedding, inner}.isdisjoint(stored)
        if found := _best_class(source):
            return found[1] not in ("", found[0].base_prefix) or _has_ddp(source, found[0].shapes)
    return False


def _has_ddp(source: Checkpoint, expected: Iterable[str]) -> bool:
    """DistributedDataParallel adds ``module.``, which a few models also have in names of their own."""
    return any(map(_DDP.search, source.tensors)) and not any(map(_DDP.search, expected))


def _unwrapped(source: Checkpoint, has_ddp: bool) -> Checkpoint:
    """Without the names of wrappers, wherever they stand."""
    names = (WRAPPERS.sub("", _DDP.sub("", name) if has_ddp else name) for name in source.tensors)
    return _with_names(source, names, "a wrapper")


def _renamed(source: Checkpoint, old: str, new: str = "") -> Checkpoint:
    """With the prefix `new` in place of `old`."""
    names = (new + name.removeprefix(old) if name.startswith(old) else name for name in source.tensors)
    return _with_names(source, names, old)


def _with_names(source: Checkpoint, names: Iterable[str], removed: str) -> Checkpoint:
    tensors = dict(zip(names, source.tensors.values(), strict=True))
    if len(tensors) != len(source.tensors):
        raise CheckpointError(f"Some weights are stored both with and without {removed} in their names.")
    return replace(source, tensors=tensors)


def the_model(prefixes: list[str]) -> str:
    """Of the prefixes under which the whole model is stored, the one that transformers itself would load."""
    if len(prefixes) == 1:
        return prefixes[0]
    for usual in ("", "model."):
        if usual in prefixes:
            return usual
    raise CheckpointError(f"The checkpoint holds the model more than once, under {some(sorted(prefixes))}.")


def _apart(source: Checkpoint, expected: Iterable[str]) -> tuple[Checkpoint, Tensors]:
    """Set aside what lies outside all of the model's own modules."""
    own = {name.partition(".")[0] for name in expected}
    beside = {name: each for name, each in source.tensors.items() if name.partition(".")[0] not in own}
    return replace(source, tensors={name: each for name, each in source.tensors.items() if name not in beside}), beside


def by_table(source: Checkpoint, family: Family, ledger: Ledger) -> Checkpoint:
    """Under the names of the family's class, with no buffers and no copies."""
    embedding, head = family.hf_name(EMBEDDING), family.hf_name(OUTPUT)
    base, _, inner = embedding.partition(".")
    source = _unwrapped(source, _has_ddp(source, (name for row in family.weights for name in row.hf_names)))
    if prefixes := [name.removesuffix(embedding) for name in source.tensors if f".{name}".endswith(f".{embedding}")]:
        source = _renamed(source, the_model(prefixes))
    elif prefixes := [name.removesuffix(inner) for name in source.tensors if f".{name}".endswith(f".{inner}")]:
        source = _renamed(source, min(prefixes, key=len), f"{base}.")  # saved from the base model, which has no head
        source = _renamed(source, f"{base}.{head}", head)
    tensors = family.as_saved(dict(source.tensors))
    for pattern, reason in family.buffers.items():
        tensors = ledger.without(tensors, pattern, reason)
    ledger.drop((name for name, each in tensors.items() if not each.numel), "empty tensors")
    source = replace(source, tensors={name: each for name, each in tensors.items() if each.numel})
    if with_defaults(source.config).get("tie_word_embeddings"):
        source = _tied(source, embedding, head, ledger)
    for pattern, original in family.copies.items():
        original = original if original in source.tensors else embedding  # the head may be tied
        for name in filter(re.compile(pattern).search, source.tensors if original in source.tensors else ()):
            source = replace(
                source, tensors=without_copy(source.tensors, name, original, ledger, f"a copy of {original}")
            )
    return _without_unkept_promises(source, family, ledger)


def _tied(source: Checkpoint, embedding: str, head: str, ledger: Ledger) -> Checkpoint:
    """Keep one of two tied weights. If they differ, they are not tied."""
    if head not in source.tensors:
        return source
    if embedding not in source.tensors:
        return _renamed(source, head, embedding)
    tensors = without_copy(source.tensors, head, embedding, ledger)
    if head not in tensors:
        return replace(source, tensors=tensors)
    ledger.note(UNTIED)
    return replace(source, config=ledger.update(source.config, {"tie_word_embeddings": False}))


def _without_unkept_promises(source: Checkpoint, family: Family, ledger: Ledger) -> Checkpoint:
    """Switch off each optional setting of which the checkpoint has no weight at all."""
    for field in family.fields:
        if field.setting in family.optional and source.config.get(field.name):
            with contextlib.suppress(CheckpointError):
                configs = source.config, source.config | {field.name: 0}
                rows = (placed_rows(family, settings_of(config), source.tensors) for config in configs)
                promised, needed = ({name for each in placed for name in each.hf} for placed in rows)
                if (promised - needed).isdisjoint(source.tensors):
                    source = replace(source, config=ledger.update(source.config, {field.name: 0}))
    return source


def _best_class(source: Checkpoint) -> tuple[Expected, str] | None:
    """Of the sets of names that transformers would load, the one that fits best, and what stands in front of them."""
    best: tuple[float, Expected, list[str]] | None = None
    for expected in expected_weights(source.config):
        names = _unwrapped(source, _has_ddp(source, expected.shapes)).tensors
        needed = [name for name in expected.shapes if not expected.may_lack(name)]
        prefixes = {"", *(name.removesuffix(needed[-1]) for name in names if name.endswith(f".{needed[-1]}"))}
        shares = {prefix: sum(prefix + name in names for name in needed) / len(needed) for prefix in prefixes}
        most = max(shares.values())
        if best is None or most > best[0]:
            best = most, expected, [prefix for prefix in shares if shares[prefix] == most]
    if best is None or (best[0] < 1 and "auto_map" in source.config):  # its own code may use other names
        return None
    return best[1], the_model(best[2])


def _by_class(source: Checkpoint, expected: Expected, prefix: str, ledger: Ledger) -> tuple[Checkpoint, Tensors]:
    """As `checked`, by what transformers says of one of its classes."""
    source = _unwrapped(source, _has_ddp(source, expected.shapes))
    if expected.base_prefix:  # the config does not say which head the model has, so whatever head there is stays
        below = [prefix + name for name in expected.shapes if not expected.may_lack(name)]
        require_names(expected.model, below, source.tensors.keys() & set(below))
        ledger.note("The config names no class with a head, so only the weights below the head were checked.")
        return _renamed(source, prefix.removesuffix(expected.base_prefix)), {}
    source = _renamed(source, prefix)
    for head, embedding in expected.tied.items():
        source = _tied(source, embedding, head, ledger)
    source, beside = _apart(source, expected.shapes)
    ignored = {name for name in source.tensors.keys() - expected.shapes.keys() if re.search(expected.ignored, name)}
    ledger.drop(sorted(ignored), "tensors that transformers computes or does not use")
    tensors = {name: each for name, each in source.tensors.items() if name not in ignored}
    needed = [name for name in expected.shapes if name in tensors or not expected.may_lack(name)]
    require_names(expected.model, needed, tensors)
    for name, tensor in tensors.items():
        require_shape(name, tensor, expected.shapes[name])
    return replace(source, tensors=tensors), beside
