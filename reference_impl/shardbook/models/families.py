"""One table for each model family. To support another, add a table to `FAMILIES`."""

from dataclasses import replace

from shardbook.models.table import Family, Field, Weight
from shardbook.tensors import LazyTensor

_LAYER, _HF = "decoder.layers.{layer}.", "model.layers.{layer}."
_QKV, _PROJ = f"{_LAYER}self_attention.linear_qkv.", f"{_LAYER}self_attention.linear_proj."
_FC1, _FC2 = f"{_LAYER}mlp.linear_fc1.", f"{_LAYER}mlp.linear_fc2."

_LLAMA_FIXED = {"normalization": "RMSNorm", "position_embedding_type": "rope"}
_LLAMA_FIELDS = [
    Field("num_hidden_layers", "num_layers"),
    Field("hidden_size", "hidden_size"),
    Field("intermediate_size", "ffn_hidden_size"),
    Field("num_attention_heads", "num_attention_heads"),
    Field("head_dim", "kv_channels"),
    Field("vocab_size", "vocab_size"),
    Field("hidden_act", "activation", "silu", values={"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}),
    Field("rope_scaling", "rope_scaling"),
    Field("tie_word_embeddings", "share_embeddings_and_output_weights", False),
    Field("initializer_range", "init_method_std", 0.02),
    Field("partial_rotary_factor", None, 1.0),
]


def _llama_fields(*, groups: int | None, positions: int, epsilon: float, theta: float) -> list[Field]:
    """The fields of a Llama-like config. transformers has other defaults for each family."""
    return [
        *_LLAMA_FIELDS,
        Field("num_key_value_heads", "num_query_groups", groups),
        Field("max_position_embeddings", "max_position_embeddings", positions),
        Field("rms_norm_eps", "layernorm_epsilon", epsilon),
        Field("rope_theta", "rotary_base", theta),
    ]


def _qkv(kind: str, only_if: str | None = None) -> Weight:
    return Weight(_QKV + kind, tuple(f"{_HF}self_attn.{each}_proj.{kind}" for each in "qkv"), only_if=only_if)


_LLAMA_TRUNK = [
    Weight("embedding.word_embeddings.weight", "model.embed_tokens.weight"),
    Weight("decoder.final_layernorm.weight", "model.norm.weight"),
    Weight("output_layer.weight", "lm_head.weight"),
    Weight(f"{_QKV}layer_norm_weight", f"{_HF}input_layernorm.weight"),
    _qkv("weight"),
    Weight(f"{_PROJ}weight", f"{_HF}self_attn.o_proj.weight"),
    Weight(f"{_FC1}layer_norm_weight", f"{_HF}post_attention_layernorm.weight"),
]
_LLAMA_MLP = [
    Weight(f"{_FC1}weight", (f"{_HF}mlp.gate_proj.weight", f"{_HF}mlp.up_proj.weight")),
    Weight(f"{_FC2}weight", f"{_HF}mlp.down_proj.weight"),
]

LLAMA = Family(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    fixed=_LLAMA_FIXED,
    fields=[
        *_llama_fields(groups=None, positions=2048, epsilon=1e-6, theta=1e4),
        Field("attention_bias", "add_bias_linear", False),
        Field("mlp_bias", "add_bias_linear", False),
    ],
    weights=[
        *_LLAMA_TRUNK,
        *_LLAMA_MLP,
        _qkv("bias", only_if="add_bias_linear"),
        Weight(f"{_PROJ}bias", f"{_HF}self_attn.o_proj.bias", only_if="add_bias_linear"),
        Weight(f"{_FC1}bias", (f"{_HF}mlp.gate_proj.bias", f"{_HF}mlp.up_proj.bias"), only_if="add_bias_linear"),
        Weight(f"{_FC2}bias", f"{_HF}mlp.down_proj.bias", only_if="add_bias_linear"),
    ],
    buffers={r"rotary_emb\.inv_freq$": "RoPE frequencies, which the model computes"},
)

MISTRAL = replace(
    LLAMA,
    name="Mistral",
    model_type="mistral",
    architecture="MistralForCausalLM",
    fixed={**_LLAMA_FIXED, "add_bias_linear": False},
    fields=[
        *_llama_fields(groups=8, positions=131072, epsilon=1e-6, theta=1e4),
        Field("sliding_window", "sliding_window", 4096),
    ],
    weights=[*_LLAMA_TRUNK, *_LLAMA_MLP],
)

QWEN2 = replace(
    LLAMA,
    name="Qwen2",
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    fixed={**_LLAMA_FIXED, "add_bias_linear": False, "add_qkv_bias": True},
    fields=[
        *_llama_fields(groups=32, positions=32768, epsilon=1e-6, theta=1e4),
        Field("use_sliding_window", None, False),
    ],
    weights=[*_LLAMA_TRUNK, *_LLAMA_MLP, _qkv("bias")],
)

_EXPERT, _HF_EXPERT = _LAYER + "mlp.experts.local_experts.{expert}.", _HF + "block_sparse_moe.experts.{expert}."


def _separate_experts(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """transformers 5 holds a layer's experts in two stacked tensors, and takes them apart as it saves."""
    stacks = {"experts.gate_up_proj": ("w1", "w3"), "experts.down_proj": ("w2",)}
    saved = {}
    for name, tensor in tensors.items():
        layer, _, inner = name.partition(".mlp.")
        if inner in stacks and tensor.ndim == 3 and tensor.numel:
            for expert in range(tensor.shape[0]):
                for part, weight in zip(
                    stacks[inner], tensor.select(0, expert).split(0, len(stacks[inner])), strict=True
                ):
                    saved[f"{layer}.block_sparse_moe.experts.{expert}.{part}.weight"] = weight
        else:
            saved[f"{layer}.block_sparse_moe.{inner}" if inner == "gate.weight" else name] = tensor
    return saved


MIXTRAL = replace(
    MISTRAL,
    name="Mixtral",
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    fields=[
        *_llama_fields(groups=8, positions=131072, epsilon=1e-5, theta=1e6),
        Field("sliding_window", "sliding_window"),
        Field("num_local_experts", "num_moe_experts", 8),
        Field("num_experts_per_tok", "moe_router_topk", 2),
    ],
    weights=[
        *_LLAMA_TRUNK,
        Weight(f"{_LAYER}mlp.router.weight", f"{_HF}block_sparse_moe.gate.weight"),
        Weight(f"{_EXPERT}linear_fc1.weight", (f"{_HF_EXPERT}w1.weight", f"{_HF_EXPERT}w3.weight")),
        Weight(f"{_EXPERT}linear_fc2.weight", f"{_HF_EXPERT}w2.weight"),
    ],
    as_saved=_separate_experts,
)

_BLOCK = "transformer.h.{layer}."
_GPT2_ACTIVATIONS = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "openai-gelu") | {"gelu": "gelu"}

GPT2 = Family(
    name="GPT-2",
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    fixed={},
    fields=[
        Field("n_layer", "num_layers", 12),
        Field("n_embd", "hidden_size", 768),
        Field("n_inner", "ffn_hidden_size"),
        Field("n_head", "num_attention_heads", 12),
        Field("n_positions", "max_position_embeddings", 1024),
        Field("vocab_size", "vocab_size", 50257),
        Field("activation_function", "activation", "gelu_new", values=_GPT2_ACTIVATIONS),
        Field("layer_norm_epsilon", "layernorm_epsilon", 1e-5),
        Field("tie_word_embeddings", "share_embeddings_and_output_weights", True),
        Field("initializer_range", "init_method_std", 0.02),
        Field("scale_attn_weights", None, True),
        Field("scale_attn_by_inverse_layer_idx", None, False),
        Field("add_cross_attention", None, False),
    ],
    weights=[
        Weight("embedding.word_embeddings.weight", "transformer.wte.weight"),
        Weight("embedding.position_embeddings.weight", "transformer.wpe.weight"),
        Weight("output_layer.weight", "lm_head.weight"),
        *(
            row
            for kind in ("weight", "bias")
            for row in (
                Weight(f"decoder.final_layernorm.{kind}", f"transformer.ln_f.{kind}"),
                Weight(f"{_QKV}layer_norm_{kind}", f"{_BLOCK}ln_1.{kind}"),
                Weight(_QKV + kind, f"{_BLOCK}attn.c_attn.{kind}", transposed=kind == "weight"),
                Weight(_PROJ + kind, f"{_BLOCK}attn.c_proj.{kind}", transposed=kind == "weight"),
                Weight(f"{_FC1}layer_norm_{kind}", f"{_BLOCK}ln_2.{kind}"),
                Weight(_FC1 + kind, f"{_BLOCK}mlp.c_fc.{kind}", transposed=kind == "weight"),
                Weight(_FC2 + kind, f"{_BLOCK}mlp.c_proj.{kind}", transposed=kind == "weight"),
            )
        ),
    ],
    buffers={r"\.attn\.(masked_)?bias$": "the causal mask, which the model computes"},
)

#: The families that can be converted. A Megatron model takes the first that can express its settings.
FAMILIES = [LLAMA, MISTRAL, QWEN2, MIXTRAL, GPT2]
