from dataclasses import replace

from shardbook.models import Field, family

llama = family("llama")


def layers_without_rope(config, settings):
    """transformers has a 1 for each layer with RoPE, and Megatron for each without."""
    listed = config["no_rope_layers"]
    return (
        [1 - has_rope for has_rope in listed] if listed else config["no_rope_layer_interval"]
    )


def layers_with_rope(settings):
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
        # These have other defaults than in Llama's config.
        Field("num_key_value_heads", "num_query_groups", default=4),
        Field("max_position_embeddings", "max_position_embeddings", default=32768),
        Field("rope_theta", "rotary_base", default=2e6),
        Field("tie_word_embeddings", "share_embeddings_and_output_weights", default=True),
        # These are its own.
        Field(
            "no_rope_layers", "no_rope_freq", read=layers_without_rope, write=layers_with_rope
        ),
        Field("no_rope_layer_interval", None, default=4, write=lambda settings: 4),
        Field("use_sliding_window", None, default=False),
    ],
    harmless=["sliding_window", "layer_types"],  # they count only with use_sliding_window
    token_ids=(128000, 128001, 128004),
)
