"""Lightning's dialect: the names of the module that was trained. For a GPT that is NeMo's module."""

from dataclasses import replace
from typing import Any

from shardbook.checkpoint import Checkpoint
from shardbook.models.dialects import megatron, nemo
from shardbook.models.dialects.hf import has_hf_names
from shardbook.models.families import FAMILIES, GPT2, LLAMA, MISTRAL, MIXTRAL, QWEN2
from shardbook.models.hf_config import find_family
from shardbook.models.model import Model, Request

NOUN = "this .ckpt"
#: Programs rely on a .ckpt of these families having Hugging Face's names, as it does for a model with no table.
_KEEP_THEIR_NAMES = [each for each in FAMILIES if each not in (LLAMA, MISTRAL, QWEN2, MIXTRAL, GPT2)]


def needs_model(source: Checkpoint, request: Request) -> bool:
    if has_hf_names(source, request):
        family = find_family(request.base_config(source))
        return family is not None and family not in _KEEP_THEIR_NAMES
    return nemo.is_nemo_gpt(source) and megatron.is_sharded(source) and nemo.can_describe(source, request)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    return carry(nemo.state_dict(model, source, request), request)


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    request.ledger.drop(source.artifacts, "files, which a .ckpt does not hold")
    return replace(source, config=_unpacked(source.config), artifacts={})


def _unpacked(value: Any) -> Any:
    """A config with no reference to a packed file."""
    if isinstance(value, dict):
        return {name: _unpacked(each) for name, each in value.items()}
    return None if isinstance(value, str) and value.startswith("nemo:") else value
