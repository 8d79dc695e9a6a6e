"""DeepSeek-V3: latent attention, dense layers and then experts, a shared expert, and multi-token prediction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardbook.models.families.experts import DENSE_MLP, ROUTED_EXPERTS, separate_experts, shared_expert
from shardbook.models.families.llama import HF, LAYER, LLAMA, MISTRAL, OUTSIDE_LAYERS, llama_fields
from shardbook.models.parts import HIDDEN
from shardbook.models.settings import YARN, Settings, dense_layers, every_layer, expert_layers, prediction_layers, whole
from shardbook.models.table import Config, Family, Field, Weight

_MTP = "mtp.layers.{mtp}."


def _query_rows(settings: Settings) -> int:
    return int(settings["num_attention_heads"] * (settings["qk_head_dim"] + settings["qk_pos_emb_head_dim"]))


def _latent_rows(settings: Settings) -> int:
    return int(settings["kv_lora_rank"] + settings["qk_pos_emb_head_dim"])


def _key_value_rows(settings: Settings) -> int:
    return int(settings["num_attention_heads"] * (settings["qk_head_dim"] + settings["v_head_dim"]))


def _attention(megatron: str, hf: str, **facts: Any) -> Weight:
    return Weight(f"{LAYER}self_attention.{megatron}.weight", f"{HF}self_attn.{hf}.weight", **facts)


_Q, _KV, _SHARED = "q_lora_rank", "kv_lora_rank", "moe_shared_expert_intermediate_size"
_ATTENTION_AND_NORMS = [
    Weight(f"{LAYER}input_layernorm.weight", f"{HF}input_layernorm.weight"),
    _attention("linear_q_proj", "q_proj", shape=(_query_rows, HIDDEN), split=0, only_if=lambda each: not each[_Q]),
    _attention("linear_q_down_proj", "q_a_proj", shape=(_Q, HIDDEN), only_if=_Q),
    _attention("q_layernorm", "q_a_layernorm", shape=(_Q,), only_if=_Q),
    _attention("linear_q_up_proj", "q_b_proj", shape=(_query_rows, _Q), split=0, only_if=_Q),
    _attention("linear_kv_down_proj", "kv_a_proj_with_mqa", shape=(_latent_rows, HIDDEN)),
    _attention("kv_layernorm", "kv_a_layernorm", shape=(_KV,)),
    _attention("linear_kv_up_proj", "kv_b_proj", shape=(_key_value_rows, _KV), split=0),
    _attention("linear_proj", "o_proj"),
    Weight(f"{LAYER}pre_mlp_layernorm.weight", f"{HF}post_attention_layernorm.weight"),
]
_EXPERTS = [
    *ROUTED_EXPERTS,
    Weight(
        f"{LAYER}mlp.router.expert_bias", f"{HF}mlp.gate.e_score_correction_bias", layers=expert_layers, float32=True
    ),
    *shared_expert("shared_experts"),
]


def weights_around(attention_and_norms: list[Weight]) -> list[Weight]:
    """All the rows of a model that differs from DeepSeek-V3 only in its attention."""
    prediction = [
        Weight(f"{_MTP}enorm.weight", f"{HF}enorm.weight", shape=(HIDDEN,)),
        Weight(f"{_MTP}hnorm.weight", f"{HF}hnorm.weight", shape=(HIDDEN,)),
        Weight(f"{_MTP}eh_proj.weight", f"{HF}eh_proj.weight", shape=(HIDDEN, lambda each: 2 * each[HIDDEN]), split=0),
        Weight(f"{_MTP}final_layernorm.weight", f"{HF}shared_head.norm.weight"),
        *(
            replace(row, megatron=row.megatron.replace(LAYER, f"{_MTP}transformer_layer."))
            for row in (*attention_and_norms, *_EXPERTS)
        ),
    ]
    decoder = [*OUTSIDE_LAYERS, *attention_and_norms, *DENSE_MLP, *_EXPERTS]
    return [*decoder, *(replace(row, layers=prediction_layers) for row in prediction)]


def _dense_first(config: Config, settings: Settings) -> list[int]:
    count = config["first_k_dense_replace"] and whole("first_k_dense_replace", config["first_k_dense_replace"])
    return [int(layer >= (count or 0)) for layer in every_layer(settings)]


def _shared_width(config: Config, settings: Settings) -> int | None:
    count = config["n_shared_experts"]
    return count and whole("n_shared_experts", count) * (settings["moe_ffn_hidden_size"] or 0)


def expert_fields(*, experts: int, width: int, dense: int, groups: tuple[int, int], factor: float) -> list[Field]:
    """The fields for experts that a sigmoid router chooses, with the defaults of one family."""

    def or_else(name: str, setting: str, default: float, absent: float) -> Field:
        return Field(name, setting, default, write=lambda settings: settings[setting] or absent)

    return [
        Field("n_routed_experts", "num_moe_experts", experts),
        Field("num_experts_per_tok", "moe_router_topk", 8),
        Field("moe_intermediate_size", "moe_ffn_hidden_size", width),
        Field(
            "first_k_dense_replace", "moe_layer_freq", dense, read=_dense_first, write=lambda s: len(dense_layers(s))
        ),
        Field(
            "n_shared_experts",
            _SHARED,
            1,
            read=_shared_width,
            write=lambda s: (s[_SHARED] or 0) // (s["moe_ffn_hidden_size"] or 1),
        ),
        or_else("n_group", "moe_router_num_groups", groups[0], 1),
        or_else("topk_group", "moe_router_group_topk", groups[1], 1),
        or_else("routed_scaling_factor", "moe_router_topk_scaling_factor", factor, 1.0),
        or_else("num_nextn_predict_layers", "mtp_num_layers", 0, 0),
        Field("norm_topk_prob", None, True),
    ]


def routing_refusals(settings: Settings) -> Iterator[str]:
    chosen, groups = settings["moe_router_topk"], settings["moe_router_group_topk"]
    if groups and chosen // groups != 2:
        yield (
            f"moe_router_topk={chosen} with moe_router_group_topk={groups} (Megatron then ranks a group by its best "
            f"{chosen // groups} experts, and transformers always by its best two)"
        )
    if chosen == 1:
        yield "moe_router_topk=1 (transformers scales the one expert's weight to 1, and Megatron does not)"


def _refusals(settings: Settings) -> Iterator[str]:
    yield from routing_refusals(settings)
    scaling = settings["rope_scaling"] or {}
    scales = scaling.get("mscale", 1), scaling.get("mscale_all_dim", 0)
    is_yarn = scaling.get("rope_type") == "yarn" and scaling.keys() <= {"rope_type", "factor", *YARN}
    if scaling and not (is_yarn and (all(scales) or scales == (1, 0))):
        yield f"rope_scaling={scaling} (Megatron and transformers agree only on plain YaRN, with both or no mscales)"


def _remarks(settings: Settings) -> Iterator[str]:
    if settings["layernorm_epsilon"] != 1e-6:
        yield (
            f"The norms of the attention's latents have the epsilon {settings['layernorm_epsilon']} in Megatron and "
            "always 1e-06 in transformers, so the logits will differ slightly."
        )


DEEPSEEK_V3 = Family(
    name="DeepSeek-V3",
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    fixed={**MISTRAL.fixed, "multi_latent_attention": True, "qk_layernorm": True},
    fields=[
        *llama_fields(groups=128, positions=4096, epsilon=1e-6, theta=1e4, without=["head_dim"]),
        Field("q_lora_rank", _Q, 1536),
        Field("kv_lora_rank", _KV, 512),
        Field("qk_nope_head_dim", "qk_head_dim", 128),
        Field("qk_rope_head_dim", "qk_pos_emb_head_dim", 64),
        Field("v_head_dim", "v_head_dim", 128),
        *expert_fields(experts=256, width=2048, dense=3, groups=(8, 4), factor=2.5),
        # transformers ignores these two, but serving engines read them.
        Field("scoring_func", "moe_router_score_function", "sigmoid", values={"sigmoid": "sigmoid"}),
        Field("topk_method", "moe_router_enable_expert_bias", "noaux_tc", values={"noaux_tc": True}),
        Field("rope_interleave", None, True),
        Field("attention_bias", None, False),
        Field("moe_layer_freq", None, 1),
    ],
    weights=weights_around(_ATTENTION_AND_NORMS),
    buffers=LLAMA.buffers,
    as_saved=separate_experts,
    harmless=("head_dim", "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux"),
    token_ids=(0, 1, None),
    copies={
        r"layers\.\d+\.embed_tokens\.weight$": "model.embed_tokens.weight",
        r"layers\.\d+\.shared_head\.head\.weight$": "lm_head.weight",
    },
    optional=("mtp_num_layers",),
    refusals=_refusals,
    remarks=_remarks,
)

#: The same model under a type of its own, which transformers loads only with the code that is published beside it.
KIMI_K2 = replace(DEEPSEEK_V3, name="Kimi K2", model_type="kimi_k2")
