"""Write the Bridge cases of tests/data/corpus/models again. Nothing of Shardbook's has a part in them.

PYTHONPATH=tests python tests/interop/megatron_bridge/make_samples.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from corpus import BUNDLED
from real_megatron import bridge
from tiny_models import eager_logits, save_model

COMMON = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,  # Bridge gives Gemma's norms after attention and MLP this one, whatever the config says
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 12, "sliding_window": 8, "hidden_activation": "gelu_pytorch_tanh"}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
#: With the field names of the published configs.
CONFIGS = {
    "gemma2_bridge": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_bridge": GEMMA
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 8,
        "intermediate_size": 12,
        "head_dim": 4,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 6,
    },
    "olmoe_bridge": {
        "model_type": "olmoe",
        "num_key_value_heads": 4,  # Bridge's norm of the keys is as wide as the queries
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "rope_theta": 1e4,
    },
    "gpt_oss_bridge": {
        "model_type": "gpt_oss",
        "head_dim": 8,
        "intermediate_size": 12,  # with half the hidden size, Bridge would not transpose gate_up_proj
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1.5e5,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0},
        "swiglu_limit": 7.0,
    },
}
REAL = [
    "transformers wrote the Hugging Face weights.",
    "Megatron-Bridge's AutoBridge imported them with its own mappings and wrote every file under checkpoint/.",
]
SCRIPTED = [
    "The weights are seeded random numbers. hf_config.json has the field names of published (transformers 4) configs.",
    "CUDA calls were mapped to the CPU and gloo. Bridge's logging, data and GPU-only imports were placeholders.",
    "Transformer Engine was not installed. Megatron's real layer spec ran on tests/megatron_peer/engine.py.",
    "No tokenizer was saved.",
]
FILES = {
    "hf_weights.safetensors": "the weights that Bridge imported",
    "logits.safetensors": "input_ids, and the logits of Bridge's model in float32 after it loaded the checkpoint",
}


def write(case, fields, scratch):
    source = save_model(scratch / case.name, dtype=torch.bfloat16, **json.loads(json.dumps(fields)))
    saved = json.loads((source / "config.json").read_text())
    implied = {name: saved[name] for name in ("architectures", "tie_word_embeddings")}
    (source / "config.json").write_text(json.dumps(implied | fields | {"torch_dtype": "bfloat16"}, indent=1) + "\n")
    bridge().call("bridge.import_model", 1, source, scratch / "checkpoint")
    ids = torch.randint(3, fields["vocab_size"], (1, 24), generator=torch.Generator().manual_seed(0))
    logits = bridge().call("bridge.logits", 1, scratch / "checkpoint/iter_0000000", source, ids, 1, 1)
    difference = (logits - eager_logits(source, ids)).abs().max().item()
    assert difference < 1e-5, difference

    shutil.rmtree(case, ignore_errors=True)
    shutil.copytree(scratch / "checkpoint", case / "checkpoint")
    shutil.copyfile(source / "config.json", case / "hf_config.json")
    shutil.copyfile(source / "model.safetensors", case / "hf_weights.safetensors")
    save_file({"input_ids": ids, "logits": logits}, case / "logits.safetensors")
    packages = ("megatron_core", "megatron_bridge", "torch", "transformers")
    about = {
        "writer": {name: bridge().call("importlib.metadata.version", 1, name) for name in packages},
        "backend": "torch_dist",
        "model_type": fields["model_type"],
        "folder_layout": "Megatron-Bridge",
        "iteration_dir": "checkpoint/iter_0000000",
        "layer_spec": "transformer_engine",
        "dtype": "bfloat16",
        "world_size": 1,
        "layout": {"tp": 1, "pp": 1, "dp": 1, "ep": 1},
        "real": REAL,
        "scripted": SCRIPTED,
        "files": FILES,
        "proof": {"transformers_logits_match": True, "transformers_max_abs_diff": float(f"{difference:.1e}")},
    }
    (case / "about.json").write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    for name, fields in CONFIGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write(BUNDLED / "models" / name, COMMON | fields, Path(scratch))
