from dataclasses import replace

from shardbook.models import Field, family

llama = family("llama")


def layers_without_rope(config, settings):
    """transformers marks the layers with RoPE with a 1. Megatron marks those without."""
    listed = config["no_rope_layers"]
    return (
        [1 - has_rope for has_rope in listed] if listed else config["no_rope_layer_interval"]
    )


def layers_with_rope(settings):
    """The other direction: transformers' list, from Megatron's."""
    return [
        1 - has_none for has_none in settings["no_rope_freq"] or [0] * settings["num_layers"]
    ]


SMOLLM3 = replace(
    llama,
    name="SmolLM3",
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    fields=[
        *llama.fields,
        # Llama has these fields too, with different defaults.
        Field("num_key_value_heads", "num_query_groups", default=4),
        Field("max_position_embeddings", "max_position_embeddings", default=32768),
        Field("rope_theta", "rotary_base", default=2e6),
        Field("tie_word_embeddings", "share_embeddings_and_output_weights", default=True),
        # Llama does not have these fields.
        Field(
            "no_rope_layers", "no_rope_freq", read=layers_without_rope, write=layers_with_rope
        ),
        Field("no_rope_layer_interval", None, default=4, write=lambda settings: 4),
        Field("use_sliding_window", None, default=False),
    ],
    # These matter only with use_sliding_window, which is refused above.
    harmless=["sliding_window", "layer_types"],
    token_ids=(128000, 128001, 128004),  # the default bos, eos and pad ids in transformers
)
