"""A dialect is one framework's way to name a model's weights and to state its settings.

Each has two ways to serve a format that speaks it. Where the names must change, `encode` builds the checkpoint from a
decoded model. Where they need not, `carry` keeps them, so a model that has no table can still change container.
"""

from typing import Protocol

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.models.dialects import hf, lightning, megatron, nemo, torchtitan, trainer
from shardbook.models.keys import is_gpt
from shardbook.models.model import Model, Request


class Encoder(Protocol):
    #: What a report calls the output.
    NOUN: str

    def needs_model(self, source: Checkpoint, request: Request) -> bool: ...
    def encode(self, model: Model, source: Checkpoint, request: Request) -> Checkpoint: ...
    def carry(self, source: Checkpoint, request: Request) -> Checkpoint: ...


ENCODERS: dict[Dialect | None, Encoder] = {
    Dialect.HF: hf,
    Dialect.MEGATRON: megatron,
    Dialect.MEGATRON_LM: trainer,
    Dialect.NEMO: nemo,
    Dialect.LIGHTNING: lightning,
    Dialect.TORCHTITAN: torchtitan,
}


def decode(source: Checkpoint, request: Request) -> Model:
    """The GPT in a checkpoint that has no optimizer state. Megatron's names are recognised in any container."""
    return (megatron if is_gpt(source.tensors) else hf).decode(source, request)
