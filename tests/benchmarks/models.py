"""Hugging Face folders to measure on. Most are bf16 noise, whose size sets the number of layers and the vocabulary."""

import json
import math
import random
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

BLOCK = 1 << 20  # values


def from_hub(name):
    """A trained model that has a single file of weights."""
    files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


def dense(folder, gibibytes=1, seed=0):
    """A Llama, with 10 layers and 93 tensors at 1 GiB."""
    layers, hidden, ffn = max(1, round(10 * gibibytes)), 2048, 5632
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "intermediate_size": ffn}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    config |= {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": 2048 * layers}
    return _write(folder, config, _mlp("mlp", hidden, ffn), seed)


def experts(folder, gibibytes=1, seed=0):
    """A Qwen3-MoE, with 18 layers of 128 experts and 7,077 tensors at 1 GiB."""
    layers, hidden, ffn, count = max(1, round(18 * gibibytes)), 512, 128, 128
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "intermediate_size": 4 * hidden}
    config |= {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": ffn, "norm_topk_prob": True}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
    config |= {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": 3456 * layers}
    layer = {"self_attn.q_norm": (64,), "self_attn.k_norm": (64,), "mlp.gate": (count, hidden)}
    for number in range(count):
        layer |= _mlp(f"mlp.experts.{number}", hidden, ffn)
    return _write(folder, config, layer, seed)


def _mlp(name, hidden, ffn):
    return {f"{name}.gate_proj": (ffn, hidden), f"{name}.up_proj": (ffn, hidden), f"{name}.down_proj": (hidden, ffn)}


def _shapes(config, layer):
    hidden, keys = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
    rows = {"q": hidden, "k": keys, "v": keys, "o": hidden}
    layer = layer | {f"self_attn.{each}_proj": (count, hidden) for each, count in rows.items()}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], hidden)) | {
        "model.norm": (hidden,)
    }
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return dict(sorted((f"{name}.weight", shape) for name, shape in shapes.items()))  # the order of safetensors' writer


def _write(folder, config, layer, seed):
    folder, shapes = Path(folder), _shapes(config, layer)
    folder.mkdir(parents=True, exist_ok=True)
    config |= {"dtype": "bfloat16", "tie_word_embeddings": False, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = 0.02 * torch.randn(2 * BLOCK, generator=torch.Generator().manual_seed(seed))
    pool, starts = noise.bfloat16().view(torch.int16).numpy(), random.Random(seed)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for count in map(math.prod, shapes.values()):
            for done in range(0, count, BLOCK):  # each block is another window on the noise
                file.write(pool[starts.randrange(BLOCK) :][: min(BLOCK, count - done)])
    return folder
