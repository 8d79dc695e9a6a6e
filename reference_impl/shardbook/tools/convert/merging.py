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
from shardbook.models import adapters, keys, quantized, tokenizer
from shardbook.models.adapters.lora import Lora, wide
from shardbook.models.adapters.megatron import under_hf_names
from shardbook.models.hf_config import family_of, find_family, settings_of, with_defaults
from shardbook.models.keys import EMBEDDING, OUTPUT, Tensors
from shardbook.models.model import Request
from shardbook.models.optimizer import without_optimizer
from shardbook.models.transformers_classes import expected_weights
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
        base = as_hf(base, request.config, request.tokenizer, ledger=ledger) if is_megatron else base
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
            "Give the model that it was trained on, with the same head."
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
    config, ledger = request.base_config(base), request.ledger
    weights, tied = dict(base.tensors), _tied_weights(config)
    names = _Names(weights, lora, tied)
    tied = {names.find(head): names.find(embedding) for head, embedding in tied.items()}
    lora = _fitted(lora, names, config)
    for head, embedding in tied.items():
        # peft saves the embedding beneath a LoRA as it found it, perhaps with more rows, and the head was that too.
        saved = [lora.whole[name] for name in (head, embedding) if name in lora.whole and (name, None) in lora.updates]
        if own := [weights[name] for name in (embedding, head) if name in weights]:
            weights = {head: own[0], embedding: own[0]} | weights
            lora = replace(
                lora, whole=dict.fromkeys((head, embedding) if saved else (), (saved or own)[0]) | lora.whole
            )
    size = config.get("vocab_size")
    per_token = [name for name, each in weights.items() if each.shape[:1] == (size,) and re.search(_PER_TOKEN, name)]
    new = {
        name: _rounded(each, weights[name], name, request) for name, each in _changed(weights, lora, per_token).items()
    }
    changes: dict[str, object] = {}
    for head, embedding in tied.items():
        if head in new or embedding in new:
            new = {head: weights[head], embedding: weights[embedding]} | new
            if keys.same_values(new[head], new[embedding]):
                new = {
                    name: each for name, each in new.items() if name in base.tensors or name not in (head, embedding)
                }
            elif find_family(config):
                ledger.note("The adapter treats the tied embedding and output layer differently, so they were untied.")
                changes["tie_word_embeddings"] = False
            else:
                raise CheckpointError(
                    f"The adapter would untie {head} and {embedding}, which this model may not allow."
                )
    if (sizes := {each.shape[0] for name, each in {**base.tensors, **new}.items() if name in per_token}) - {size}:
        if len(sizes) > 1:
            raise CheckpointError(f"The adapter changes the size of the vocabulary in only some of {some(per_token)}.")
        changes["vocab_size"] = sizes.pop()
    return replace(
        base, tensors={**base.tensors, **new}, config=ledger.update(config, changes) if changes else base.config
    )


_PER_TOKEN = r"embed|wte|head|decoder\.(weight|bias)|predictions|shared\.|output"


def _tied_weights(config: Mapping[str, object]) -> dict[str, str]:
    """Each weight that the config ties to another, and that other."""
    if family := find_family(config):
        is_tied = with_defaults(config).get("tie_word_embeddings")
        return {family.hf_name(OUTPUT): family.hf_name(EMBEDDING)} if is_tied else {}
    return next((each.tied for each in expected_weights(config)), {})


class _Names:
    """The base's name for each of the adapter's. Either may have a prefix that the other lacks, such as ``model.``."""

    def __init__(self, weights: Mapping[str, LazyTensor], lora: Lora, tied: Collection[str]) -> None:
        self._weights, self._old, self._new = weights, "", ""
        wanted = [name for name, _ in lora.updates if name not in tied]
        if not wanted or wanted[0] in weights:
            return
        top, _, inner = wanted[0].partition(".")
        ways = [("", name.removesuffix(wanted[0])) for name in weights if name.endswith(f".{wanted[0]}")]
        ways += [(f"{top}.", "")] * (inner in weights)
        if len(ways) > 1:
            raise CheckpointError(f"The base has {wanted[0]} more than once. Choose one model with --select.")
        self._old, self._new = ways[0] if ways else ("", "")

    def find(self, name: str) -> str:
        other = self._new + name.removeprefix(self._old)
        return other if name not in self._weights and other in self._weights else name


def _fitted(lora: Lora, names: _Names, config: Mapping[str, object]) -> Lora:
    """Under the base's names, and with the way in which each weight is stored settled by the family's table."""
    family = find_family(config)
    rows = [row for row in family.weights if row.transposed] if family else []
    endings = tuple(re.sub(r".*\}", "", name) for row in rows for name in row.hf_names)
    updates = {}
    for (name, part), update in lora.updates.items():
        if update.transposed is None:
            update = update._replace(transposed=name.endswith(endings) if family else lora.transposed)
        updates[names.find(name), part] = update
    whole = {names.find(name): each for name, each in lora.whole.items()}
    return replace(lora, updates=updates, whole=whole, shifts={names.find(n): s for n, s in lora.shifts.items()})
