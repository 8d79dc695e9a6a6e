"""The real GPTModel with multi-latent attention, built from a DeepSeek-V3 config.json."""

import re

import jobs
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models import backends
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention


class Norm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps)


class StatefulNorm(Norm):
    """Has an `_extra_state`, like Transformer Engine's norms."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class Attention(DotProductAttention):
    """The local attention, taking the separate key and value widths that MLA passes."""

    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


def build(hf, ep):
    yarn = dict(hf.get("rope_scaling") or {"type": "rope", "factor": 1.0})
    config = MLATransformerConfig(
        num_layers=hf["num_hidden_layers"],
        hidden_size=hf["hidden_size"],
        ffn_hidden_size=hf["intermediate_size"],
        num_attention_heads=hf["num_attention_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=hf["rms_norm_eps"],
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        mtp_num_layers=hf["num_nextn_predict_layers"] or None,
        q_lora_rank=hf["q_lora_rank"],
        kv_lora_rank=hf["kv_lora_rank"],
        qk_head_dim=hf["qk_nope_head_dim"],
        qk_pos_emb_head_dim=hf["qk_rope_head_dim"],
        v_head_dim=hf["v_head_dim"],
        kv_channels=hf["v_head_dim"],
        rotary_base=hf["rope_theta"],
        rope_type=yarn.pop("type"),
        rotary_scaling_factor=yarn.pop("factor"),
        **yarn,
        num_moe_experts=hf["n_routed_experts"],
        moe_router_topk=hf["num_experts_per_tok"],
        moe_ffn_hidden_size=hf["moe_intermediate_size"],
        moe_layer_freq=[int(layer >= hf["first_k_dense_replace"]) for layer in range(hf["num_hidden_layers"])],
        moe_shared_expert_intermediate_size=hf["moe_intermediate_size"] * hf["n_shared_experts"],
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_topk_scaling_factor=hf["routed_scaling_factor"],
        moe_router_num_groups=hf["n_group"],
        moe_router_group_topk=hf["topk_group"],
        transformer_impl="local",
        use_cpu_initialization=True,
        expert_model_parallel_size=ep,
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None
    sizes = {"vocab_size": hf["vocab_size"], "max_sequence_length": hf["max_position_embeddings"]}
    return GPTModel(config, spec, mtp_block_spec=mtp, position_embedding_type="rope", parallel_output=False, **sizes)


def use_transformer_engine_keys(wanted):
    """Transformer Engine fuses the latents' norms, and a dense MLP's, into the next linear layer."""
    for name, entry in list(wanted.items()):
        entry.key = re.sub(r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_", entry.key)
        if name.partition("pre_mlp_layernorm.")[0] + "mlp.router.weight" not in wanted:
            entry.key = entry.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        if entry.key.endswith("layer_norm__extra_state"):
            del wanted[name]


@torch.no_grad()
def logits(path, hf, ids, spec, ep):
    """The load is Megatron's own, so a missing weight or `_extra_state` fails as it would in training."""
    norm = StatefulNorm if spec == "te" else Norm
    backends.LNImpl = backends.WrappedTorchNorm = gpt_layer_specs.LNImpl = norm
    backends.DotProductAttention = Attention
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ep)
    model = build(hf, ep).eval()
    wanted = jobs.sharded_state_dict(model)
    stateless = dict.fromkeys(wanted)
    if spec == "te":
        use_transformer_engine_keys(wanted)
    model.load_state_dict(
        stateless | dist_checkpointing.load({"model": wanted}, path, strict="raise_unexpected")["model"]
    )
    batch, length = ids.shape
    return model(
        ids, torch.arange(length).expand(batch, length), torch.ones(1, 1, length, length).triu(1).bool()
    ).clone()
