"""A Llama-style GPT whose checkpoints are those of Megatron Core's ``GPTModel``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shardbook.errors import CheckpointError
from shardbook.training.config import GPTConfig
from shardbook.training.layer_drop import ProgressiveLayerDrop, make_droppable
from shardbook.training.layers import (
    NormColumnParallelLinear,
    Offsets,
    OutputLayer,
    RMSNorm,
    RowParallelLinear,
    ShardedModule,
    WordEmbeddings,
    swiglu_factory,
    under,
)
from shardbook.training.parallel import ParallelLayout

Initializer = Callable[[int, int], Tensor]


def initializer(*seed: int) -> Initializer:
    """Return a source of random matrices that depends on ``seed`` alone, whichever rank asks."""
    stream = np.random.default_rng(seed)
    return lambda rows, columns: 0.02 * torch.from_numpy(stream.standard_normal((rows, columns), dtype=np.float32))


def rotate(heads: Tensor, base: float) -> Tensor:
    """Apply rotary position embeddings to ``[batch, head, position, feature]``."""
    length, size = heads.shape[-2:]
    speeds = base ** (-torch.arange(0, size, 2, device=heads.device) / size)
    angles = torch.outer(torch.arange(length, device=heads.device), speeds)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(ShardedModule):
    """Grouped-query attention. QKV rows go group by group, so cutting them evenly gives each rank whole groups."""

    def __init__(self, config: GPTConfig, layout: ParallelLayout, new: Initializer) -> None:
        super().__init__(layout)
        self.config = config
        qkv_rows = (config.num_attention_heads + 2 * config.num_query_groups) * config.head_size
        self.linear_qkv = NormColumnParallelLinear(new(qkv_rows, config.hidden_size), config.norm_epsilon, layout)
        self.linear_proj = RowParallelLinear(new(config.hidden_size, config.hidden_size), layout)

    def forward(self, hidden: Tensor) -> Tensor:
        config = self.config
        queries = config.num_attention_heads // config.num_query_groups
        groups = self.linear_qkv(hidden).unflatten(-1, (-1, queries + 2, config.head_size))
        query, key, value = (part.flatten(2, 3).transpose(1, 2) for part in groups.split([queries, 1, 1], dim=3))
        query, key = rotate(query, config.rotary_base), rotate(key, config.rotary_base)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.linear_proj(mixed.transpose(1, 2).flatten(2))


class MLP(ShardedModule):
    """SwiGLU. A rank's ``linear_fc1`` is its part of the gate followed by its part of the up projection."""

    def __init__(self, config: GPTConfig, layout: ParallelLayout, new: Initializer) -> None:
        super().__init__(layout)
        gate, up = (new(config.ffn_hidden_size, config.hidden_size).chunk(layout.tp.size) for _ in range(2))
        rank_by_rank = torch.cat([rows for pair in zip(gate, up, strict=True) for rows in pair])
        self.linear_fc1 = NormColumnParallelLinear(rank_by_rank, config.norm_epsilon, layout)
        self.linear_fc2 = RowParallelLinear(new(config.hidden_size, config.ffn_hidden_size), layout)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.linear_fc1(hidden).chunk(2, dim=-1)
        return self.linear_fc2(F.silu(gate) * up)

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        state = super().sharded_state_dict(key_prefix, offsets)
        state["linear_fc1.weight"] = swiglu_factory(state["linear_fc1.weight"], offsets, self.layout)
        return state


class Block(ShardedModule):
    """A pre-LN block: each branch normalises its own input."""

    def __init__(self, config: GPTConfig, layout: ParallelLayout, new: Initializer) -> None:
        super().__init__(layout)
        self.self_attention = Attention(config, layout, new)
        self.mlp = MLP(config, layout, new)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.dropout(self.self_attention(hidden))
        return hidden + self.dropout(self.mlp(hidden))


