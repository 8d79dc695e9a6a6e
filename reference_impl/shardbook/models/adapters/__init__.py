"""Adapters: small checkpoints that change another model. Of their many kinds, Shardbook can apply LoRA."""

import contextlib
from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError, some
from shardbook.formats.peft import with_adapter_config
from shardbook.models import keys, tokenizer
from shardbook.models.adapters import megatron, peft
from shardbook.models.adapters.lora import Lora
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request, weights_only
from shardbook.models.optimizer import without_optimizer
from shardbook.objects import Objects

_NOUN = "a peft adapter"


def is_adapter(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is an adapter of any kind, saved without the model that it adapts."""
    is_megatron = any(map(megatron.ADAPTER.search, checkpoint.tensors)) and not keys.is_gpt(checkpoint.tensors)
    return is_megatron or "peft_type" in with_adapter_config(checkpoint).config


def decode(checkpoint: Checkpoint, ledger: Ledger) -> Lora:
    """The LoRA in a checkpoint. Anything else is refused by name."""
    if not is_adapter(checkpoint):
        raise CheckpointError(
            f"{checkpoint.location} is not an adapter of peft, Megatron-Bridge or NeMo."
            + " If one lies beside this model, give its adapter_model.safetensors." * (checkpoint.format == "hf")
        )
    checkpoint = without_optimizer(with_adapter_config(checkpoint))
    return peft.decode(checkpoint, ledger) if "peft_type" in checkpoint.config else megatron.decode(checkpoint)


def as_peft(source: Checkpoint, request: Request) -> Checkpoint:
    """An adapter under peft's names and with its config. One that already has them is kept as it is."""
    ledger = request.ledger
    source = weights_only(with_adapter_config(source), _NOUN, ledger, keep_extra_state=False)
    if "peft_type" not in source.config:
        lora = megatron.under_hf_names(decode(source, ledger), *megatron.model_of(source, request))
        tensors, config = peft.encode(lora)
        source = replace(source, tensors=tensors, config=config, artifacts=tokenizer.files_of(source, None, ledger))
    if request.tokenizer is not None:
        own = tokenizer.files_of(source, None, Ledger())
        others = {name: file for name, file in source.artifacts.items() if name not in own}
        source = replace(source, artifacts=others | tokenizer.files_of(source, request.tokenizer, ledger))
    return replace(source, dialect=Dialect.PEFT, common={}, objects=Objects())


def meaning_of(checkpoint: Checkpoint) -> dict[str, object]:
    """What decides, besides its tensors, what an adapter does. Two that differ in this compute different things."""
    with contextlib.suppress(CheckpointError):
        scales = [each.scale for each in decode(checkpoint, Ledger()).updates.values()]
        if len(set(scales)) == 1:
            return {"scale": scales[0]}
    config = with_adapter_config(checkpoint).config
    if "peft_type" not in config:
        return megatron.settings_of(checkpoint)
    return peft.essential(config) | {"ignored factors": peft.untargeted(with_adapter_config(checkpoint))}


def describe(checkpoint: Checkpoint) -> str:
    try:
        lora = decode(checkpoint, Ledger())
    except CheckpointError as error:
        return str(error)
    ranks, scales = (sorted({getattr(each, name) for each in lora.updates.values()}) for name in ("rank", "scale"))
    modules = sorted({name.split(".")[-2] for name, _ in lora.updates})
    text = f"LoRA of rank {some(ranks)} and scale {some(f'{each:g}' for each in scales)}, on {some(modules, 8)}"
    return text + f"; also holds {some(lora.whole, 3)}" * bool(lora.whole) + f"; for {lora.base}" * bool(lora.base)
