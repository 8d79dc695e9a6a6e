"""GPT-2, whose matrices Hugging Face stores transposed, with queries, keys and values in one."""

from shardbook.models.families.llama import FC1, FC2, PROJ, QKV
from shardbook.models.table import Family, Field, Weight

_BLOCK = "transformer.h.{layer}."
GELUS = dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "openai-gelu") | {"gelu": "gelu"}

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
        Field("activation_function", "activation", "gelu_new", values=GELUS),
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
                Weight(f"{QKV}layer_norm_{kind}", f"{_BLOCK}ln_1.{kind}"),
                Weight(QKV + kind, f"{_BLOCK}attn.c_attn.{kind}", transposed=kind == "weight"),
                Weight(PROJ + kind, f"{_BLOCK}attn.c_proj.{kind}", transposed=kind == "weight"),
                Weight(f"{FC1}layer_norm_{kind}", f"{_BLOCK}ln_2.{kind}"),
                Weight(FC1 + kind, f"{_BLOCK}mlp.c_fc.{kind}", transposed=kind == "weight"),
                Weight(FC2 + kind, f"{_BLOCK}mlp.c_proj.{kind}", transposed=kind == "weight"),
            )
        ),
    ],
    buffers={r"\.attn\.(masked_)?bias$": "the causal mask, which the model computes"},
    token_ids=(50256, 50256, None),
    harmless=(
        *("attn_pdrop", "embd_pdrop", "resid_pdrop", "n_ctx", "reorder_and_upcast_attn"),
        *(f"summary_{each}" for each in ("activation", "first_dropout", "proj_to_labels", "type", "use_proj")),
    ),
)
