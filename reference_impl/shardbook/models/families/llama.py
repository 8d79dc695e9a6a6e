"""Llama, and the two families that differ from it in one setting each. Other tables borrow its rows."""

from collections.abc import Collection
from dataclasses import replace

from shardbook.models.table import Family, Field, Weight

LAYER, HF = "decoder.layers.{layer}.", "model.layers.{layer}."
QKV, PROJ = f"{LAYER}self_attention.linear_qkv.", f"{LAYER}self_attention.linear_proj."
FC1, FC2 = f"{LAYER}mlp.linear_fc1.", f"{LAYER}mlp.linear_fc2."
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "openai-geglu"}


def llama_fields(
    *,
    groups: int | None,
    positions: int,
    epsilon: float,
    theta: float,
    head: int | None = None,
    tied: bool = False,
    without: Collection[str] = (),
) -> list[Field]:
    """The fields of a Llama-like config. transformers has other defaults for each family."""
    fields = [
        Field("num_hidden_layers", "num_layers"),
        Field("hidden_size", "hidden_size"),
        Field("intermediate_size", "ffn_hidden_size"),
        Field("num_attention_heads", "num_attention_heads"),
        Field("head_dim", "kv_channels", head),
        Field("vocab_size", "vocab_size"),
        Field("hidden_act", "activation", "silu", values=_ACTIVATIONS),
        Field("rope_scaling", "rope_scaling"),
        Field("tie_word_embeddings", "share_embeddings_and_output_weights", tied),
        Field("initializer_range", "init_method_std", 0.02),
        Field("partial_rotary_factor", None, 1.0),
        Field("num_key_value_heads", "num_query_groups", groups),
        Field("max_position_embeddings", "max_position_embeddings", positions),
        Field("rms_norm_eps", "layernorm_epsilon", epsilon),
        Field("rope_theta", "rotary_base", theta),
    ]
    return [field for field in fields if field.name not in without]


def qkv(kind: str, only_if: str | None = None) -> Weight:
    return Weight(QKV + kind, tuple(f"{HF}self_attn.{each}_proj.{kind}" for each in "qkv"), only_if=only_if)


def gated_mlp(megatron: str = f"{LAYER}mlp.", hf: str = f"{HF}mlp.", kind: str = "weight") -> list[Weight]:
    return [
        Weight(f"{megatron}linear_fc1.{kind}", (f"{hf}gate_proj.{kind}", f"{hf}up_proj.{kind}")),
        Weight(f"{megatron}linear_fc2.{kind}", f"{hf}down_proj.{kind}"),
    ]


OUTSIDE_LAYERS = [
    Weight("embedding.word_embeddings.weight", "model.embed_tokens.weight"),
    Weight("decoder.final_layernorm.weight", "model.norm.weight"),
    Weight("output_layer.weight", "lm_head.weight"),
]
ATTENTION = [
    Weight(f"{QKV}layer_norm_weight", f"{HF}input_layernorm.weight"),
    qkv("weight"),
    Weight(f"{PROJ}weight", f"{HF}self_attn.o_proj.weight"),
]
ATTENTION_AND_NORMS = [*ATTENTION, Weight(f"{FC1}layer_norm_weight", f"{HF}post_attention_layernorm.weight")]
ATTENTION_BIASES = [
    qkv("bias", only_if="add_bias_linear"),
    Weight(f"{PROJ}bias", f"{HF}self_attn.o_proj.bias", only_if="add_bias_linear"),
]
QK_NORMS = [
    Weight(
        f"{LAYER}self_attention.{each}_layernorm.weight", f"{HF}self_attn.{each}_norm.weight", only_if="qk_layernorm"
    )
    for each in "qk"
]
_WITHOUT_BIASES = [*OUTSIDE_LAYERS, *ATTENTION_AND_NORMS, *gated_mlp()]

LLAMA = Family(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    fixed={"normalization": "RMSNorm", "position_embedding_type": "rope"},
    fields=[
        *llama_fields(groups=None, positions=2048, epsilon=1e-6, theta=1e4),
        Field("attention_bias", "add_bias_linear", False),
        Field("mlp_bias", "add_bias_linear", False),
    ],
    weights=[
        *_WITHOUT_BIASES,
        *ATTENTION_BIASES,
        *(replace(row, only_if="add_bias_linear") for row in gated_mlp(kind="bias")),
    ],
    buffers={r"rotary_emb\.inv_freq$": "RoPE frequencies, which the model computes"},
    token_ids=(1, 2, None),
)

MISTRAL = replace(
    LLAMA,
    name="Mistral",
    model_type="mistral",
    architecture="MistralForCausalLM",
    fixed={**LLAMA.fixed, "add_bias_linear": False},
    fields=[
        *llama_fields(groups=8, positions=131072, epsilon=1e-6, theta=1e4),
        Field("sliding_window", "sliding_window", 4096),
    ],
    weights=_WITHOUT_BIASES,
)

QWEN2 = replace(
    LLAMA,
    name="Qwen2",
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    fixed={**MISTRAL.fixed, "add_qkv_bias": True},
    fields=[
        *llama_fields(groups=32, positions=32768, epsilon=1e-6, theta=1e4),
        Field("use_sliding_window", None, False),
    ],
    weights=[*_WITHOUT_BIASES, qkv("bias")],
    harmless=("sliding_window", "max_window_layers", "layer_types"),  # they count only with use_sliding_window
    token_ids=(None, None, None),
)
