"""Published models, fetched by name, through NeMo's and Megatron's formats and back."""

import tarfile

import pytest
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

import shardbook
from corpus import same_bits
from real_megatron import megatron
from tiny_models import load_model

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TEXT = "A checkpoint is named tensors, and a tensor is a set of boxes."


def snapshot(name):
    return str(shardbook.open(name).location)


def differing(original, converted, prefix=""):
    """The converted weights that are not the original's, and the original's that are gone."""
    with (
        safe_open(f"{original}/model.safetensors", "pt") as old,
        safe_open(converted / "model.safetensors", "pt") as new,
    ):
        names = {name.removeprefix(prefix): name for name in new.keys()}  # noqa: SIM118
        changed = [name for name in names if not same_bits(old.get_tensor(name), new.get_tensor(names[name]))]
        return changed, set(old.keys()) - set(names)


def logits_of(folder):
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    return ids, load_model(folder)(ids).logits


def test_smollm_goes_to_nemo_at_tp3_pp2_and_back_bit_for_bit(tmp_path):
    shardbook.convert(SMOLLM, tmp_path / "smollm.nemo", to="nemo", tp=3, pp=2)
    with tarfile.open(tmp_path / "smollm.nemo") as tar:
        assert sum(name.endswith("model_weights.ckpt") for name in tar.getnames()) == 6
    report = shardbook.convert(tmp_path / "smollm.nemo", tmp_path / "back", to="hf")
    assert differing(snapshot(SMOLLM), tmp_path / "back") == ([], set())
    assert (report.changed, shardbook.open(tmp_path / "back").config) == ({}, shardbook.open(SMOLLM).config)
    chat = [{"role": "user", "content": TEXT}]
    before, after = (AutoTokenizer.from_pretrained(each) for each in (snapshot(SMOLLM), tmp_path / "back"))
    assert before.apply_chat_template(chat) == after.apply_chat_template(chat)


def test_the_real_gptmodel_at_tp3_gives_smollm_logits(tmp_path):
    shardbook.convert(SMOLLM, tmp_path / "megatron", to="torch_dist")
    ids, expected = logits_of(snapshot(SMOLLM))
    found = megatron().logits(tmp_path / "megatron", shardbook.open(SMOLLM).config, ids, tp=3)
    print(f"largest difference {(found - expected).abs().max():.1e}, largest logit {expected.abs().max():.0f}")
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    "target", [{"to": "torch_dist"}, {"to": "nemo", "tp": 4, "pp": 3}], ids=lambda each: each["to"]
)
def test_gpt2_round_trips(target, tmp_path):
    report = shardbook.convert(GPT2, tmp_path / "there", **target)
    shardbook.convert(tmp_path / "there", tmp_path / "back", to="hf")
    masks = {f"h.{layer}.attn.bias" for layer in range(12)}
    assert differing(snapshot(GPT2), tmp_path / "back", "transformer.") == ([], masks)
    assert {name.removeprefix("transformer.") for names in report.dropped.values() for name in names} >= masks
    assert all(map(torch.equal, logits_of(tmp_path / "back"), logits_of(snapshot(GPT2))))
