"""Nemotron-3, Nemotron-4 and Minitron: squared ReLU, partial RoPE, and LayerNorm that stores each gain minus one."""

from dataclasses import replace

from shardbook.models.families.gpt2 import GELUS
from shardbook.models.families.llama import LLAMA, llama_fields
from shardbook.models.families.starcoder2 import weights_with_layer_norm
from shardbook.models.settings import ZERO_CENTRED
from shardbook.models.table import Field

NEMOTRON = replace(
    LLAMA,
    name="Nemotron",
    model_type="nemotron",
    architecture="NemotronForCausalLM",
    fixed={"position_embedding_type": "rope", ZERO_CENTRED: True},
    fields=[
        *llama_fields(groups=None, positions=4096, epsilon=1e-5, theta=1e4, without=["rms_norm_eps"]),
        Field("hidden_act", "activation", "relu2", values={"relu2": "squared-relu", **GELUS}),
        Field("norm_eps", "layernorm_epsilon", 1e-5),
        Field("partial_rotary_factor", "rotary_percent", 0.5),
        Field("rope_scaling", None),  # transformers 4 ignores it
        Field("attention_bias", "add_bias_linear", False),
        Field("mlp_bias", "add_bias_linear", False),
    ],
    weights=weights_with_layer_norm("up_proj", "down_proj"),
    harmless=("kv_channels", "nemo_version", "rope_percent"),
    token_ids=(2, 3, None),
)
