"""Which parameters each of Megatron's ranks holds, in the order in which its modules register them.

No checkpoint records that order. It is that of GPTModel in megatron-core 0.19.2, and `placement` checks it.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardbook.errors import CheckpointError, parsing, some
from shardbook.geometry import Box
from shardbook.models import keys
from shardbook.models.parallel import Split, split_rule
from shardbook.models.record import Fields
from shardbook.models.settings import whole
from shardbook.tensors import LazyTensor

_MODULES = """
    embedding.word_embeddings embedding.position_embeddings enorm hnorm eh_proj
    input_layernorm self_attention.core_attention self_attention.linear_proj self_attention.linear_proj.post_layernorm
    self_attention.linear_qkv self_attention.linear_q_proj self_attention.linear_q_down_proj
    self_attention.linear_q_up_proj self_attention.linear_kv_down_proj self_attention.linear_kv_up_proj
    self_attention.q_layernorm self_attention.k_layernorm self_attention.kv_layernorm
    pre_mlp_layernorm mlp.linear_fc1 mlp.linear_fc2 mlp.linear_fc2.post_layernorm mlp.router mlp.experts
    mlp.shared_experts mlp.shared_experts.linear_fc1 mlp.shared_experts.linear_fc2
    final_layernorm decoder.final_layernorm output_layer
""".split()  # noqa: SIM905
_IN_A_MODULE = ["layer_norm_weight", "layer_norm_bias", "weight", "bias", "gate_weight", "softmax_offset"]
_NAME = re.compile(
    r"(?:(?P<stack>decoder|mtp)\.layers\.(?P<layer>\d+)\.(?:transformer_layer\.)?)?(?P<module>.+?)"
    r"(?:\.local_experts\.(?P<expert>\d+)\.linear_fc(?P<fc>[12]))?\.(?P<leaf>\w+)"
)
_BUFFERS = (".expert_bias", ".inv_freq", "._extra_state")


class Parameter(NamedTuple):
    """A weight of one layer and one expert, which is ``tensors[key][at]``."""

    key: str
    at: tuple[int, ...]
    shape: tuple[int, ...]
    split: Split | None
    #: ``decoder`` or ``mtp`` for a part of a layer, else the name of its module.
    owner: str
    layer: int
    expert: int | None

    def boxes(self, rank: int, tp: int) -> list[Box]:
        """What a tensor-parallel rank holds of the stored tensor, in the order of its own rows."""
        offset, shape = [*self.at, *[0] * len(self.shape)], [*[1] * len(self.at), *self.shape]
        if self.split is None:
            return [Box(tuple(offset), tuple(shape))]
        axis, boxes = len(self.at) + self.split.axis, []
        if axis >= len(shape) or shape[axis] % (self.split.blocks * tp):
            raise CheckpointError(f"{self.key} has the shape {self.shape}, which TP={tp} cannot split.")
        shape[axis] //= self.split.blocks * tp
        for block in range(self.split.blocks):
            offset[axis] = (block * tp + rank) * shape[axis]
            boxes.append(Box(tuple(offset), tuple(shape)))
        return boxes


def parameters(tensors: Mapping[str, LazyTensor], fields: Fields, transformer_engine: bool) -> list[Parameter]:
    """The parameters among a GPT's stored weights. Those of each layer are in the order of registration."""
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(_BUFFERS)}
    stored = {name: (key, index) for key, tensor in tensors.items() for name, index in keys.slices(key, tensor)}
    weights = keys.unstacked(tensors)
    grouped = transformer_engine and fields.get("moe_grouped_gemm")
    splits: dict[str, Split | None] = {}
    found, unknown = [], []
    for name, fused, alone in zip(
        weights, keys.state_dict_keys(weights), keys.state_dict_keys(weights, True), strict=True
    ):
        key, index = stored.get(name, (name, ()))
        # The local spec saves some norms under the names of fused ones, but registers them as modules of their own.
        match = _NAME.fullmatch(fused if transformer_engine and ".layer_norm_" in key else alone)
        if name not in stored or not match or match["module"] not in _MODULES or match["leaf"] not in _IN_A_MODULE:
            unknown.append(key)
            continue
        if key not in splits:
            is_split_latent = name.endswith("_down_proj.weight") and not transformer_engine
            splits[key] = Split(0) if is_split_latent else split_rule(name, weights, fields)
        layer, expert, fc = (int(match[part] or 0) for part in ("layer", "expert", "fc"))
        among_experts = (fc, expert) if grouped else (expert, fc)
        order = layer, _MODULES.index(match["module"]), among_experts, _IN_A_MODULE.index(match["leaf"])
        owner = match["stack"] or match["module"]
        parameter = Parameter(key, index, weights[name].shape, splits[key], owner, layer, expert if fc else None)
        found.append((order, parameter))
    if unknown:
        raise CheckpointError(f"It is not known where Megatron registers {some(dict.fromkeys(unknown), 3)}.")
    return [parameter for _, parameter in sorted(found, key=lambda each: each[0])]


