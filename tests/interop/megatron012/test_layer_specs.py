"""What differs from 0.19.2 when megatron-core 0.12.3, the version of NeMo 2.3, builds the model."""

import json

import pytest
import torch

import shardbook
from real_megatron import gpt_logits
from tiny_models import DEEPSEEK_SIZES, eager_logits, save_model

IDS = torch.arange(10, 40)[None]
MODELS = {
    # Under Transformer Engine, every attention has an `_extra_state` in the checkpoint.
    "llama": ({}, {"tp": 2}),
    # Moonlight. Without a latent for queries, 0.19.2 either adds a norm before them or drops that of keys and values.
    "deepseek_v3": (DEEPSEEK_SIZES | {"q_lora_rank": None, "n_group": 1, "n_shared_experts": 2}, {"ep": 2}),
}


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize("spec", ["local", "te"])
@pytest.mark.parametrize("model_type", MODELS)
def test_the_real_gptmodel_gives_the_logits_of_transformers(model_type, spec, tmp_path):
    fields, layout = MODELS[model_type]
    source = save_model(tmp_path / "hf", model_type, **fields)
    shardbook.convert(source, tmp_path / "megatron", to="torch_dist")
    config = json.loads((source / "config.json").read_text())
    found = gpt_logits(tmp_path / "megatron", config, IDS, spec, peer="megatron012", **layout)
    torch.testing.assert_close(found, eager_logits(source, IDS), rtol=0, atol=1e-5)
