"""transformers runs what `quantize --to hf` writes, and `perplexity` says of it what transformers does."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import shardbook
from peers import peer_python
from shardbook.tools.quantize.quantization import ALGORITHMS
from tiny_models import save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no tokenizer", "error:Only the weights")
SIZES = {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16},
    "mistral": {"sliding_window": 5, "dtype": torch.float16},
    "qwen2": {"tie_word_embeddings": True, "dtype": torch.float32},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True, "dtype": torch.bfloat16},
}
#: Model, algorithm, and the type of the KV cache.
OURS = {
    f"{model}_{algorithm}": (model, algorithm, "fp8" if model == "qwen3" or algorithm == "fp8" else None)
    for model in MODELS
    for algorithm in ALGORITHMS
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("compressed_tensors")
    calibration, text = work / "calibration.jsonl", work / "text.jsonl"
    tokens = torch.randint(50, (2, 16, 64), generator=torch.Generator().manual_seed(0)).tolist()
    for file, rows in zip((calibration, text), tokens, strict=True):
        file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    for model, fields in MODELS.items():
        save_model(work / model, model, **SIZES, **fields)
    for name, (model, algorithm, kv_cache) in OURS.items():
        options = {"kv_cache": kv_cache, "group_size": 16 if algorithm == "int4_awq" else None}
        shardbook.quantize(work / model, work / name, to="hf", algorithm=algorithm, calibration=calibration, **options)
    jobs = [{"model": work / name, "tokens": text, "output": work / f"{name}.json"} for name in OURS]
    jobs += [
        {"model": work / name, "tokens": text, "output": work / f"{name}.16.json", "dtype": "bfloat16"}
        for name in OURS
        if name.startswith("qwen3")
    ]
    script = Path(__file__).with_name("peer.py")
    subprocess.run([peer_python("compressed_tensors"), script, json.dumps(jobs, default=str)], check=True)
    return work


def measured(file):
    return torch.tensor(json.loads(file.read_text())).mean().exp().item()


@pytest.mark.parametrize("name", OURS)
def test_perplexity_agrees_with_transformers(work, name):
    ours = shardbook.perplexity(work / name, text=work / "text.jsonl").perplexity
    assert ours == pytest.approx(measured(work / f"{name}.json"), rel=2e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_transformers_also_runs_it_in_16_bits(work, algorithm):
    wide, narrow = (measured(work / f"qwen3_{algorithm}{ending}.json") for ending in ("", ".16"))
    assert narrow == pytest.approx(wide, rel=0.005)
