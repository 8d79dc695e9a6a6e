"""The parts that most of Megatron's GPTs share: the shape of each, how ranks split it, and how it is fused.

A table's row takes these facts from here, by the end of its Megatron name, unless it states its own.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardbook.errors import CheckpointError
from shardbook.geometry import Shape
from shardbook.models.settings import Settings
from shardbook.tensors import LazyTensor, concatenate

#: The length of an axis: the name of a setting, or a function of the settings.
Length = str | Callable[[Settings], int]


def length_of(length: Length, settings: Settings) -> int:
    return settings[length] if isinstance(length, str) else length(settings)


class Fusion(NamedTuple):
    """How several matrices share the rows of one: group by group, and within a group one after another.

    Only the proportions of `rows` count. So it also serves a tensor that has a row for each row of the weight, or for
    each block of rows: a moment, a scale, or the output factor of a LoRA.

    Args:
        rows: The number of rows of each matrix.
        groups: The number of groups.
    """

    rows: tuple[Length, ...]
    groups: Length

    def cut(self, tensor: LazyTensor, settings: Settings) -> list[LazyTensor]:
        """Cut `tensor`, in which the matrices follow one another, in proportion to `rows`."""
        shares = [length_of(each, settings) for each in self.rows]
        if any(tensor.shape[0] * share % sum(shares) for share in shares):
            raise CheckpointError(f"{tensor.shape[0]} rows cannot be cut in the proportions {shares}.")
        lengths = [tensor.shape[0] * share // sum(shares) for share in shares]
        return [tensor.narrow(0, sum(lengths[:index]), length) for index, length in enumerate(lengths)]

    def interleave(self, parts: Sequence[LazyTensor], settings: Settings, name: str) -> LazyTensor:
        by_part = [part.split(0, length_of(self.groups, settings)) for part in parts]
        return concatenate([rows for group in zip(*by_part, strict=True) for rows in group], 0, name)

    def separate(self, fused: LazyTensor, settings: Settings) -> list[LazyTensor]:
        by_group = [self.cut(group, settings) for group in fused.split(0, length_of(self.groups, settings))]
        return [concatenate(rows) for rows in zip(*by_group, strict=True)]


class Part(NamedTuple):
    """What is known of a weight besides its names. `table.Weight` explains the fields."""

    shape: tuple[Length, ...] | None = None
    split: int | None = None
    fusion: Fusion | None = None

    def shape_for(self, settings: Settings) -> Shape | None:
        return self.shape and tuple(length_of(each, settings) for each in self.shape)  # type: ignore[return-value]


def query_rows(settings: Settings) -> int:
    return int(settings["num_attention_heads"] * settings["kv_channels"])


def key_rows(settings: Settings) -> int:
    return int(settings["num_query_groups"] * settings["kv_channels"])


def qkv_rows(settings: Settings) -> int:
    return query_rows(settings) + 2 * key_rows(settings)


#: For each KV group its query heads, its key head and its value head, so that ranks can take whole groups.
BY_KV_GROUP = Fusion((query_rows, key_rows, key_rows), "num_query_groups")
HIDDEN = "hidden_size"


def _mlp(owner: str, width: str) -> dict[str, Part]:
    def fc1_rows(settings: Settings) -> int:
        is_gated = "glu" in settings["activation"] or settings["activation"].startswith("gated")
        return int(settings[width]) * (2 if is_gated else 1)

    return {
        rf"{owner}linear_fc1\.weight": Part((fc1_rows, HIDDEN), 0),
        rf"{owner}linear_fc1\.bias": Part((fc1_rows,), 0),
        rf"{owner}linear_fc1\.weight_[wv]": Part((width, HIDDEN), 0),
        rf"{owner}linear_fc1\.bias_v": Part((width,), 0),
        rf"{owner}linear_fc2\.weight": Part((HIDDEN, width), 1),
    }


#: By a regular expression for the end of the name. The first that matches counts.
_USUAL = {
    r"(word_embeddings|output_layer)\.weight": Part(("vocab_size", HIDDEN), 0),
    r"position_embeddings\.weight": Part(("max_position_embeddings", HIDDEN)),
    r"linear_qkv\.weight": Part((qkv_rows, HIDDEN), 0, BY_KV_GROUP),
    r"linear_qkv\.bias": Part((qkv_rows,), 0, BY_KV_GROUP),
    r"linear_proj\.weight": Part((HIDDEN, query_rows), 1),
    r"(linear_proj|linear_fc2)\.bias": Part((HIDDEN,)),
    **_mlp(r"shared_experts\.", "moe_shared_expert_intermediate_size"),
    **_mlp(r"local_experts\.[^.]+\.", "moe_ffn_hidden_size"),
    **_mlp("", "ffn_hidden_size"),
    r"router\.weight": Part(("num_moe_experts", HIDDEN)),
    r"router\.(expert_)?bias": Part(("num_moe_experts",)),
    r"shared_experts\.gate_weight": Part((lambda settings: 1, HIDDEN)),
    r"core_attention\.softmax_offset": Part(("num_attention_heads",), 0),
    r"(layer_norm_|(final|post)_layernorm\.)(weight|bias)": Part((HIDDEN,)),
    r"[qk]_layernorm\.weight": Part(("kv_channels",)),
}


@functools.lru_cache(1024)
def usual_part(name: str) -> Part:
    """The part that has this name, in the tables' spelling. Nothing is known of an unusual one."""
    return next((part for ending, part in _USUAL.items() if re.search(rf"(^|\.){ending}$", name)), Part())
