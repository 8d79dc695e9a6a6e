"""How Megatron's ranks share a model, and the cutting of a model into their state dicts. `joining` is the way back.

Rank files do not say how a tensor was cut, so the cuts come from the tables.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardbook.checkpoint import Arrangement, Checkpoint, Parallel, Rank
from shardbook.errors import CheckpointError, some
from shardbook.formats.torchfile.state_dicts import is_weight
from shardbook.models.keys import FACTOR, count_layers, respelled
from shardbook.models.optimizer import per_weight_state
from shardbook.models.parts import usual_part
from shardbook.models.record import is_gated
from shardbook.models.settings import Settings, with_one_width
from shardbook.models.tables import all_families
from shardbook.tensors import LazyTensor, concatenate

Entries = dict[str, Any]

LAYER = re.compile(r"\b(decoder|encoder)\.layers\.(\d+)(?=\.)")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")
_EMBEDDING = re.compile(r"(.*?)(language_model\.)?embedding\.word_embeddings\.weight")
TIED_COPY = re.compile(r"(?<!embedding\.)\b(output_layer|word_embeddings|word_embeddings_for_head)\.weight$")
ON_EVERY_RANK = re.compile(
    r"norm|position_embeddings|\.router\.|inv_freq|(proj|fc2|dense|4h_to_h)\.bias\d*$"
    r"|shared_experts\.gate_weight$|linear_(q|kv)_down_proj\."
)


class Split(NamedTuple):
    """How tensor parallelism cuts a weight: `axis` holds `blocks` equal blocks, and each rank has a slice of each."""

    axis: int
    blocks: int = 1

    def split(self, tensor: LazyTensor, tp: int, name: str = "a tensor") -> list[LazyTensor]:
        """Each rank's part."""
        if tensor.ndim <= self.axis or tensor.shape[self.axis] % (self.blocks * tp):
            raise CheckpointError(
                f"{name} has the shape {tensor.shape}, and TP={tp} needs its axis {self.axis} "
                f"to be a multiple of {self.blocks * tp}."
            )
        slices = tensor.split(self.axis, self.blocks * tp)
        return [concatenate(slices[rank::tp], self.axis, name) for rank in range(tp)]

    def merge(self, parts: Sequence[LazyTensor], name: str = "a tensor") -> LazyTensor:
        """The whole tensor, from each rank's part."""
        blocks = [part.split(self.axis, self.blocks) for part in parts]
        return concatenate([each[block] for block in range(self.blocks) for each in blocks], self.axis, name)


def split_rule(name: str, entries: Mapping[str, Any], fields: Mapping[str, Any]) -> Split | None:
    """How ranks split the weight or moment `name` of a state dict, or None if each has all of it."""
    moment = per_weight_state(name)
    key = _NUMBERS.sub("0", respelled(moment[1] if moment else name))
    if factor := FACTOR.fullmatch(key):  # a LoRA's first factor is split as its weight is, and the second by rows
        is_fc1 = factor["module"].endswith("linear_fc1") and factor["side"] == "out"
        axis = usual_part(f"{factor['module']}.weight").split if factor["side"] == "in" else 0
        return None if axis is None else Split(axis, 2 if is_fc1 and is_gated(fields) else 1)
    if key.endswith(("linear_q_down_proj.weight", "linear_kv_down_proj.weight")):
        return Split(0) if _is_part_of_latent(name, entries, fields) else None
    for row in (row for family in all_families() for row in family.weights):
        if row.split is not None and key == _first_name(row.megatron):
            return Split(row.split, 1 if row.part.fusion or row.split else len(row.hf_names))
    if (axis := usual_part(key).split) is None:
        return None
    is_fc1 = key.endswith(("linear_fc1.weight", "linear_fc1.bias"))
    return Split(axis, 2 if is_fc1 and _is_gated(name, entries, fields) else 1)


@functools.cache
def _first_name(template: str) -> str:
    return respelled(template).format(layer=0, expert=0, mtp=0)


