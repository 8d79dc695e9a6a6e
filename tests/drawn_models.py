"""For each family, configs drawn at random from what transformers can build, whether Megatron can or not."""

import random

import torch

from tiny_models import DEEPSEEK_SIZES, eager_logits, save_model

YES_NO = [False, True]
IDS = torch.arange(3, 27)[None]
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_SCALINGS = [None, None, {"rope_type": "linear", "factor": 2.0}, _YARN]
_SIZES = {
    "vocab_size": [50, 64],
    "hidden_size": [32, 64],
    "num_hidden_layers": [2, 3, 4],
    "num_attention_heads": [4, 8],
    "tie_word_embeddings": YES_NO,
}
_ROPE = _SIZES | {"rope_theta": [100.0, 1e4, 5e5], "rope_scaling": _SCALINGS}
_LLAMA = _ROPE | {"intermediate_size": [16, 24], "num_key_value_heads": [1, 2, 4], "head_dim": [4, 8, 16]}
_LLAMA |= {"rms_norm_eps": [1e-6, 1e-2]}
_WINDOW = {"sliding_window": [None, 5]}
_RARELY = [False, False, False, True]
_EXPERTS = {"num_experts": [4, 6], "num_experts_per_tok": [1, 2, 3], "norm_topk_prob": YES_NO}
_QWEN_MOE = _LLAMA | _EXPERTS | {"moe_intermediate_size": [8], "decoder_sparse_step": [1, 1, 2]}
_QWEN_MOE |= {"mlp_only_layers": [[], [], [0]]}
_SIGMOID = {"n_routed_experts": [4, 8], "num_experts_per_tok": [2], "moe_intermediate_size": [8]}
_SIGMOID |= {"n_group": [1, 2], "topk_group": [1], "n_shared_experts": [1, 2], "first_k_dense_replace": [0, 1]}
_SIGMOID |= {"routed_scaling_factor": [1.0, 2.5], "norm_topk_prob": [True, True, True, False]}
_GEMMA = _LLAMA | {"sliding_window": [5], "query_pre_attn_scalar": [4, 7]}
_GPT2 = {"vocab_size": [50], "n_embd": [16, 32], "n_layer": [2, 3], "n_head": [2, 4], "n_inner": [None, 24]}
_GPT2 |= {"activation_function": ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"], "tie_word_embeddings": YES_NO}


def _without(choices, *names):
    return {name: each for name, each in choices.items() if name not in names}


CHOICES = {
    "llama": _LLAMA
    | {"attention_bias": _RARELY, "mlp_bias": _RARELY, "hidden_act": ["silu", "gelu"]}
    | {"rope_scaling": [*_SCALINGS, {"rope_type": "llama3", **_LLAMA3}]},
    "mistral": _LLAMA | _WINDOW,
    "qwen2": _LLAMA | {"use_sliding_window": _RARELY},
    "mixtral": _LLAMA | _WINDOW | {"num_local_experts": [2, 4], "num_experts_per_tok": [1, 2]},
    "gpt2": _GPT2,
    "qwen3": _LLAMA | {"attention_bias": _RARELY},
    "qwen3_moe": _QWEN_MOE,
    "qwen2_moe": _without(_QWEN_MOE, "head_dim") | {"shared_expert_intermediate_size": [12, 20], "qkv_bias": YES_NO},
    "deepseek_v3": _ROPE
    | {name: [size] for name, size in DEEPSEEK_SIZES.items()}
    | _SIGMOID
    | {"num_attention_heads": [8], "q_lora_rank": [None, 12]},
    "glm4_moe": _LLAMA
    | _SIGMOID
    | {"attention_bias": YES_NO, "use_qk_norm": YES_NO, "partial_rotary_factor": [0.5, 1.0]},
    "gpt_oss": _LLAMA
    | {"num_local_experts": [2, 4], "num_experts_per_tok": [1, 2], "sliding_window": [5], "attention_bias": [True]}
    | {"rope_scaling": [_YARN, _YARN | {"truncate": False}]},
    "olmoe": _without(_LLAMA, "head_dim")
    | _EXPERTS
    | {"num_attention_heads": [4], "num_key_value_heads": [4, 4, 4, 2]},
    "gemma": _LLAMA | {"hidden_act": ["gelu", "gelu_pytorch_tanh"]},
    "gemma2": _GEMMA | {"attn_logit_softcapping": [None, 2.0], "final_logit_softcapping": [None, 3.0]},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": [2, 3, 6], "rope_local_base_freq": [50.0, 1e4]},
    "starcoder2": _without(_LLAMA, "rms_norm_eps") | _WINDOW | {"use_bias": YES_NO, "norm_epsilon": [1e-5, 1e-2]},
    "nemotron": _without(_LLAMA, "rms_norm_eps", "rope_scaling")
    | {"attention_bias": _RARELY, "mlp_bias": _RARELY, "partial_rotary_factor": [0.5, 1.0], "norm_eps": [1e-5, 1e-2]},
    "gpt_bigcode": _GPT2 | {"multi_query": YES_NO},
    "falcon": _ROPE
    | {"new_decoder_architecture": YES_NO, "multi_query": YES_NO, "bias": _RARELY, "ffn_hidden_size": [None, 24]}
    | {
        "num_attention_heads": [4],
        "num_kv_heads": [4, 2],
        "num_ln_in_parallel_attn": [None, 1],
        "intermediate_size": [None],
    },
    "glm": _LLAMA | {"attention_bias": YES_NO, "partial_rotary_factor": [0.5, 1.0]},
    "phi3": _without(_LLAMA, "rope_scaling") | _WINDOW | {"partial_rotary_factor": [0.5, 1.0]},
}


_FOUR = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LONG = {"max_position_embeddings": 65536}
#: One model for each thing that a trainer has to be told: a model_type, a variant after a dash, and its fields.
TRAINABLE = {
    "llama-3": _LONG | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3}, "rms_norm_eps": 0.01},
    "llama-linear": {
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        "mlp_bias": True,
        "attention_bias": True,
    },
    "mistral": {"sliding_window": 8},
    "qwen3": {"head_dim": 6, "tie_word_embeddings": True},
    "qwen3-yarn": {"head_dim": 8, "rope_parameters": _YARN | {"rope_theta": 1e4}},
    "qwen3_moe": _FOUR | {"num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": _FOUR | {"num_experts": 4, "shared_expert_intermediate_size": 12, "mlp_only_layers": [1]},
    "deepseek_v3": DEEPSEEK_SIZES
    | _LONG
    | {
        "rope_parameters": _YARN
        | {
            "rope_theta": 1e4,
            "factor": 16.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        }
    },
    "glm4_moe": _FOUR | {"n_routed_experts": 4, "head_dim": 8, "attention_bias": True, "routed_scaling_factor": 2.5},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 8,
        "sliding_window": 8,
        "max_position_embeddings": 131072,
    },
    "gpt2": {"activation_function": "gelu_new"},
    "gpt_bigcode": {"activation_function": "gelu"},
    "nemotron": {"norm_eps": 0.01},
    "glm": {"head_dim": 8, "pad_token_id": 0},
}


def draw_model(folder, model_type, seed):
    generator = random.Random(f"{model_type} {seed}")
    fields = {name: generator.choice(each) for name, each in CHOICES[model_type].items()}
    if model_type == "falcon" and not fields["new_decoder_architecture"]:
        fields["num_kv_heads"] = 4  # transformers fails on any other
    if fields.get("rope_scaling"):
        fields["rope_scaling"] = dict(fields["rope_scaling"])  # transformers changes it
    return save_model(folder, model_type, pad_token_id=None, **fields)


def logits_of(folder):
    return eager_logits(folder, IDS)
