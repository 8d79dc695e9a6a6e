"""Have the real llm-compressor write tests/data/compressed_tensors, and transformers measure each folder.

Run it from the repository's root: ``PYTHONPATH=tests python tests/interop/compressed_tensors/make_samples.py``.
"""

import json
import shutil
import subprocess
from pathlib import Path

import torch

from peers import ROOT, peer_python
from tiny_models import save_model

SAMPLES = ROOT / "tests" / "data" / "compressed_tensors"
#: The scheme of each of our algorithms, and two that we only read.
RECIPES = {
    "fp8": {"preset": "FP8", "kv_cache": True},
    "int8_sq": {"preset": "W8A8", "static": True},
    "int4_awq": {"preset": "W4A16", "group_size": 4},
    "int8_wo": {"preset": "W8A16"},
    "int8_dynamic": {"preset": "W8A8"},
    "fp8_dynamic": {"preset": "FP8_DYNAMIC"},
}


def main():
    shutil.rmtree(SAMPLES, ignore_errors=True)
    # A row of 20 INT4 codes ends inside a 32-bit word.
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 4}
    source = save_model(SAMPLES / "source", "qwen3", torch.bfloat16, head_dim=8, tie_word_embeddings=True, **sizes)
    tokens, rows = SAMPLES / "tokens.jsonl", torch.randint(50, (8, 64), generator=torch.Generator().manual_seed(0))
    tokens.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    jobs = []
    for name, recipe in RECIPES.items():
        recipe = recipe | {"steps": ["nearest"]}
        jobs += [
            {"model": source, "tokens": tokens, "recipe": recipe, "dtype": "bfloat16", "output": SAMPLES / name},
            {"model": SAMPLES / name, "tokens": tokens, "output": SAMPLES / f"{name}.losses.json"},
        ]
    script = Path(__file__).with_name("peer.py")
    subprocess.run([peer_python("compressed_tensors"), script, json.dumps(jobs, default=str)], check=True)
    for file in SAMPLES.glob("*/*"):
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()


if __name__ == "__main__":
    main()
