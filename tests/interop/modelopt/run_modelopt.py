"""Quantize Hugging Face models with the real ModelOpt. Runs in its environment: python run_modelopt.py JOBS.json

Each job names a `source` folder, an `algorithm`, a safetensors file of `tokens` and an `output` folder. The tensor
"calibration" calibrates, and the perplexity on every other tensor is measured before the export changes any scale.
The output gets result.json and one export, tp<T>pp<P>/, for each of the job's `layouts`.
"""

import copy
import json
import sys
import time
from pathlib import Path

import modelopt
import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_tensorrt_llm_checkpoint
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

RECIPES = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "int8_sq": mtq.INT8_SMOOTHQUANT_CFG,
    "int4_awq": mtq.INT4_AWQ_CFG,
    "int8_wo": mtq.INT8_WEIGHT_ONLY_CFG,
}


def set_group_size(node, size):
    if isinstance(node, dict) and "block_sizes" in node:
        node["block_sizes"][-1] = size
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            set_group_size(child, size)


def recipe_of(job):
    recipe = copy.deepcopy(RECIPES[job["algorithm"]])
    set_group_size(recipe, job.get("group_size"))
    if job.get("kv_cache"):
        recipe["quant_cfg"] += copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])
    return recipe


def perplexity(model, windows):
    losses = [model(batch, labels=batch, use_cache=False).loss * len(batch) for batch in windows.split(4)]
    return (sum(losses) / len(windows)).exp().item()


@torch.no_grad()
def run(job):
    model = AutoModelForCausalLM.from_pretrained(job["source"], dtype=torch.float32).eval()
    model.config.rope_theta = model.config.rope_parameters["rope_theta"]  # the only place the exporter looks
    texts = load_file(job["tokens"])
    calibration = texts.pop("calibration")
    result = {"version": modelopt.__version__}

    def calibrate(model):
        for batch in calibration.split(4):
            model(batch, use_cache=False)

    if job["algorithm"]:
        wall, cpu = time.perf_counter(), time.process_time()
        mtq.quantize(model, recipe_of(job), calibrate)
        result |= {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    result["perplexity"] = {name: perplexity(model, windows) for name, windows in texts.items()}

    output = Path(job["output"])
    output.mkdir(parents=True, exist_ok=True)
    (output / "result.json").write_text(json.dumps(result))
    vocab_size = model.config.vocab_size
    for tp, pp in job.get("layouts", []):
        model.config.vocab_size = vocab_size  # an INT4 export leaves the padded size there, and the next would not pad
        dtype = getattr(torch, job.get("dtype", "float16"))
        export_tensorrt_llm_checkpoint(model, job.get("decoder", "llama"), dtype, output / f"tp{tp}pp{pp}", tp, pp)


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        run(each)
