"""Falcon: the attention and the MLP run side by side, behind one norm or two. Only NeMo 1 has such a layer."""

from collections.abc import Iterator
from dataclasses import replace

from shardbook.models.families.gpt2 import GELUS
from shardbook.models.families.gpt_bigcode import AS_IN_MEGATRON
from shardbook.models.families.llama import FC1, FC2, LLAMA, PROJ, QKV
from shardbook.models.settings import TIED, Settings
from shardbook.models.table import Config, Field, Weight

#: The name of the layer spec, and the settings that NeMo 1 keeps under ``mcore_customization_config`` for it.
SPEC, _TWO_NORMS = "megatron_falcon_gpt", "new_decoder_architecture"
CUSTOM = ("parallel_attention", _TWO_NORMS)
_BLOCK = "transformer.h.{layer}."


def _groups(config: Config, settings: Settings) -> int | None:
    if config["new_decoder_architecture"]:
        return config["num_kv_heads"]
    return 1 if config["multi_query"] else None


def _is_new(settings: Settings) -> bool:
    return bool(settings[_TWO_NORMS]) or settings["num_query_groups"] not in (1, settings["num_attention_heads"])


def _as_recorded(fields: Config) -> Config:
    custom = dict(fields.get("mcore_customization_config") or {})
    parallel, two_norms = (bool(custom.pop(name, False)) for name in CUSTOM)
    stated = {"parallel_attention": parallel or two_norms, _TWO_NORMS: two_norms}
    return {**fields, **stated, "mcore_customization_config": custom}


def _rows(kind: str) -> Iterator[Weight]:
    yield Weight(f"decoder.final_layernorm.{kind}", f"transformer.ln_f.{kind}")
    yield Weight(f"{QKV}layer_norm_{kind}", f"{_BLOCK}input_layernorm.{kind}", only_if=lambda s: not s[_TWO_NORMS])
    yield Weight(f"{QKV}layer_norm_{kind}", f"{_BLOCK}ln_attn.{kind}", only_if=_TWO_NORMS)
    yield Weight(f"{FC1}layer_norm_{kind}", f"{_BLOCK}ln_mlp.{kind}", only_if=_TWO_NORMS)


FALCON = replace(
    LLAMA,
    name="Falcon",
    model_type="falcon",
    architecture="FalconForCausalLM",
    fixed={"position_embedding_type": "rope", "add_bias_linear": False, "parallel_attention": True},
    fields=[
        Field("num_hidden_layers", "num_layers", 32),
        Field("hidden_size", "hidden_size", 4544),
        Field("ffn_hidden_size", "ffn_hidden_size"),
        Field("num_attention_heads", "num_attention_heads", 71),
        Field("vocab_size", "vocab_size", 65024),
        Field("max_position_embeddings", "max_position_embeddings", 2048),
        Field("layer_norm_epsilon", "layernorm_epsilon", 1e-5),
        Field("rope_theta", "rotary_base", 1e4),
        Field("rope_scaling", "rope_scaling"),
        Field("activation", "activation", "gelu", values=GELUS),
        Field("tie_word_embeddings", TIED, True),
        Field("num_kv_heads", "num_query_groups", read=_groups, write=lambda s: s["num_query_groups"]),
        Field("multi_query", None, True, write=lambda s: s["num_query_groups"] == 1),
        Field("new_decoder_architecture", None, False, write=_is_new),
        Field(
            "num_ln_in_parallel_attn",
            _TWO_NORMS,
            read=lambda config, s: bool(config["new_decoder_architecture"]) and config["num_ln_in_parallel_attn"] != 1,
            write=lambda s: 2 if s[_TWO_NORMS] else 1,
        ),
        Field("parallel_attn", None, True),
        Field("alibi", None, False),
        Field("bias", None, False),  # NeMo's layer loads biases, and then does not add them
    ],
    weights=[
        Weight("embedding.word_embeddings.weight", "transformer.word_embeddings.weight"),
        Weight("output_layer.weight", "lm_head.weight"),
        *_rows("weight"),
        *_rows("bias"),
        Weight(f"{QKV}weight", f"{_BLOCK}self_attention.query_key_value.weight", fusion=AS_IN_MEGATRON),
        Weight(f"{PROJ}weight", f"{_BLOCK}self_attention.dense.weight"),
        Weight(f"{FC1}weight", f"{_BLOCK}mlp.dense_h_to_4h.weight"),
        Weight(f"{FC2}weight", f"{_BLOCK}mlp.dense_4h_to_h.weight"),
    ],
    built_by=SPEC,
    as_recorded=_as_recorded,
    harmless=("apply_residual_connection_post_layernorm", "hidden_dropout", "num_key_value_heads", "ff_factor"),
    token_ids=(11, 11, None),
)
