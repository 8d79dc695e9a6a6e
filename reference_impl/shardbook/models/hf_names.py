"""Give a training script's weights the names that transformers expects, and check that none is missing.

A family's table says what those names are. For other architectures transformers itself does, if it is installed.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.formats.torchfile.state_dicts import flatten
from shardbook.models.hf_config import find_family, settings_of, with_defaults
from shardbook.models.keys import EMBEDDING, OUTPUT, Tensors, same_values
from shardbook.models.ledger import Ledger
from shardbook.models.model import TIED_COPY_DROPPED, UNTIED
from shardbook.models.optimizer import is_optimizer_state
from shardbook.models.quantized import quantized_names
from shardbook.models.table import Family
from shardbook.models.transformers_classes import Expected, expected_weights
from shardbook.models.weights import placed_rows, require_names, require_shape, to_megatron
from shardbook.tensors import LazyTensor, in_memory

#: What DDP, torch.compile, activation checkpointing, FSDP and Lightning put into the names of the modules they wrap.
_WRAPPERS = re.compile(r"^(module\.)+|\b_(orig_mod|(checkpoint|fsdp|offload)_wrapped_module|(fpw|forward)_module)\.")


def has_wrappers(names: Iterable[str]) -> bool:
    return any(map(_WRAPPERS.search, names))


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


def checked(source: Checkpoint, ledger: Ledger, drop_surplus: bool) -> Checkpoint:
    """The checkpoint under the right names. It is refused if its weights do not fit its config."""
    family, is_quantized = find_family(source.config), bool(quantized_names(source))
    if family and (is_quantized or source.config.get("architectures") in (None, [family.architecture])):
        source, settings = by_table(source, family, ledger), None
        with contextlib.suppress(CheckpointError):  # a setting that Megatron lacks is no obstacle here
            settings = settings_of(source.config)
        if settings and not is_quantized:
            to_megatron(family, settings, source.tensors)
            return source
    source = replace(source, tensors=_renamed(source.tensors, ""))
    if not is_quantized and (result := _by_transformers(source, ledger, drop_surplus)):
        return result
    ledger.note("Neither a table nor transformers describes this model, so its names were kept and not checked.")
    return by_table(source, family, ledger) if family else source


def _renamed(tensors: Mapping[str, LazyTensor], old: str, new: str = "") -> Tensors:
    """Without wrappers, and with the prefix `new` in place of `old`."""
    plain = ((_WRAPPERS.sub("", name), tensor) for name, tensor in tensors.items())
    named = {new + name.removeprefix(old) if name.startswith(old) else name: tensor for name, tensor in plain}
    if len(named) != len(tensors):
        raise CheckpointError(f"Some weights are stored both with and without {old or 'a wrapper'} in their names.")
    return named


def by_table(source: Checkpoint, family: Family, ledger: Ledger) -> Checkpoint:
    """Under the names of the family's class, with no buffers and no copies."""
    embedding, head = family.hf_name(EMBEDDING), family.hf_name(OUTPUT)
    base, _, inner = embedding.partition(".")
    tensors = _renamed(source.tensors, "")
    stored = next((name for name in tensors if f".{name}".endswith(f".{inner}")), embedding)
    if stored.endswith(embedding):  # perhaps inside another module, such as a Lightning module
        tensors = _renamed(tensors, stored.removesuffix(embedding))
    else:  # saved from the base model, which has no head
        own_head = {name: tensors.pop(name) for name in [head] if name in tensors}
        tensors = _renamed(tensors, stored.removesuffix(inner), f"{base}.") | own_head
    tensors = family.as_saved(tensors)
    for pattern, reason in family.buffers.items():
        tensors = ledger.without(tensors, pattern, reason)
    source = replace(source, tensors=tensors)
    if with_defaults(source.config).get("tie_word_embeddings"):
        source = _tied(source, embedding, head, ledger)
    tensors = dict(source.tensors)
    for pattern, original in family.copies.items():
        for name in [name for name in tensors if re.search(pattern, name)]:
            if same_values(tensors[name], tensors.get(original) or tensors.get(embedding) or tensors[name]):
                tensors = ledger.without(tensors, f"^{re.escape(name)}$", f"a copy of {original}")
    return _without_unkept_promises(replace(source, tensors=tensors), family, ledger)


