"""Join the state dicts of Megatron's model-parallel ranks into one model, and cut a model into them.

Rank files do not say how a tensor was cut, so the cuts come from the tables. Where the tables are silent and the ranks
disagree, joining is refused.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardbook.checkpoint import Arrangement, Checkpoint, Objects, Parallel, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats.rank_files import stated_parallel
from shardbook.formats.torchfile.state_dicts import is_weight, tensors_and_objects
from shardbook.models.keys import count_layers, respelled
from shardbook.models.optimizer import PER_WEIGHT_STATE
from shardbook.models.parts import usual_part
from shardbook.models.record import is_gated
from shardbook.models.settings import Settings, with_one_width
from shardbook.models.tables import all_families
from shardbook.tensors import LazyTensor, StoredTensor, concatenate

Entries = dict[str, Any]

_LAYER = re.compile(r"\b(decoder|encoder)\.layers\.(\d+)(?=\.)")
_EXPERT = re.compile(r"\b(local_experts)\.(\d+)(?=\.)")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)")
_EMBEDDING = re.compile(r"(.*?)(language_model\.)?embedding\.word_embeddings\.weight")
_TIED_COPY = re.compile(r"(?<!embedding\.)\b(output_layer|word_embeddings|word_embeddings_for_head)\.weight$")
_ON_EVERY_RANK = re.compile(r"norm|position_embeddings|\.router\.|inv_freq|(proj|fc2|dense|4h_to_h)\.bias$")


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
    moment = PER_WEIGHT_STATE.fullmatch(name)
    key = _NUMBERS.sub("0", respelled(moment[2] if moment else name))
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


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its ranks' state dicts joined into the one that a single GPU would hold."""
    args = checkpoint.common.get("args")
    merger = _Merger(checkpoint.parallel, checkpoint.config or getattr(args, "__dict__", {}), checkpoint.location)
    tensors, objects = tensors_and_objects(merger.merge(checkpoint.ranks))
    objects = Objects(objects.entries | checkpoint.objects.entries)
    problems = (*merger.problems, *checkpoint.problems)
    return replace(checkpoint, tensors=tensors, objects=objects, ranks={}, problems=problems)


def _is_tied(fields: Mapping[str, Any]) -> bool:
    """Whether the output layer is the embedding, as it is by default in NeMo and in Megatron."""
    untied = fields.get("untie_embeddings_and_output_weights", False)
    return bool(fields.get("share_embeddings_and_output_weights", not untied))


