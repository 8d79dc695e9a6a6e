"""torchtitan's own Llama 3 and Qwen3, at the sizes of a Hugging Face config. Only the attention kernel is replaced."""

import sys
from dataclasses import replace
from unittest.mock import Mock

# Its transforms, such as FP8 training, are not used here, and import what PyTorch 2.13 lacks.
sys.modules["torchtitan.config.transform"] = Mock()

import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import LRSchedulersContainer
from torchtitan.components.optim.optimizer import AdamW, OptimizersContainer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import ComplexRoPE, CosSinRoPE
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3


def attend(self, query, key, value, *, scale=None, **_):
    """FlexAttention needs a compiler on a CPU. Each argument is [tokens, heads, channels]."""
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale, enable_gqa=True)
    return mixed.transpose(0, 1)


FlexInnerAttention.forward = attend


def build(config):
    dim, vocabulary, length = config.hidden_size, config.vocab_size, config.max_position_embeddings
    rope = {"dim": config.head_dim, "max_context_length": length, "theta": config.rope_parameters["rope_theta"]}
    sizes = {"n_layers": config.num_hidden_layers, "dim": dim, "hidden_dim": config.intermediate_size}
    sizes |= {"n_heads": config.num_attention_heads, "n_kv_heads": config.num_key_value_heads}
    sizes |= {"attn_backend": "flex", "enable_sp": False}
    if config.model_type == "llama":
        flavors, layers = llama3, llama3._build_llama3_layers(rope=ComplexRoPE.Config(**rope), **sizes)
    else:
        layers = qwen3._build_qwen3_layers(rope=CosSinRoPE.Config(**rope), head_dim=config.head_dim, **sizes)
        flavors = qwen3
    debug = flavors._debugmodel("flex", seq_len=length, parallelism=ParallelismConfig())
    model = replace(
        debug,
        dim=dim,
        vocab_size=vocabulary,
        layers=layers,
        enable_weight_tying=config.tie_word_embeddings,
        tok_embeddings=replace(debug.tok_embeddings, num_embeddings=vocabulary, embedding_dim=dim),
        norm=replace(debug.norm, normalized_shape=dim),
        lm_head=replace(debug.lm_head, in_features=dim, out_features=vocabulary),
    ).build()
    return model.eval()


def logits(model, input_ids):
    with torch.no_grad():
        return torch.stack([model(row, torch.arange(len(row))) for row in input_ids])


def manager(model, folder, **options):
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-2)]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=2)
    parts = {"model_parts": [model], "optimizers": optimizers, "lr_schedulers": schedulers, "ema": None}
    return CheckpointManager.Config(**options).build(**parts, extra_states={}, sd_adapter=None, base_folder=str(folder))
