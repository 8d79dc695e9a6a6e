"""StarCoder and SantaCoder (GPTBigCode): GPT-2 with one key and value for all heads, in Megatron's own layout."""

from dataclasses import replace

from shardbook.models.families.gpt2 import GELUS, GPT2
from shardbook.models.parts import Fusion, qkv_rows
from shardbook.models.table import Field

#: For a weight whose queries, keys and values are in Megatron's order already.
AS_IN_MEGATRON = Fusion((qkv_rows,), lambda settings: 1)

GPT_BIGCODE = replace(
    GPT2,
    name="StarCoder",
    model_type="gpt_bigcode",
    architecture="GPTBigCodeForCausalLM",
    fields=[
        *(each for each in GPT2.fields if each.name != "scale_attn_by_inverse_layer_idx"),
        Field("activation_function", "activation", "gelu_pytorch_tanh", {"gelu_pytorch_tanh": "openai-gelu", **GELUS}),
        Field(
            "multi_query",
            "num_query_groups",
            True,
            read=lambda config, settings: 1 if config["multi_query"] else None,
            write=lambda settings: settings["num_query_groups"] == 1,
        ),
    ],
    weights=[replace(row, transposed=False, fusion=row.part.fusion and AS_IN_MEGATRON) for row in GPT2.weights],
    harmless=(
        *GPT2.harmless,
        *("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32", "num_key_value_heads"),
        *("inference_runner", "max_batch_size", "max_sequence_length", "pad_key_length"),
        *("pre_allocate_kv_cache", "validate_runner_input"),
    ),
)
