"""What the tests ask of the real peft. It runs in the peer's environment, and nothing of Shardbook's has a part in it.

python by_peft.py samples FOLDER       writes tests/data/corpus/adapters/peft_* again
python by_peft.py logits BASE ADAPTER LOGITS_FILE ...    prints the largest error for each such triple
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 24, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4, "bos_token_id": 1}
SIZES |= {"eos_token_id": 2, "max_position_embeddings": 16}
LLAMA = {"model_type": "llama", "intermediate_size": 12, "num_key_value_heads": 2}
TIED, BIASED = LLAMA | {"tie_word_embeddings": True}, LLAMA | {"attention_bias": True}
PER_MODULE = {
    "rank_pattern": {"v_proj": 3, r"^model\.layers\.1\.mlp.*": 1},
    "alpha_pattern": {"1.self_attn.q_proj": 20},
}
UNTIED, HEAD_TOO = {"tie_word_embeddings": False}, ["dense", "embed_out", "lm_head"]
#: The base's config, the adapter's, and what else is done.
CASES = {
    "plain": (LLAMA, {"target_modules": "all-linear"}, {"dtype": torch.bfloat16}),
    "ranks": (LLAMA, {"target_modules": "all-linear", "use_rslora": True, **PER_MODULE}, {}),
    "trained_modules": (
        LLAMA,
        {"modules_to_save": ["lm_head", "norm"], "target_modules": ["embed_tokens", "q_proj"]},
        {},
    ),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}, {"safe_serialization": False}),
    "tied_head": (TIED, {"target_modules": ["lm_head", "q_proj"]}, {}),
    "tied_trained_embedding": (TIED, {"modules_to_save": ["embed_tokens"]}, {}),
    "tied_together": (TIED, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}, {}),
    "tied_trained_together": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    "tied_new_tokens": (TIED, {}, {"tokens": 27}),
    "new_tokens_trained": (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"tokens": 27}),
    "renamed_on_loading": ({"model_type": "gpt_neox", "intermediate_size": 12}, {"target_modules": HEAD_TOO}, {}),
    "conv1d_and_linear": ({"model_type": "openai-gpt", **UNTIED}, {"target_modules": ["attn.c_proj", "lm_head"]}, {}),
    "gpt2": ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_proj"]}, {}),
    "no_table": ({"model_type": "opt", "ffn_dim": 12, "word_embed_proj_dim": 8}, {}, {}),
}


def randomise(parameters):
    for each in parameters:
        each.data.copy_(torch.randn(each.shape) * 0.3)


def write_case(folder, fields, lora, dtype=torch.float32, tokens=None, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    randomise(model.parameters())
    model.save_pretrained(folder / "base")
    (folder / "base" / "generation_config.json").unlink()
    if tokens:
        model.resize_token_embeddings(tokens)
        saving["save_embedding_layers"] = True
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **lora)).eval()
    randomise(each for each in model.parameters() if each.requires_grad)
    model.save_pretrained(folder / "checkpoint", **saving)
    (folder / "checkpoint" / "README.md").unlink()
    input_ids = torch.randint(tokens or config.vocab_size, (2, 8))
    with torch.no_grad():
        logits = model.float()(input_ids).logits
    save_file({"input_ids": input_ids, "logits": logits}, folder / "logits.safetensors")
    restore(model, dtype)
    merged = {name: each.clone() for name, each in model.merge_and_unload().state_dict().items()}
    save_file(merged, folder / "expected.safetensors")
    about = {"writer": f"peft {peft.__version__}", "logits.safetensors": "the model with its adapter, in float32"}
    about["expected.safetensors"] = "the result of merge_and_unload"
    (folder / "about.json").write_text(json.dumps(about, indent=1) + "\n")


def restore(model, dtype):
    """peft keeps the factors in float32, whatever the base has."""
    for name, each in model.named_parameters():
        each.data = each.data if "lora_" in name else each.data.to(dtype)


def largest_error(base, adapter, logits_file):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected).*")
        model = peft.PeftModel.from_pretrained(model, adapter).eval()
    expected = load_file(logits_file)
    with torch.no_grad():
        return float((model(expected["input_ids"]).logits - expected["logits"]).abs().max())


if __name__ == "__main__":
    job, *paths = sys.argv[1:]
    if job == "logits":
        print(json.dumps([largest_error(*paths[start : start + 3]) for start in range(0, len(paths), 3)]))
    else:
        for name, (fields, lora, options) in CASES.items():
            shutil.rmtree(Path(paths[0], f"peft_{name}"), ignore_errors=True)
            write_case(Path(paths[0], f"peft_{name}"), fields, lora, **options)
