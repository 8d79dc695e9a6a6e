"""The small GPT's architecture, and its spellings in Megatron-LM and Hugging Face."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Self

from shardbook.errors import CheckpointError

# Our field: (Megatron-LM's argument, Hugging Face's field).
_SPELLINGS = {
    "vocab_size": ("vocab_size", "vocab_size"),
    "hidden_size": ("hidden_size", "hidden_size"),
    "num_layers": ("num_layers", "num_hidden_layers"),
    "num_attention_heads": ("num_attention_heads", "num_attention_heads"),
    "num_query_groups": ("num_query_groups", "num_key_value_heads"),
    "ffn_hidden_size": ("ffn_hidden_size", "intermediate_size"),
    "sequence_length": ("max_position_embeddings", "max_position_embeddings"),
    "rotary_base": ("rotary_base", "rope_theta"),
    "norm_epsilon": ("norm_epsilon", "rms_norm_eps"),
}
# The Megatron-LM arguments that make a GPT a Llama.
_LLAMA_ARGS = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "rotary_interleaved": False,
    "use_rope_scaling": False,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "apply_layernorm_1p": False,
    "num_experts": None,
}
_SIZES = ("vocab_size", "hidden_size", "num_layers", "num_attention_heads", "num_query_groups", "ffn_hidden_size")


@dataclass(frozen=True)
class GPTConfig:
    """The sizes of a Llama-style model. The defaults train in seconds on one core, and split up to TP4 x PP2."""

    vocab_size: int = 64
    hidden_size: int = 64
    num_layers: int = 2
    num_attention_heads: int = 8
    num_query_groups: int = 4
    ffn_hidden_size: int = 128
    sequence_length: int = 32
    rotary_base: float = 10000
    norm_epsilon: float = 1e-5
    tie_embeddings: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in (*_SIZES, "sequence_length"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise CheckpointError(f"{name} must be a positive integer, not {value!r}.")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise CheckpointError(
                f"hidden_size={self.hidden_size} does not give {self.num_attention_heads} heads of an even size, "
                f"which rotary embeddings need; use a multiple of {2 * self.num_attention_heads}."
            )
        if self.num_attention_heads % self.num_query_groups:
            raise CheckpointError(
                f"num_query_groups={self.num_query_groups} must divide num_attention_heads={self.num_attention_heads}."
            )

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.hidden_size // self.num_attention_heads

    def padded_vocab_size(self, tp: int) -> int:
        """The vocabulary size rounded up so that ``tp`` ranks hold equal parts."""
        return -(-self.vocab_size // tp) * tp

    def to_hf(self) -> dict[str, Any]:
        """Return the ``config.json`` of the same model as a Hugging Face Llama."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "head_dim": self.head_size,
            "tie_word_embeddings": self.tie_embeddings,
            **{theirs: getattr(self, ours) for ours, (_, theirs) in _SPELLINGS.items()},
        }

    def to_megatron_args(self, tp: int = 1, pp: int = 1) -> Namespace:
        """Return the ``args`` that Megatron-LM would store for this model, from which tools learn the architecture."""
        return Namespace(
            **_LLAMA_ARGS,
            **{theirs: getattr(self, ours) for ours, (theirs, _) in _SPELLINGS.items()},
            padded_vocab_size=self.padded_vocab_size(tp),
            kv_channels=self.head_size,
            group_query_attention=True,
            untie_embeddings_and_output_weights=not self.tie_embeddings,
            hidden_dropout=self.dropout,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
        )

    @classmethod
    def from_megatron_args(cls, args: Namespace) -> Self:
        """Read the ``args`` in a Megatron-LM checkpoint's common state, refusing any model but a plain Llama."""
        stored = {name: value for name, value in vars(args).items() if value is not None}
        stored.setdefault("vocab_size", stored.get("padded_vocab_size"))
        if not stored.get("group_query_attention"):
            stored["num_query_groups"] = stored.get("num_attention_heads")
        if missing := [name for name in _SIZES if stored.get(name) is None]:
            raise CheckpointError(f"These args do not describe a model: they lack {', '.join(missing)}.")
        config = cls(
            **{ours: stored[theirs] for ours, (theirs, _) in _SPELLINGS.items() if theirs in stored},
            tie_embeddings=not stored.get("untie_embeddings_and_output_weights"),
            dropout=stored.get("hidden_dropout", 0.0),
        )
        for name, needed in {**_LLAMA_ARGS, "kv_channels": config.head_size}.items():
            if stored.get(name, needed) != needed:
                raise CheckpointError(f"The small GPT needs {name}={needed!r}, but the args have {stored[name]!r}.")
        if 0 <= stored.get("window_size", (-1,))[0] < config.sequence_length - 1:
            raise CheckpointError(f"The small GPT needs window_size=None, but the args have {stored['window_size']!r}.")
        return config