def _is_part_of_latent(down: str, entries: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    """Whether a down projection of latent attention is too short to feed its up projection.

    The local layer spec splits it. Transformer Engine's did in early releases, and now has all of it on each rank.
    """
    up = entries.get(down.replace("_down_proj", "_up_proj"))
    rotary = (fields.get("qk_pos_emb_head_dim") or 0) if "linear_kv_" in down else 0
    return isinstance(up, LazyTensor) and bool(entries[down].shape[0] < up.shape[-1] + rotary)


def _is_gated(fc1: str, entries: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    """Whether an MLP's first layer has gate rows and up rows. Then it has twice as many as the second has columns."""
    fc2 = entries.get(re.sub(r"\.bias(\d*)$", r".weight\1", fc1.replace("_fc1", "_fc2").replace("h_to_4h", "4h_to_h")))
    if isinstance(fc2, LazyTensor) and fc2.ndim == 2:
        return bool(entries[fc1].shape[:1] == (2 * fc2.shape[1],))
    return is_gated(fields)


def check_sizes(settings: Settings, weights: Iterable[str], tp: int, pp: int) -> None:
    """Refuse sizes that would cut through a KV group, an MLP channel or a layer."""

    def divisors(number: int) -> str:
        return some((each for each in range(1, min(number, 1024) + 1) if number % each == 0), 12)

    groups, channels = settings["num_query_groups"], with_one_width(settings)["ffn_hidden_size"]
    for count, unit, ending in (
        (groups, "KV groups", "linear_qkv.weight"),
        (channels, "channels", "linear_fc1.weight"),
    ):
        if count % tp:
            name = next((name for name in weights if name.endswith(ending)), "the attention")
            raise CheckpointError(
                f"TP={tp} cannot split {name}, which has {count} {unit}. "
                f"TP may be {divisors(math.gcd(groups, channels))}."
            )
    if (layers := count_layers(weights)) % pp:
        raise CheckpointError(f"PP={pp} cannot split {layers} layers evenly. PP may be {divisors(layers)}.")


def is_tied(fields: Mapping[str, Any]) -> bool:
    """Whether the output layer is the embedding, as it is by default in NeMo and in Megatron."""
    untied = fields.get("untie_embeddings_and_output_weights", False)
    return bool(fields.get("share_embeddings_and_output_weights", not untied))


def count_numbered(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, int]:
    """How many layers or experts the names number, for each kind of stack."""
    counts: dict[str, int] = {}
    for match in filter(None, map(pattern.search, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def renumbered(pattern: re.Pattern[str], name: str, offsets: Mapping[str, int]) -> str:
    match = pattern.search(name)
    if match is None:
        return name
    return f"{name[: match.start(2)]}{int(match[2]) + offsets.get(match[1], 0)}{name[match.end(2) :]}"


def split(checkpoint: Checkpoint, parallel: Parallel) -> Checkpoint:
    """The inverse of `joining.merged`, for tensor and pipeline parallelism. Every refusal comes before any reading."""
    entries, fields = {**checkpoint.tensors, **checkpoint.objects}, checkpoint.config
    layers = count_numbered(LAYER, entries)
    if parallel.pp > 1 and (len(layers) != 1 or sum(layers.values()) % parallel.pp):
        raise CheckpointError(
            f"Cannot split {sum(layers.values())} layers over {parallel.pp} pipeline stages: the model needs one "
            "stack of layers, of which every stage takes as many."
        )
    if parallel.pp > 1 and is_tied(fields) and not any(map(TIED_COPY.search, entries)):
        for match in list(filter(None, map(_EMBEDDING.fullmatch, entries))):
            copy = f"{match[1]}{'word_embeddings' if match[2] else 'output_layer'}.weight"
            entries = {**entries, copy: entries[match[0]]}
    states: dict[Rank, Entries] = {rank: {} for rank in parallel.ranks()}
    for name in entries:
        parts = _cut(name, entries, parallel.tp, fields)
        for pp, local_name in _stages(name, parallel.pp, sum(layers.values()) // parallel.pp):
            for tp, part in enumerate(parts):
                states[Rank(tp, pp)][local_name] = part
    ranks = {rank: [state] for rank, state in states.items()}
    return replace(checkpoint, ranks=ranks, parallel=parallel, arrangement=Arrangement.RANK_FILES)


def _cut(name: str, entries: Entries, tp: int, fields: Mapping[str, Any]) -> Sequence[Any]:
    value = entries[name]
    if tp == 1 or not is_weight(name, value):
        return [value] * tp
    if rule := split_rule(name, entries, fields):
        return rule.split(value, tp, name)
    if value.ndim > 1 and not ON_EVERY_RANK.search(name):
        raise CheckpointError(f"Cannot split {name!r} over {tp} ranks: it is not a tensor of Megatron's GPT models.")
    return [value] * tp


def _stages(name: str, pp: int, layers_per_stage: int) -> list[tuple[int, str]]:
    """The stages that hold an entry, and its name in each."""
    if pp == 1:
        return [(0, name)]
    if match := LAYER.search(name):
        stage = int(match[2]) // layers_per_stage
        return [(stage, renumbered(LAYER, name, {match[1]: -stage * layers_per_stage}))]
    if re.search(r"\bembedding\.", name):
        return [(0, name)]
    if re.search(r"final_(layer)?norm|output_layer", name) or TIED_COPY.search(name):
        return [(pp - 1, name)]
    if "inv_freq" in name:
        return [(stage, name) for stage in range(pp)]
    raise CheckpointError(f"Cannot tell which pipeline stage holds {name!r}: it is not part of Megatron's GPT models.")
