"""A config.json that we write means the same model to transformers 4.57 and 5, which spell several settings apart."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from corpus import BUNDLED
from drawn_models import CHOICES, IDS, draw_model, logits_of
from peers import peer_python
from shardbook import CheckpointError, convert
from shardbook.models.hf_config import family_of, hf_config, settings_of
from shardbook.models.ledger import Ledger

pytestmark = pytest.mark.filterwarnings("ignore:.*tokenizer")
IN_VERSION_4 = """
import json, sys, torch, transformers
from safetensors.torch import save_file

assert transformers.__version__.startswith("4.57")
for folder, ids in json.load(sys.stdin).items():
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    save_file({"logits": model(torch.tensor(ids), use_cache=False).logits}, folder + "/logits")
"""


def misread(expected):
    """The folders for whose token ids transformers 4 does not give the logits that are expected."""
    jobs = json.dumps({str(folder): ids.tolist() for folder, (ids, _) in expected.items()})
    done = subprocess.run(
        [peer_python("transformers4"), "-c", IN_VERSION_4], input=jobs, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    errors = {each.name: (load_file(each / "logits")["logits"] - expected[each][1]).abs().max() for each in expected}
    return {name: error for name, error in errors.items() if not error < 1e-4}


def with_positive_expert_biases(folder):
    """Version 4 gives the experts of a group that is ruled out the score 0, which would beat a negative one."""
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: each.abs() if "e_score" in name else each.clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_real_checkpoints(tmp_path):
    expected = {}
    for folder in (BUNDLED / "models").iterdir():
        convert(folder / "checkpoint", tmp_path / folder.name, to="hf")
        reference = load_file(folder / "logits.safetensors")
        expected[tmp_path / folder.name] = reference["input_ids"], reference["logits"]
    assert misread(expected) == {}


def test_drawn_models_with_their_own_config_and_with_a_new_one(tmp_path):
    expected = {}
    for model_type in CHOICES:
        for seed in range(4):
            source = draw_model(tmp_path / f"{model_type}-{seed}", model_type, seed)
            with_positive_expert_biases(source)
            try:
                convert(source, source / "megatron", to="torch_dist")
            except CheckpointError:
                continue
            kept, new = (source.with_name(f"{source.name}-{each}") for each in ("kept", "new"))
            for folder in (kept, new):
                convert(source / "megatron", folder, to="hf")
                expected[folder] = IDS, logits_of(source)
            config = json.loads((source / "config.json").read_text())
            config = hf_config(family_of(config), settings_of(config), {}, Ledger()) | {"pad_token_id": None}
            (new / "config.json").write_text(json.dumps(config))
    assert {folder.name.split("-")[0] for folder in expected} == set(CHOICES)
    assert misread(expected) == {}


def test_the_check_can_fail(tmp_path):
    """Version 4 does not read the RoPE base from a config as version 5 saves it."""
    source = draw_model(tmp_path / "as_saved", "llama", 0)
    config = json.loads((source / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 7.0}
    (source / "config.json").write_text(json.dumps(config))
    with torch.no_grad():
        assert list(misread({source: (IDS, logits_of(source))})) == ["as_saved"]
