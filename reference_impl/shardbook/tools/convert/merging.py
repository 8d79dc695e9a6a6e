"""``--adapter``: a base model with a LoRA added to its weights. Like every step of a conversion, it is lazy."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, some
from shardbook.formats.format import Format, Holds
from shardbook.formats.peft import with_adapter_config
from shardbook.geometry import Box
from shardbook.models import adapters, keys, quantized, tokenizer, torchtitan_names
from shardbook.models.adapters.fitting import Base
from shardbook.models.adapters.lora import Lora, wide
from shardbook.models.adapters.megatron import under_hf_names
from shardbook.models.hf_config import family_of, find_family, settings_of
from shardbook.models.keys import Tensors
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request
from shardbook.models.optimizer import without_optimizer
from shardbook.tensors import Computed, LazyTensor, checked_cast
from shardbook.text import count
from shardbook.tools.convert.translation import as_hf
from shardbook.tools.convert.values import real_values


def merged(base: Checkpoint, adapter: Checkpoint, target: Format, request: Request) -> tuple[Checkpoint, Request]:
    """The model that `base` and `adapter` compute together, and the request with which to go on converting it."""
    ledger = request.ledger
    if adapters.is_adapter(base):
        raise CheckpointError(f"{base.location} is an adapter. Give the base model first, and --adapter after it.")
    lora = adapters.decode(adapter, ledger)
    base = without_optimizer(base, ledger, "optimizer state, which belongs to the weights before the merge")
    if quantized.quantized_names(base) or base.dialect is Dialect.TENSORRT_LLM:
        base = real_values(base, request)
    is_megatron, is_fused = keys.is_gpt(base.tensors), all(part is None for _, part in lora.updates)
    if is_megatron and lora.has_megatron_names and is_fused:
        result = _into_megatron(base, lora, request)
    else:  # the two meet under Hugging Face's names
        if is_megatron or torchtitan_names.model_prefixes(base.tensors):
            base = as_hf(base, request.config, request.tokenizer, ledger=ledger)
        config = request.base_config(base)
        if lora.has_megatron_names:
            lora = under_hf_names(lora, family_of(config), settings_of(config))
        result = _into_hf(base, lora, request)
        if request.config and result.config is not base.config:
            request = replace(request, config=result.config)
    made_for = f", which names {lora.base} as its base" * bool(lora.base)
    replaced = f" It replaced {some(lora.whole, 3)}." * bool(lora.whole)
    ledger.note(f"Merged {adapter.location}{made_for}, into {count(len(lora.updates), 'weight')}.{replaced}")
    return result, _with_tokenizer_of(adapter, target, request)


def _with_tokenizer_of(adapter: Checkpoint, target: Format, request: Request) -> Request:
    """Use the tokenizer that a peft adapter was saved with, since its run may have added tokens or a chat template."""
    adapter = with_adapter_config(adapter)
    has_one = "peft_type" in adapter.config and tokenizer.has_vocabulary(adapter.artifacts)
    if not (has_one and adapter.location and request.tokenizer is None and Holds.FILES in target.holds):
        return request
    request.ledger.note("The tokenizer is the one that was saved with the adapter.")
    return replace(request, tokenizer=adapter.location if adapter.location.is_dir() else adapter.location.parent)


def _changed(weights: Mapping[str, LazyTensor], lora: Lora, may_grow: Collection[str] = ()) -> Tensors:
    """The new value of each weight that the adapter touches, unrounded."""
    touched = [*(name for name, _ in lora.updates), *lora.whole, *lora.shifts]
    if unknown := [name for name in dict.fromkeys(touched) if name not in weights]:
        raise CheckpointError(
            f"The adapter changes {some(unknown)}, which the base does not have. "
            "Give the model that it was trained on, with the same head. If only the names differ, use --rename."
        )
    new = {name: lora.whole.get(name, weights[name]) for name in touched}
    for name, tensor in new.items():
        fixed = slice(1 if name in may_grow else 0, None)
        if tensor.shape[fixed] != weights[name].shape[fixed]:
            raise CheckpointError(f"The adapter holds {name} as {tensor}, but the base as {weights[name]}.")
        if tensor is weights[name] and (not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1):
            raise CheckpointError(f"{name} of the base is {tensor}: codes, to which nothing can be added.")
    for (name, _), update in lora.updates.items():
        new[name] = update.added_to(new[name], name)
    return new | {name: _shifted(new[name], *shift, name) for name, shift in lora.shifts.items()}


def _shifted(bias: LazyTensor, shift: LazyTensor, scale: float, name: str) -> LazyTensor:
    if bias.shape != shift.shape:
        raise CheckpointError(f"The adapter adds {shift} to {name}, which is {bias}.")

    def compute(box: Box) -> torch.Tensor:
        return bias.read_box(box).to(wide(bias.dtype)).add_(shift.read_box(box), alpha=scale)

    return Computed(bias.shape, wide(bias.dtype), compute, [bias, shift])


def _rounded(new: LazyTensor, old: LazyTensor, name: str, request: Request) -> LazyTensor:
    """With ``--dtype``, the conversion's own cast is the one rounding."""
    return new if request.dtype else checked_cast(new, old.dtype, name)