def size(fields: Fields, kind: str, default: int = 1) -> int:
    """A parallel size, such as that of ``tensor_model``."""
    name = f"{kind}_parallel_size"
    return whole(name, fields.get(name) or default)


def stages(every: list[Parameter], fields: Fields) -> Iterator[list[Parameter]]:
    """The parameters of each pipeline stage. With P ranks in the pipeline, stage S is on rank ``S % P``."""
    owned: dict[tuple[str, int], list[Parameter]] = {}
    for each in every:
        owned.setdefault((each.owner, 0 if each.owner == "mtp" else each.layer), []).append(each)

    def of(owner: str, layer: int = 0) -> list[Parameter]:
        return owned.get((owner, layer), [])

    layers = sum(owner == "decoder" for owner, _ in owned)
    counts, mtp_stage = _layers_by_stage(fields, layers)
    if sum(counts) != layers or min(counts) < 0:
        raise CheckpointError(f"The recorded pipeline has stages of {counts} layers, but the model has {layers}.")
    for stage, (count, end) in enumerate(zip(counts, itertools.accumulate(counts), strict=True)):
        is_last, mtp = stage == len(counts) - 1, of("mtp") if stage == mtp_stage else []
        held = []
        if stage == 0 or mtp:
            held += of("embedding.word_embeddings") + of("embedding.position_embeddings")
        held += [each for layer in range(end - count, end) for each in of("decoder", layer)]
        if (count and end == layers) if of("mtp") else is_last:
            held += of("decoder.final_layernorm")
        held += mtp
        if is_last:  # a tied output layer is a copy of the embedding, unless the first stage is also the last
            held += of("output_layer") or (of("embedding.word_embeddings") if stage else [])
        yield held


def _layers_by_stage(fields: Fields, layers: int) -> tuple[list[int], int]:
    """How many layers each stage has, and which stage has those of multi-token prediction."""
    pp, virtual = size(fields, "pipeline_model"), size(fields, "virtual_pipeline_model")
    if layout := fields.get("pipeline_model_parallel_layout"):
        with parsing("pipeline_model_parallel_layout", "a string or a list of stages"):
            rows = _unrolled(layout).split("|") if isinstance(layout, str) else [list(row) for row in layout]
            mtp = (stage for stage, row in enumerate(rows) if "m" in row or "mtp" in row)
            return [row.count("t") + row.count("decoder") for row in rows], next(mtp, len(rows) - 1)
    if pp * virtual > layers + 2:
        raise CheckpointError(f"The recorded pipeline has {pp * virtual} stages, but the model has {layers} layers.")
    given = {}
    for rank, end in ((0, "first"), (pp - 1, "last")):
        name = f"num_layers_in_{end}_pipeline_stage"
        if count := fields.get(name) or fields.get(f"decoder_{end}_pipeline_num_layers"):
            given[rank] = whole(name, count)
    embedding, loss = (bool(fields.get(f"account_for_{each}_in_pipeline_split")) for each in ("embedding", "loss"))
    usual = (layers + embedding + loss - sum(given.values())) // max(1, pp - len(given))
    counts = [given.get(rank, usual) // virtual for rank in range(pp)] * virtual
    counts[0] -= embedding
    counts[-1] -= loss
    return counts, len(counts) - 1


def _unrolled(layout: str) -> str:
    """Spell out the repeats in a layout such as ``Et*3|(tt|)*29,m|L``."""
    layout = layout.replace(",", "")
    for repeat in (r"\(([^)]+)\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        layout = re.sub(repeat, lambda match: match[1] * int(match[2]), layout[:10_000])
    return layout
