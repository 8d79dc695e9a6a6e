"""Gemma: Llama with scaled embeddings, whose norms store each gain minus one."""

from dataclasses import replace

from shardbook.models.families.llama import MISTRAL, llama_fields
from shardbook.models.settings import ZERO_CENTRED
from shardbook.models.table import Field

#: For each generation, the classes and layer specs of Megatron-Bridge, NeMo 2 and NeMo 1.
CLASSES = (
    r"megatron\.bridge\.models\.gemma\.gemma{0}_provider\.((Code)?Gemma{0}ModelProvider(\d+B)?|gemma{0}_layer_spec)"
    r"|nemo\.collections\.llm\.gpt\.model\.gemma{0}\.((Code)?Gemma{0}(Config(\d+B)?|Model)|gemma{0}_layer_spec)"
    r"|megatron_gemma{0}"
)
ACTIVATIONS = {"gelu_pytorch_tanh": "openai-geglu", "gelu_python": "geglu", "silu": "swiglu"}

GEMMA = replace(
    MISTRAL,
    name="Gemma",
    model_type="gemma",
    architecture="GemmaForCausalLM",
    fixed={**MISTRAL.fixed, ZERO_CENTRED: True, "apply_embedding_scaling": True},
    fields=[
        *llama_fields(groups=16, positions=8192, epsilon=1e-6, theta=1e4, head=256, tied=True),
        Field("hidden_act", "activation", "gelu_pytorch_tanh", values=ACTIVATIONS),
        Field("attention_bias", None, False),
        Field("use_bidirectional_attention", None, False),
    ],
    # The published configs say "gelu" and mean its tanh approximation. Only transformers 5 knows that.
    as_read=lambda config: {"hidden_act": "gelu_pytorch_tanh"} if config.get("hidden_act") == "gelu" else {},
    built_by=CLASSES.format(""),
    as_recorded=lambda fields: {**fields, "apply_embedding_scaling": True},
    harmless=("hidden_activation",),
    token_ids=(2, 1, 0),
)
