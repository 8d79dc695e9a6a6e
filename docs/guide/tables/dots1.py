from dataclasses import replace

from shardbook.models import Field, Weight, family

qwen3, glm = family("qwen3"), family("glm4_moe")
MLP, HF_MLP = "decoder.layers.{layer}.mlp.", "model.layers.{layer}.mlp."


def with_experts(settings):
    """The numbers of the layers that have experts."""
    return [
        layer for layer, has_experts in enumerate(settings["moe_layer_freq"]) if has_experts
    ]


def dense(settings):
    """The numbers of the layers that have an ordinary MLP."""
    return [
        layer
        for layer, has_experts in enumerate(settings["moe_layer_freq"])
        if not has_experts
    ]


def gated_mlp(megatron, hf, **options):
    """The two rows of an MLP, given the prefix of its names on each side."""
    gate_and_up = hf + "gate_proj.weight", hf + "up_proj.weight"
    return [
        Weight(megatron + "linear_fc1.weight", gate_and_up, **options),
        Weight(megatron + "linear_fc2.weight", hf + "down_proj.weight", **options),
    ]


WEIGHTS = [
    # Everything but the MLP is as in Qwen3.
    *(row for row in qwen3.weights if ".mlp." not in row.hf_names[0]),
    *gated_mlp(MLP, HF_MLP, layers=dense),
    *gated_mlp(
        MLP + "experts.local_experts.{expert}.",
        HF_MLP + "experts.{expert}.",
        layers=with_experts,
    ),
    *gated_mlp(MLP + "shared_experts.", HF_MLP + "shared_experts.", layers=with_experts),
    Weight(MLP + "router.weight", HF_MLP + "gate.weight", layers=with_experts),
    Weight(
        MLP + "router.expert_bias",
        HF_MLP + "gate.e_score_correction_bias",
        layers=with_experts,
        float32=True,  # --dtype does not lower this weight's precision
    ),
]
NOT_IN_DOTS1 = ("use_qk_norm", "partial_rotary_factor", "num_nextn_predict_layers")

DOTS1 = replace(
    glm,  # start from GLM-4.5, for its router's settings, fields and refusals
    name="dots.llm1",
    model_type="dots1",
    architecture="Dots1ForCausalLM",
    fixed={**glm.fixed, "qk_layernorm": True},
    fields=[
        *(field for field in glm.fields if field.name not in NOT_IN_DOTS1),
        Field("rms_norm_eps", "layernorm_epsilon", default=1e-6),
        Field("attention_bias", None, default=False),
        Field("sliding_window", "sliding_window", default=4096, values={None: None}),
        Field(
            "norm_topk_prob",
            "moe_router_score_function",
            default=False,
            values={True: "sigmoid"},
        ),
    ],
    weights=WEIGHTS,
    harmless=["max_window_layers", "layer_types"],
)