def _tied(source: Checkpoint, embedding: str, head: str, ledger: Ledger) -> Checkpoint:
    """Keep one of two tied weights. If they differ, they are not tied."""
    tensors = dict(source.tensors)
    if head not in tensors:
        return source
    if embedding not in tensors:
        tensors[embedding] = tensors.pop(head)
    elif same_values(tensors[head], tensors[embedding]):
        tensors = ledger.without(tensors, f"^{re.escape(head)}$", TIED_COPY_DROPPED)
    else:
        ledger.note(UNTIED)
        return replace(source, config=ledger.update(source.config, {"tie_word_embeddings": False}))
    return replace(source, tensors=tensors)


def _without_unkept_promises(source: Checkpoint, family: Family, ledger: Ledger) -> Checkpoint:
    """Switch off each optional setting of which the checkpoint has no weight at all."""
    for field in family.fields:
        if field.setting in family.optional and source.config.get(field.name):
            with contextlib.suppress(CheckpointError):
                rows = (placed_rows(family, settings_of(source.config | change)) for change in ({}, {field.name: 0}))
                promised, needed = ({name for each in placed for name in each.hf} for placed in rows)
                if (promised - needed).isdisjoint(source.tensors):
                    source = replace(source, config=ledger.update(source.config, {field.name: 0}))
    return source


def _by_transformers(source: Checkpoint, ledger: Ledger, drop_surplus: bool) -> Checkpoint | None:
    """The checkpoint with exactly the weights of the class that its config names, or None if that cannot be built."""
    choices = [(each, *_best_prefix(source.tensors, each)) for each in expected_weights(source.config)]
    if not choices:
        return None
    expected, prefix, share = max(choices, key=lambda choice: choice[2])
    if share < 1 and "auto_map" in source.config:
        return None  # its own code may name the weights differently
    if expected.base_prefix is not None and share == 1:  # the config does not say which head it has
        ledger.note("The config names no class in `architectures`, so only the weights below the head were checked.")
        return replace(source, tensors=_renamed(source.tensors, prefix.removesuffix(expected.base_prefix)))
    source = replace(source, tensors=_renamed(source.tensors, prefix))
    for head, embedding in expected.tied.items():
        source = _tied(source, embedding, head, ledger)
    tensors = {name: tensor for name, tensor in source.tensors.items() if name in expected.shapes}
    needed = [name for name in expected.shapes if name in tensors or name not in expected.tied]
    require_names(expected.model, needed, tensors)
    for name, tensor in tensors.items():
        require_shape(name, tensor, expected.shapes[name])
    ledger.drop(sorted(source.tensors.keys() - tensors.keys()), f"tensors that {expected.model} does not have")
    return replace(source, tensors=tensors) if drop_surplus else source


def _best_prefix(tensors: Mapping[str, LazyTensor], expected: Expected) -> tuple[str, float]:
    """What stands in front of the expected names, and the share of them that it accounts for."""
    needed = [name for name in expected.shapes if name not in expected.tied]
    prefixes = {"", *(name.removesuffix(needed[-1]) for name in tensors if name.endswith(f".{needed[-1]}"))}
    shares = {prefix: sum(prefix + name in tensors for name in needed) / len(needed) for prefix in sorted(prefixes)}
    if len(whole := [prefix for prefix in shares if shares[prefix] == 1]) > 1 and "" not in whole:
        raise CheckpointError(f"The checkpoint holds the model more than once, under {some(whole)}.")
    return max(shares.items(), key=lambda each: each[1])
