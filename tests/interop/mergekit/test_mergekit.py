"""`average` gives the weights of the real mergekit's linear merge."""

import json
import subprocess

import torch
from safetensors.torch import load_file, save_file

import shardbook
from peers import peer_python
from tiny_models import save_model

WEIGHTS = [1.0, 2.0, 4.0]


def weights(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def test_a_weighted_average_is_within_one_rounding_step_of_mergekit_s(tmp_path):
    sources = [save_model(tmp_path / f"input{seed}", dtype=torch.bfloat16) for seed in range(len(WEIGHTS))]
    for seed, source in enumerate(sources):  # they were saved with equal weights
        generator = torch.Generator().manual_seed(seed)
        noise = {
            name: torch.randn(each.shape, generator=generator).bfloat16() for name, each in weights(source).items()
        }
        save_file(noise, source / "model.safetensors", {"format": "pt"})
    models = [
        {"model": str(path), "parameters": {"weight": weight}} for path, weight in zip(sources, WEIGHTS, strict=True)
    ]
    (tmp_path / "linear.yml").write_text(json.dumps({"merge_method": "linear", "dtype": "bfloat16", "models": models}))
    command = [
        peer_python("mergekit"),
        "-m",
        "mergekit.scripts.run_yaml",
        "linear.yml",
        "theirs",
        "--no-copy-tokenizer",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    shardbook.average(sources, tmp_path / "ours", weights=WEIGHTS)
    assert weights(tmp_path / "ours").keys() == weights(sources[0]).keys()
    torch.testing.assert_close(weights(tmp_path / "ours"), weights(tmp_path / "theirs"), rtol=2**-7, atol=0)