def _into_megatron(base: Checkpoint, lora: Lora, request: Request) -> Checkpoint:
    """The base keeps its keys, so a model that has no Hugging Face family can be merged too."""
    stored = {name: each for name, each in base.tensors.items() if "_extra_state" not in name}
    weights = keys.unstacked(stored)
    new = _changed(weights, lora)
    touched = {
        name: each
        for name, each in stored.items()
        if any(re.sub(r"_[wv]$", "", key) in new for key, _ in keys.slices(name, each))
    }
    unrounded = keys.stacked_like({name: each.to(wide(each.dtype)) for name, each in (weights | new).items()}, touched)
    rounded = {name: _rounded(each, stored[name], name, request) for name, each in unrounded.items()}
    return replace(base, tensors={**base.tensors, **rounded})


def _into_hf(base: Checkpoint, lora: Lora, request: Request) -> Checkpoint:
    config = request.base_config(base)
    seen = Base(base.tensors, config, lora)
    lora, tied, weights = seen.fitted(lora), seen.tied(), dict(base.tensors)
    for pair in tied.items():  # for the merge, each of the two is a weight of its own
        # peft saves the embedding beneath a LoRA as it found it, perhaps with more rows, and the head was that too.
        saved = [lora.whole[name] for name in pair if name in lora.whole and (name, None) in lora.updates]
        lora = replace(lora, whole={name: each for name in pair for each in saved} | lora.whole)
        weights = {name: weights[each] for name in pair for each in pair if each in weights} | weights
    size = config.get("vocab_size")
    per_token = [name for name, each in weights.items() if each.shape[:1] == (size,) and not re.search(r"\.\d", name)]
    new = _changed(weights, lora, may_grow=per_token)
    new = {name: _rounded(each, weights[name], name, request) for name, each in new.items()}
    tensors, changes = _tied_where_equal(base.tensors, weights | new, tied, config, request.ledger)
    if (sizes := {tensors[name].shape[0] for name in per_token if name in tensors}) - {size}:
        if len(sizes) > 1:
            raise CheckpointError(f"The adapter changes the size of the vocabulary in only some of {some(per_token)}.")
        changes["vocab_size"] = sizes.pop()
    return replace(base, tensors=tensors, config=request.ledger.update(config, changes) if changes else base.config)


def _tied_where_equal(
    stored: Collection[str], tensors: Tensors, tied: Mapping[str, str], config: Mapping[str, object], ledger: Ledger
) -> tuple[Tensors, dict[str, object]]:
    """The tensors less the copies that the base did not store, and the change to the config if a pair came apart."""
    copies, changes = set(), dict[str, object]()
    for pair in (pair for pair in tied.items() if pair[0] in tensors):
        if keys.same_values(*map(tensors.__getitem__, pair)):
            copies |= {name for name in pair if name not in stored}
        elif find_family(config):
            ledger.note("The tied embedding and output layer differ after the merge, so they were untied.")
            changes["tie_word_embeddings"] = False
        else:
            raise CheckpointError(f"The adapter would untie {pair[0]} and {pair[1]}, which this model may not allow.")
    return {name: each for name, each in tensors.items() if name not in copies}, changes
