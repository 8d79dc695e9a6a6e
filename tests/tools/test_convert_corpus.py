"""Every GPT that a real tool wrote becomes a folder that transformers loads, with the logits of the original."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shardbook
from corpus import cases, same_bits
from tiny_models import load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")


@pytest.mark.parametrize("case", [*cases("megatron", "*_gpt_*"), *cases("nemo", "gpt_*")], ids=lambda case: case.name)
def test_transformers_gives_the_reference_logits(case, tmp_path):
    shardbook.convert(next(case.glob("checkpoint*")), tmp_path / "hf", to="hf")

    from_nemo_converter = (case / "source_hf").exists()
    expected = load_file(case / ("source_hf/model.safetensors" if from_nemo_converter else "hf_weights.safetensors"))
    found = load_file(tmp_path / "hf" / "model.safetensors")
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    if config["tie_word_embeddings"]:
        expected.pop("lm_head.weight", None)
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []
    if from_nemo_converter:
        assert config["model_type"] == json.loads((case / "source_hf" / "config.json").read_text())["model_type"]

    reference = load_file(case / ("reference.safetensors" if from_nemo_converter else "logits.safetensors"))
    logits = load_model(tmp_path / "hf")(reference["input_ids"]).logits
    torch.testing.assert_close(
        logits, reference["logits_source" if from_nemo_converter else "logits"], rtol=0, atol=1e-5
    )
