"""Between torchtitan's weights for Llama 3 and Qwen3, and Hugging Face's."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from shardbook.checkpoint import Checkpoint
from shardbook.errors import CheckpointError, some
from shardbook.models.families.llama import LLAMA
from shardbook.models.families.qwen3 import QWEN3
from shardbook.models.hf_config import find_family, settings_of
from shardbook.models.hf_names import WRAPPERS, the_model
from shardbook.models.keys import Tensors
from shardbook.models.ledger import Ledger
from shardbook.models.parts import BY_KV_GROUP, key_rows, qkv_rows, query_rows
from shardbook.models.settings import Settings
from shardbook.models.table import Family
from shardbook.models.weights import require_shape
from shardbook.tensors import LazyTensor, stack

EMBEDDING, HEAD = "tok_embeddings.weight", "lm_head.weight"
_Q, _K, _V = (f"self_attn.{each}_proj" for each in "qkv")
_GATE, _UP = "mlp.gate_proj", "mlp.up_proj"
_FUSED_QKV, _FUSED_MLP = "attention.qkv_linear.wqkv", "feed_forward.w13"
#: Each module of torchtitan 0.4, and the modules of transformers that it holds.
_MODULES = {
    "tok_embeddings": ("model.embed_tokens",),
    "attention_norm": ("input_layernorm",),
    _FUSED_QKV: (_Q, _K, _V),
    "attention.q_norm": ("self_attn.q_norm",),
    "attention.k_norm": ("self_attn.k_norm",),
    "attention.wo": ("self_attn.o_proj",),
    "ffn_norm": ("post_attention_layernorm",),
    _FUSED_MLP: (_GATE, _UP),
    "feed_forward.w2": ("mlp.down_proj",),
    "norm": ("model.norm",),
    "lm_head": ("lm_head",),
}
#: Earlier versions fuse nothing. These are only read.
_EARLIER = {
    **{f"attention.{inner}w{each}": (f"self_attn.{each}_proj",) for each in "qkv" for inner in ("", "qkv_linear.")},
    "feed_forward.w1": (_GATE,),
    "feed_forward.w3": (_UP,),
    "output": ("lm_head",),
}
_NAME = re.compile(r"(layers\.\d+\.|)(.+)\.weight")
_HF_NAME = re.compile(r"(?:model\.(layers\.\d+\.))?(.+)\.weight")


def model_prefixes(names: Collection[str]) -> list[str]:
    """What stands in front of each copy of a model that has torchtitan's names."""
    prefixes = [name.removesuffix(EMBEDDING) for name in names if f".{name}".endswith(f".{EMBEDDING}")]
    return prefixes if prefixes and any(name.endswith(".ffn_norm.weight") for name in names) else []


def are_current(names: Collection[str]) -> bool:
    """Whether these are the names that torchtitan loads today."""
    return EMBEDDING in names and f"layers.0.{_FUSED_QKV}.weight" in names


def _require_known(family: Family) -> None:
    if family.model_type not in (LLAMA.model_type, QWEN3.model_type):
        raise CheckpointError(f"Of torchtitan's models, only Llama 3 and the dense Qwen3 are known, not {family.name}.")


def _reordered(rows: LazyTensor, head_rows: int, into_pairs: bool) -> LazyTensor:
    """RoPE turns channels in pairs: neighbours in torchtitan's Llama, and half a head apart in transformers."""
    grid = (2, head_rows // 2) if into_pairs else (head_rows // 2, 2)
    return rows.reshape((rows.shape[0] // head_rows, *grid, rows.shape[1])).permute(0, 2, 1, 3).reshape(rows.shape)


def _parts(name: str, module: str, tensor: LazyTensor, settings: Settings) -> list[LazyTensor]:
    if module == _FUSED_QKV:
        require_shape(name, tensor, (qkv_rows(settings), settings["hidden_size"]))
        return BY_KV_GROUP.separate(tensor, settings)
    if module == _FUSED_MLP:
        require_shape(name, tensor, (2, settings["ffn_hidden_size"], settings["hidden_size"]))
        return [tensor.select(0, 0), tensor.select(0, 1)]
    return [tensor]


def _hf_weights(name: str, tensor: LazyTensor, family: Family, settings: Settings) -> Iterator[tuple[str, LazyTensor]]:
    match = _NAME.fullmatch(name)
    if not match or not (modules := (_MODULES | _EARLIER).get(match[2])):
        # Inside a layer, a name that is not known must reach the check against the config, which refuses it.
        yield "model." * name.startswith("layers.") + name, tensor
        return
    for module, part in zip(modules, _parts(name, match[2], tensor, settings), strict=True):
        if module in (_Q, _K) and family.model_type == LLAMA.model_type:
            require_shape(name, part, ((query_rows if module == _Q else key_rows)(settings), settings["hidden_size"]))
            part = _reordered(part, settings["kv_channels"], into_pairs=False)
        yield f"{match[1] and 'model.'}{match[1]}{module}.weight", part


def as_hf(source: Checkpoint, ledger: Ledger) -> Checkpoint:
    """`source` under Hugging Face's names, if it has torchtitan's. It must have its config, and no optimizer state."""
    prefixes, family = model_prefixes(source.tensors), find_family(source.config)
    if not prefixes or family is None:  # some models with no table have such names in transformers too
        return source
    _require_known(family)
    prefix, settings, tensors = the_model(prefixes), settings_of(source.config), Tensors()
    own = ("layers", *(module for module in _MODULES | _EARLIER if "." not in module))
    for name, tensor in source.tensors.items():
        inner = WRAPPERS.sub("", name.removeprefix(prefix))
        if not name.startswith(prefix) or inner.partition(".")[0] not in own:
            ledger.drop([name], "tensors that torchtitan saved beside the model")
            continue
        for hf_name, part in _hf_weights(inner, tensor, family, settings):
            if tensors.setdefault(hf_name, part) is not part:
                raise CheckpointError(f"{source.location} holds {hf_name} twice, once as {name}.")
    ledger.note(
        "torchtitan's names were translated. Its files hold no settings, so the number of heads, RoPE's base and "
        "scaling, and the norms' epsilon are the config's: they must be those of the run."
    )
    return replace(source, tensors=tensors)


def from_hf(tensors: Mapping[str, LazyTensor], family: Family, settings: Settings) -> Tensors:
    """torchtitan's weights, from Hugging Face's under exactly the names of the table."""
    _require_known(family)
    if settings["activation"] != "swiglu":
        raise CheckpointError(f"torchtitan's {family.name} uses SwiGLU, and this model {settings['activation']}.")
    left, result = dict(tensors), Tensors()
    left.setdefault(HEAD, left["model.embed_tokens.weight"])  # its state dict lists a tied head
    by_first = {modules[0]: module for module, modules in _MODULES.items()}
    for match in filter(None, map(_HF_NAME.fullmatch, list(left))):
        if module := by_first.get(match[2]):
            name = f"{match[1] or ''}{module}.weight"
            parts = [left.pop(match[0].replace(match[2], each)) for each in _MODULES[module]]
            if module == _FUSED_QKV and family.model_type == LLAMA.model_type:
                parts[:2] = (_reordered(part, settings["kv_channels"], into_pairs=True) for part in parts[:2])
            if module == _FUSED_QKV:
                result[name] = BY_KV_GROUP.interleave(parts, settings, name)
            else:
                result[name] = stack(parts, 0, name) if module == _FUSED_MLP else parts[0]
    if left:
        raise CheckpointError(f"torchtitan's {family.name} has no place for {some(left)}.")
    return result
