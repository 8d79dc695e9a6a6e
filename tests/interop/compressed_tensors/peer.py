"""Quantize with the real llm-compressor, and measure in transformers. Runs in their environment: python peer.py JOBS

JOBS is a JSON list. Each job names a `model` folder and a JSON Lines file of `tokens`. With a `recipe`, the model is
calibrated on them and saved in the folder `output`. Without one, `output` gets the mean loss of each line, as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

#: SmoothQuant's default leaves the input of down_proj alone, which one step for all tokens cannot afford.
SMOOTHED = [
    (["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"),
    (["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"),
    (["re:.*down_proj"], "re:.*up_proj"),
]


def modifiers(preset, steps, group_size=None, static=False, kv_cache=False):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if group_size:
        scheme.weights.group_size = group_size
    elif preset == "W8A16":  # which has groups, where int8_wo has a step for each row
        scheme.weights = QuantizationArgs(num_bits=8, strategy="channel")
    if static:
        scheme.input_activations = QuantizationArgs(num_bits=8, strategy="tensor", observer="static_minmax")
    cache = QuantizationArgs(num_bits=8, type="float", strategy="tensor") if kv_cache else None
    what = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"], "kv_cache_scheme": cache}
    known = {
        "SmoothQuant": lambda: SmoothQuantModifier(smoothing_strength=0.8, mappings=SMOOTHED if static else None),
        "AWQ": AWQModifier,
        "GPTQ": lambda: GPTQModifier(**what),
        "nearest": lambda: QuantizationModifier(**what),
    }
    return [known[step]() for step in steps]


def quantize(model, windows, recipe, output):
    from llmcompressor import oneshot
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    torch.Tensor.pin_memory = lambda self: self  # AWQ pins its inputs for a GPU, which raises where there is none
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in windows]
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))  # oneshot wants one even for token ids
    oneshot(model, processor=unused, dataset=torch.utils.data.DataLoader(rows, 4), recipe=modifiers(**recipe))
    model.save_pretrained(output, save_compressed=True)


@torch.no_grad()
def losses(model, windows):
    return [model(row, labels=row).loss.item() for row in windows.split(1)]


def run(job):
    dtype = getattr(torch, job.get("dtype", "float32"))
    model, report = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    windows = torch.tensor([json.loads(line)["input_ids"] for line in Path(job["tokens"]).read_text().splitlines()])
    if "recipe" in job:
        quantize(model, windows, job["recipe"], job["output"])
    else:
        Path(job["output"]).write_text(json.dumps(losses(model.eval(), windows)))


if __name__ == "__main__":
    for each in json.loads(sys.argv[1]):
        run(each)