def _count(pattern: re.Pattern[str], names: Iterable[str]) -> dict[str, int]:
    """How many layers or experts the names number, for each kind of stack."""
    counts: dict[str, int] = {}
    for match in filter(None, map(pattern.search, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def _renumbered(pattern: re.Pattern[str], name: str, offsets: Mapping[str, int]) -> str:
    match = pattern.search(name)
    if match is None:
        return name
    return f"{name[: match.start(2)]}{int(match[2]) + offsets.get(match[1], 0)}{name[match.end(2) :]}"


def _known_to_differ(first: LazyTensor, second: LazyTensor, read: bool = False) -> bool:
    """Compare by the stored CRCs, which costs nothing. Where there are none, compare the bytes only if `read`."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor) and first.strides == second.strides:
        records = first.record, second.record
        if all(record.crc is not None and record.length == first.nbytes for record in records):
            return first.record.crc != second.record.crc
    pairs = zip(first.blocks(), second.blocks(), strict=True) if read else ()
    return not all(
        torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)) for (_, a), (_, b) in pairs
    )


class _Merger:
    """Renumbers each rank's layers and experts, and joins the slices. `problems` lists copies that differ."""

    def __init__(self, parallel: Parallel, fields: Mapping[str, Any], source: object) -> None:
        self._parallel, self._fields, self._source = parallel, fields, source
        self.problems: list[str] = []

    def merge(self, states: Mapping[Rank, Sequence[Entries]]) -> Entries:
        """`states` gives each rank's model chunks: one, or several with virtual pipelining."""
        chunks = len(states[Rank()])
        self._refuse_unsupported(states, chunks)
        # By global name, then by tensor-parallel rank: the copies that stages and expert ranks hold.
        held: dict[str, list[list[Any]]] = {}
        layers: dict[str, int] = {}
        # A virtual pipeline deals its stages out like cards: every rank's first chunk, then every rank's second.
        for chunk, pp in itertools.product(range(chunks), range(self._parallel.pp)):
            leader = states[Rank(0, pp, 0)][chunk]
            experts = _count(_EXPERT, leader)
            for tp, ep in itertools.product(range(self._parallel.tp), range(self._parallel.ep)):
                state = states[Rank(tp, pp, ep)][chunk]
                if odd := sorted(state.keys() ^ leader.keys()):
                    raise DamagedCheckpointError(f"Only some ranks of stage {pp} in {self._source} hold {some(odd)}.")
                expert_offsets = {kind: ep * count for kind, count in experts.items()}
                for name, value in state.items():
                    name = _renumbered(_EXPERT, _renumbered(_LAYER, name, layers), expert_offsets)
                    held.setdefault(name, [[] for _ in range(self._parallel.tp)])[tp].append(value)
            for stack, count in _count(_LAYER, leader).items():
                layers[stack] = layers.get(stack, 0) + count
        self._check_layer_count(layers)
        if self._parallel.pp > 1 and _is_tied(self._fields):
            self._drop_tied_copy(held)
        first = {name: parts[0][0] for name, parts in held.items()}
        return {name: self._join(name, parts, first) for name, parts in held.items()}

    def _refuse_unsupported(self, states: Mapping[Rank, Sequence[Entries]], chunks: int) -> None:
        parallel, fields = self._parallel, self._fields
        if any(len(each) != chunks for each in states.values()):
            raise DamagedCheckpointError(f"The ranks of {self._source} hold different numbers of model chunks.")
        expert_names = [name for each in states.values() for name in each[0] if ".experts." in name]
        expert_tp = fields.get("expert_tensor_parallel_size") or parallel.tp
        virtual = fields.get("virtual_pipeline_model_parallel_size") or 1
        unsupported = {
            "a virtual pipeline whose chunks are not stored apart": parallel.pp > 1 and chunks == 1 and virtual != 1,
            "experts fused for a grouped GEMM": parallel.tp * parallel.ep > 1
            and not all(map(_EXPERT.search, expert_names)),
            "experts with a tensor-parallel size of their own": expert_names
            and (expert_tp != parallel.tp or fields.get("moe_extended_tp")),
            "interleaved gate and up rows": parallel.tp > 1
            and any(value for field, value in fields.items() if str(field).endswith("interleave_size")),
            "expert parallelism with no file for each expert rank": stated_parallel(fields).ep > parallel.ep,
        }
        for feature in filter(unsupported.get, unsupported):
            raise CheckpointError(
                f"{self._source} uses {feature}, so its per-rank files cannot be merged. "
                "Have the trainer save it once as a distributed checkpoint."
            )

    def _check_layer_count(self, layers: Mapping[str, int]) -> None:
        stated = self._fields.get("num_layers")
        if self._parallel.pp > 1 and len(layers) == 1 and type(stated) is int and stated not in layers.values():
            raise DamagedCheckpointError(
                f"The stages of {self._source} hold {sum(layers.values())} layers, but num_layers is {stated}."
            )

    def _drop_tied_copy(self, held: dict[str, list[list[Any]]]) -> None:
        """The last stage needs the embedding too, and saves its own copy."""
        for copy in list(filter(_TIED_COPY.search, held)):
            prefix = _TIED_COPY.sub("", copy)
            for name in filter(held.__contains__, _embedding_names(prefix)):
                if any(_known_to_differ(a[0], b[0]) for a, b in zip(held[name], held[copy], strict=True)):
                    self.problems.append(f"{copy} should be a copy of {name}, but differs from it. Both are kept.")
                else:
                    del held[copy]

    def _join(self, name: str, parts: list[list[Any]], of_first_rank: Entries) -> Any:
        first = parts[0][0]
        if not is_weight(name, first):
            return first
        rule = split_rule(name, of_first_rank, self._fields)
        known = bool(rule or _ON_EVERY_RANK.search(name))
        for copies in parts if rule else [[copy for part in parts for copy in part]]:
            if any(_known_to_differ(copies[0], copy, read=not known) for copy in copies[1:]):
                if not known or any(copy.shape != copies[0].shape for copy in copies):
                    raise CheckpointError(
                        f"The ranks of {self._source} hold different parts of {name!r}, and per-rank files do not "
                        "say how to join them. Only the tensors of Megatron's GPT models are known."
                    )
                self.problems.append(f"The ranks' copies of {name} differ. The first rank's is used.")
        if rule and any(part[0].shape != first.shape for part in parts):
            raise DamagedCheckpointError(f"The ranks of {self._source} hold unequal parts of {name!r}.")
        if rule is None or len(parts) == 1:
            return first
        merged = rule.merge([part[0] for part in parts], name)
        vars(merged)["boxes_by_rank"] = {tp: merged.boxes[tp :: len(parts)] for tp in range(len(parts))}
        return merged


def _embedding_names(prefix: str) -> list[str]:
    return [f"{prefix}{legacy}embedding.word_embeddings.weight" for legacy in ("", "language_model.")]


def split(checkpoint: Checkpoint, parallel: Parallel) -> Checkpoint:
    """The inverse of `merged`, for tensor and pipeline parallelism. Every refusal comes before any reading."""
    entries, fields = {**checkpoint.tensors, **checkpoint.objects}, checkpoint.config
    layers = _count(_LAYER, entries)
    if parallel.pp > 1 and (len(layers) != 1 or sum(layers.values()) % parallel.pp):
        raise CheckpointError(
            f"Cannot split {sum(layers.values())} layers over {parallel.pp} pipeline stages: the model needs one "
            "stack of layers, of which every stage takes as many."
        )
    if parallel.pp > 1 and _is_tied(fields) and not any(map(_TIED_COPY.search, entries)):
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
    if value.ndim > 1 and not _ON_EVERY_RANK.search(name):
        raise CheckpointError(f"Cannot split {name!r} over {tp} ranks: it is not a tensor of Megatron's GPT models.")
    return [value] * tp


def _stages(name: str, pp: int, layers_per_stage: int) -> list[tuple[int, str]]:
    """The stages that hold an entry, and its name in each."""
    if pp == 1:
        return [(0, name)]
    if match := _LAYER.search(name):
        stage = int(match[2]) // layers_per_stage
        return [(stage, _renumbered(_LAYER, name, {match[1]: -stage * layers_per_stage}))]
    if re.search(r"\bembedding\.", name):
        return [(0, name)]
    if re.search(r"final_(layer)?norm|output_layer", name) or _TIED_COPY.search(name):
        return [(pp - 1, name)]
    if "inv_freq" in name:
        return [(stage, name) for stage in range(pp)]
    raise CheckpointError(f"Cannot tell which pipeline stage holds {name!r}: it is not part of Megatron's GPT models.")
