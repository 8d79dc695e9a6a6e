"""Write the Megatron-Bridge and NeMo cases of tests/data/corpus/adapters again.

PYTHONPATH=tests python tests/interop/peft/make_megatron_samples.py [CASE...]

Each base is a Hugging Face folder. Bridge imports it itself. For NeMo, Shardbook converts it.
"""

import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import sentencepiece
import torch
import yaml
from safetensors.torch import save_file

import shardbook
from corpus import BUNDLED
from real_megatron import bridge, server
from tiny_models import save_model

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 4,
    "head_dim": 4,
    "norm_topk_prob": True,
}
#: The model, TP, EP, and the adapter's class and options.
BRIDGE = {
    "bridge_tp2": ("llama", {}, 2, 1, "LoRA", {}),
    "bridge_canonical": ("llama", {}, 1, 1, "CanonicalLoRA", {}),
    "bridge_experts_ep2": ("qwen3_moe", EXPERTS, 1, 2, "LoRA", {"normalize_moe_lora": True}),
}
IDS = torch.randint(3, 32, (1, 12), generator=torch.Generator().manual_seed(0))
SCRIPTED = "The factors are seeded random numbers. Transformer Engine was a stand-in, and the ranks ran on CPUs."


def by_bridge(case, scratch, model_type, fields, tp, ep, kind, options):
    base = save_model(case / "base", model_type, **SIZES, **fields)
    bridge().call("bridge.import_model", 1, base, scratch / "base")
    saved, options = scratch / "base/iter_0000000", {"dim": 4, "alpha": 6, **options}
    arguments = saved, base, case / "checkpoint", IDS, tp, ep, kind, options
    logits, record = bridge().call("bridge.train_lora", tp * ep, *arguments)
    model = yaml.safe_load((saved / "run_config.yaml").read_text())["model"]
    (case / "checkpoint/run_config.yaml").write_text(yaml.safe_dump({"model": model, "peft": record}))
    scripted = "run_config.yaml has the model section that Bridge wrote for the base, and the adapter's own fields."
    return logits, {"writer": "Megatron-Bridge 0.6.2", "scripted": [SCRIPTED, scripted]}


def by_nemo(case, scratch):
    pieces, options = io.BytesIO(), {"vocab_size": 32, "model_type": "bpe", "minloglevel": 2}
    text = iter(["a tensor is a set of boxes in a file"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_writer=pieces, normalization_rule_name="identity", **options
    )
    (scratch / "tokenizer.model").write_bytes(pieces.getvalue())
    base = save_model(case / "base", **SIZES)
    shardbook.convert(base, scratch / "base.nemo", to="nemo", tp=2, tokenizer=scratch / "tokenizer.model")
    nemo = server("nemo_gpt", "engine", "nemo_gpt")
    logits = nemo.call("nemo_gpt.train_lora", 2, scratch / "base.nemo", case / "checkpoint.nemo", IDS)
    return logits, {"writer": "NeMo 2.3.2", "scripted": [SCRIPTED]}


if __name__ == "__main__":
    for name in sys.argv[1:] or [*BRIDGE, "nemo1_tp2"]:
        shutil.rmtree(case := BUNDLED.absolute() / "adapters" / name, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            logits, about = (
                by_bridge(case, Path(scratch), *BRIDGE[name]) if name in BRIDGE else by_nemo(case, Path(scratch))
            )
        (case / "base/generation_config.json").unlink()
        save_file({"input_ids": IDS, "logits": logits.contiguous()}, case / "logits.safetensors")
        about["logits.safetensors"] = "Megatron's model with its adapter, in float32"
        (case / "about.json").write_text(json.dumps(about, indent=1) + "\n")
