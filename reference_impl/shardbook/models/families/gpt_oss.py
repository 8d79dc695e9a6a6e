"""GPT-OSS: biases everywhere, attention sinks, and experts that Hugging Face stores stacked and transposed."""

from collections.abc import Iterator
from dataclasses import replace

from shardbook.models.families.experts import EXPERT
from shardbook.models.families.llama import (
    ATTENTION_AND_NORMS,
    ATTENTION_BIASES,
    HF,
    LAYER,
    LLAMA,
    OUTSIDE_LAYERS,
    llama_fields,
)
from shardbook.models.families.windows import window_fields
from shardbook.models.settings import Settings
from shardbook.models.table import Field, Weight

_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}


def _refusals(settings: Settings) -> Iterator[str]:
    if not settings["rope_scaling"]:
        yield "rope_scaling=None (transformers 5 would take that for YaRN)"
    if not settings["sliding_window"]:
        yield "sliding_window=None (transformers needs one)"


GPT_OSS = replace(
    LLAMA,
    name="GPT-OSS",
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    fixed={
        **LLAMA.fixed,
        "activation": "quick-geglu",
        "activation_func_clamp_value": 7.0,
        "glu_linear_offset": 1.0,
        "softmax_type": "learnable",
    },
    fields=[
        *llama_fields(groups=8, positions=131072, epsilon=1e-5, theta=1.5e5, head=64, without=["hidden_act"]),
        *window_fields(window=128),
        Field("rope_scaling", "rope_scaling", _YARN | {"original_max_position_embeddings": 4096}),
        Field("num_local_experts", "num_moe_experts", 128),
        Field("num_experts_per_tok", "moe_router_topk", 4),
        Field("attention_bias", None, True),
        # transformers 4 ignores these two.
        Field("swiglu_limit", None, 7.0),
        Field("swiglu_alpha", None, 1.702),
    ],
    weights=[
        *OUTSIDE_LAYERS,
        *ATTENTION_AND_NORMS,
        *ATTENTION_BIASES,
        Weight(f"{LAYER}self_attention.core_attention.softmax_offset", f"{HF}self_attn.sinks"),
        Weight(f"{LAYER}mlp.router.weight", f"{HF}mlp.router.weight"),
        Weight(f"{LAYER}mlp.router.bias", f"{HF}mlp.router.bias"),
        Weight(f"{EXPERT}linear_fc1.weight", HF + "mlp.experts.gate_up_proj[{expert}]", True, alternating=True),
        Weight(f"{EXPERT}linear_fc1.bias", HF + "mlp.experts.gate_up_proj_bias[{expert}]", alternating=True),
        Weight(f"{EXPERT}linear_fc2.weight", HF + "mlp.experts.down_proj[{expert}]", True),
        Weight(f"{EXPERT}linear_fc2.bias", HF + "mlp.experts.down_proj_bias[{expert}]"),
    ],
    built_by=r"nemo\.collections\.llm\.gpt\.model\.gpt_oss\.GPTOSS(Config\w*|Model)"
    r"|megatron\.bridge\.models\.gpt_oss\.gpt_oss_provider\.GPTOSSProvider\w*",
    harmless=("hidden_act", "experts_per_token", "initial_context_length"),
    token_ids=(None, None, None),
    refusals=_refusals,
)