class Decoder(ShardedModule):
    """This pipeline stage's blocks, and on the last stage the final norm."""

    def __init__(self, config: GPTConfig, layout: ParallelLayout, seed: int) -> None:
        super().__init__(layout)
        self.num_layers = config.num_layers
        per_stage = config.num_layers // layout.pp.size
        self.numbers = range(layout.pp.rank * per_stage, (layout.pp.rank + 1) * per_stage)
        self.layers = nn.ModuleList(Block(config, layout, initializer(seed, 2 + number)) for number in self.numbers)
        is_last = layout.pp.is_last
        self.final_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon, layout) if is_last else nn.Identity()

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.layers:
            hidden = block(hidden)
        return self.final_layernorm(hidden)

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        state = super().sharded_state_dict(key_prefix, offsets)
        # All blocks share their keys. The global layer number is an axis in front, so PP leaves no trace on disk.
        for index, block in enumerate(self.layers):
            assert isinstance(block, Block)
            layer_axis = (len(offsets), self.numbers[index], self.num_layers)
            state |= under(f"layers.{index}", block.sharded_state_dict(f"{key_prefix}layers.", (*offsets, layer_axis)))
        return state


class Embedding(ShardedModule):
    def __init__(self, whole: Tensor, layout: ParallelLayout) -> None:
        super().__init__(layout)
        self.word_embeddings = WordEmbeddings(whole, layout)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.word_embeddings(tokens)


class GPT(ShardedModule):
    """One rank's part of a Llama-style model; with no ``layout``, the whole model as an ordinary module.

    The first pipeline stage takes tokens ``[batch, position]`` and the last returns logits
    ``[batch, position, token]``. Between stages go hidden states. A ``seed`` gives the same weights on every layout.
    """

    def __init__(self, config: GPTConfig, layout: ParallelLayout | None = None, seed: int = 0) -> None:
        super().__init__(layout := layout or ParallelLayout())
        for name, axis in (("num_query_groups", layout.tp), ("ffn_hidden_size", layout.tp), ("num_layers", layout.pp)):
            if getattr(config, name) % axis.size:
                raise CheckpointError(
                    f"{layout} cannot split {name}={getattr(config, name)} into {axis.size} equal parts; "
                    "choose a size that divides it."
                )
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        if layout.pp.is_first:
            self.embedding = Embedding(initializer(seed, 0)(*table), layout)
        self.decoder = Decoder(config, layout, seed)
        if layout.pp.is_last:
            self.output_layer = OutputLayer(initializer(seed, 0 if config.tie_embeddings else 1)(*table), layout)
        if config.tie_embeddings and layout.pp.size == 1:
            self.output_layer.weight = self.embedding.word_embeddings.weight

    def forward(self, inputs: Tensor) -> Tensor:
        """Run this pipeline stage. Collective over the tensor-parallel ranks."""
        hidden = self.decoder(self.embedding(inputs) if self.layout.pp.is_first else inputs)
        return self.output_layer(hidden) if self.layout.pp.is_last else hidden

    def sharded_state_dict(self, key_prefix: str = "", offsets: Offsets = ()) -> dict[str, Any]:
        """Describe this rank's weights under Megatron's keys, with ``key_prefix`` in front of each stored key."""
        state = super().sharded_state_dict(key_prefix, offsets)
        if self.config.tie_embeddings and self.layout.pp.is_last:
            # A tied output layer is one more replica of the embedding: never written, but filled on load.
            state["output_layer.weight"] = replace(
                state["output_layer.weight"],
                key=f"{key_prefix}embedding.word_embeddings.weight",
                replica_id=(1, 0, self.layout.dp.rank),
            )
        return state

    def drop_layers(self, schedule: ProgressiveLayerDrop) -> None:
        """Skip blocks in training as ``schedule`` says."""
        branches = ("self_attention", "mlp")
        make_droppable(self.decoder.layers, schedule, branches, self.decoder.numbers.start, self.config.num_layers)

    def sum_tied_gradients(self) -> None:
        """Give the two copies of a tied embedding, on the first and the last stage, the sum of their gradients."""
        pp = self.layout.pp
        if not self.config.tie_embeddings or pp.is_first == pp.is_last:
            return
        gradient = (self.embedding.word_embeddings if pp.is_first else self.output_layer).weight.grad
        assert gradient is not None
        if pp.is_first:
            gradient += pp.receive(torch.empty_like(gradient), pp.size - 1)
            pp.send(gradient, pp.size - 1)
        else:
            pp.send(gradient, 0)
            pp.receive(gradient, 0)
