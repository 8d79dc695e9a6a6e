"""torchtitan loads what we write, and what FSDP's trainers write today converts."""

import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from peers import peer_python
from tiny_models import load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")


def in_peer(script, *arguments):
    subprocess.run([peer_python("trainers"), Path(__file__).with_name(script), *arguments], check=True, timeout=300)


def assert_logits(folder, input_ids, expected):
    torch.testing.assert_close(load_model(folder)(input_ids).logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"rms_norm_eps": 1e-5, "head_dim": 4}),
        ("llama", {"rms_norm_eps": 1e-5, "num_attention_heads": 4, "head_dim": 8, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 6}),
    ],
)
def test_torchtitan_trains_on_from_our_folder_and_its_save_comes_back(model_type, fields, tmp_path):
    source = save_model(tmp_path / "source", model_type, **fields)
    shardbook.convert(source, tmp_path / "titan", to="torchtitan")
    in_peer("titan_loads.py", tmp_path / "titan", source, tmp_path / "run")
    logits = torch.load(tmp_path / "run/logits.pt")
    assert_logits(source, logits["input_ids"], logits["before"])
    assert not torch.allclose(logits["before"], logits["after"], atol=1e-3)
    report = shardbook.convert(tmp_path / "run/checkpoint/step-1", tmp_path / "back", to="hf", config=source)
    assert "Dropped optimizer state" in str(report)
    assert_logits(tmp_path / "back", logits["input_ids"], logits["after"])


def test_fresh_samples_convert_with_their_logits(tmp_path):
    in_peer("make_fsdp_samples.py", tmp_path / "samples")
    samples = [each for each in (tmp_path / "samples").iterdir() if not each.name.endswith("local")]
    assert len(samples) == 9
    for sample in samples:
        save = next(sample.glob("checkpoint/step-1"), sample / "checkpoint")
        shardbook.convert(save, tmp_path / sample.name, to="hf", config=sample / "hf_config.json")
        recorded = load_file(sample / "logits.safetensors")
        assert_logits(tmp_path / sample.name, recorded["input_ids"], recorded["logits"])
