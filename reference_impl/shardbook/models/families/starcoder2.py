"""StarCoder2: Llama's names, with LayerNorm, biases, and an MLP that has no gate."""

from dataclasses import replace

from shardbook.models.families.gpt2 import GELUS
from shardbook.models.families.llama import (
    ATTENTION_AND_NORMS,
    ATTENTION_BIASES,
    FC1,
    FC2,
    HF,
    LLAMA,
    OUTSIDE_LAYERS,
    QKV,
    llama_fields,
)
from shardbook.models.table import Field, Weight


def weights_with_layer_norm(fc1: str, fc2: str) -> list[Weight]:
    """All the rows, for an MLP whose two layers have these names."""
    return [
        *OUTSIDE_LAYERS,
        *ATTENTION_AND_NORMS,
        *ATTENTION_BIASES,
        Weight("decoder.final_layernorm.bias", "model.norm.bias"),
        Weight(f"{QKV}layer_norm_bias", f"{HF}input_layernorm.bias"),
        Weight(f"{FC1}layer_norm_bias", f"{HF}post_attention_layernorm.bias"),
        Weight(f"{FC1}weight", f"{HF}mlp.{fc1}.weight"),
        Weight(f"{FC2}weight", f"{HF}mlp.{fc2}.weight"),
        Weight(f"{FC1}bias", f"{HF}mlp.{fc1}.bias", only_if="add_bias_linear"),
        Weight(f"{FC2}bias", f"{HF}mlp.{fc2}.bias", only_if="add_bias_linear"),
    ]


STARCODER2 = replace(
    LLAMA,
    name="StarCoder2",
    model_type="starcoder2",
    architecture="Starcoder2ForCausalLM",
    fixed={"position_embedding_type": "rope"},
    fields=[
        *llama_fields(groups=2, positions=4096, epsilon=1e-5, theta=1e4, tied=True, without=["rms_norm_eps"]),
        Field("hidden_act", "activation", "gelu_pytorch_tanh", values={"gelu_pytorch_tanh": "openai-gelu", **GELUS}),
        Field("norm_epsilon", "layernorm_epsilon", 1e-5),
        Field("use_bias", "add_bias_linear", True),
        Field("sliding_window", "sliding_window"),
    ],
    weights=weights_with_layer_norm("c_fc", "c_proj"),
    harmless=(
        *("embedding_dropout", "residual_dropout", "mlp_type", "norm_type"),
        # The published configs keep these from StarCoder, and transformers does not read them.
        *("activation_function", "attention_softmax_in_fp32", "layer_norm_epsilon", "multi_query"),
        *("attn_pdrop", "embd_pdrop", "resid_pdrop", "scale_attention_softmax_in_fp32", "scale_attn_weights"),
    ),
    token_ids=(50256, 50256, None),
)
