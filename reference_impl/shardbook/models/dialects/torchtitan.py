"""torchtitan's dialect: the names of its Llama 3 and Qwen3. Its settings are code, so no file states them."""

from dataclasses import replace

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.models import torchtitan_names
from shardbook.models.dialects import hf, megatron
from shardbook.models.hf_config import family_of, settings_of
from shardbook.models.model import Model, Request, weights_only

NOUN = "a model for torchtitan to start from"


def needs_model(source: Checkpoint, request: Request) -> bool:
    return bool(request.config) or not torchtitan_names.are_current(source.tensors)


def encode(model: Model, source: Checkpoint, request: Request) -> Checkpoint:
    """The config.json and the tokenizer travel with it, for the way back."""
    result = hf.encode(model, source, replace(request, is_written=False))
    tensors = torchtitan_names.from_hf(result.tensors, family_of(result.config), settings_of(result.config))
    request.ledger.note("Give this folder to torchtitan as initial_load_path, with a flavor that matches the config.")
    return replace(result, tensors=tensors, dialect=Dialect.TORCHTITAN)


def carry(source: Checkpoint, request: Request) -> Checkpoint:
    source = weights_only(source, NOUN, request.ledger, keep_extra_state=False)
    return replace(megatron.with_given_files(source, request), common={})
