"""A simulation of DeepSeek-V3 as it is published: every tensor's name, shape and dtype, in sparse files of zeros.

It times `inspect`, and `convert` until its first tensor bytes are written, each as a whole process.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.saving.running import STORAGE, record

HIDDEN, VOCABULARY, LAYERS, DENSE_LAYERS, EXPERTS, SHARDS = 7168, 129280, 61, 3, 256, 163
PUBLISHED_TENSORS = 91_991
CONFIG = json.loads("""{
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "torch_dtype": "bfloat16",
    "hidden_size": 7168, "vocab_size": 129280, "num_hidden_layers": 61, "num_nextn_predict_layers": 1,
    "intermediate_size": 18432, "first_k_dense_replace": 3, "moe_layer_freq": 1, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "norm_topk_prob": true, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "attention_bias": false,
    "hidden_act": "silu", "rms_norm_eps": 1e-06, "tie_word_embeddings": false,
    "max_position_embeddings": 163840, "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
                     "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                            "weight_block_size": [128, 128]}
}""")
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
JOBS = {
    "inspect": "print(shardbook.inspect(source))",
    "convert --to megatron_lm": "shardbook.convert(source, output, to='megatron_lm', progress=stop)",
    "convert --to hf --dtype bfloat16": "shardbook.convert(source, output, to='hf', dtype='bfloat16', progress=stop)",
}
PROGRAM = """
import os, sys, shardbook
from benchmarks.contestants import mebibytes
def stop(*_):
    print(mebibytes("VmHWM"), flush=True)
    os._exit(0)
source, output = sys.argv[1:]
{}
stop()
"""


def tensors():
    """The name, dtype and shape of each tensor."""

    def plain(name, *shape):
        return [(f"{name}.weight", "BF16", shape)]

    def fp8(name, *shape):
        blocks = [math.ceil(length / 128) for length in shape]
        return [(f"{name}.weight", "F8_E4M3", shape), (f"{name}.weight_scale_inv", "F32", blocks)]

    def mlp(name, width):
        shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
        return [each for part, shape in shapes.items() for each in fp8(f"{name}.{part}_proj", *shape)]

    attention = {"q_a_proj": (1536, HIDDEN), "q_b_proj": (24576, 1536), "o_proj": (HIDDEN, 16384)}
    attention |= {"kv_a_proj_with_mqa": (576, HIDDEN), "kv_b_proj": (32768, 512)}
    norms = {"self_attn.q_a": 1536, "self_attn.kv_a": 512, "input": HIDDEN, "post_attention": HIDDEN}
    yield from plain("model.embed_tokens", VOCABULARY, HIDDEN)
    for number in range(LAYERS + 1):  # the last predicts a second token
        layer = f"model.layers.{number}"
        for name, shape in attention.items():
            yield from fp8(f"{layer}.self_attn.{name}", *shape)
        for name, width in norms.items():
            yield from plain(f"{layer}.{name}_layernorm", width)
        if number < DENSE_LAYERS:
            yield from mlp(f"{layer}.mlp", 18432)
            continue
        yield from plain(f"{layer}.mlp.gate", EXPERTS, HIDDEN)
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", (EXPERTS,)
        for expert in ("shared_experts", *(f"experts.{each}" for each in range(EXPERTS))):
            yield from mlp(f"{layer}.mlp.{expert}", 2048)
    for name in ("model.norm", f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.shared_head.norm"):
        yield from plain(name, HIDDEN)
    for name in ("lm_head", f"{layer}.embed_tokens", f"{layer}.shared_head.head"):
        yield from plain(name, VOCABULARY, HIDDEN)
    yield from plain(f"{layer}.eh_proj", HIDDEN, 2 * HIDDEN)


def write_model(folder):
    listed, weight_map, total = list(tensors()), {}, 0
    if len(listed) != PUBLISHED_TENSORS:
        raise SystemExit(f"The published model has {PUBLISHED_TENSORS} tensors, and this one {len(listed)}.")
    folder.mkdir()
    for number in range(SHARDS):
        shard, header, size = f"model-{number + 1:05}-of-{SHARDS:06}.safetensors", {}, 0
        for name, dtype, shape in listed[number * len(listed) // SHARDS : (number + 1) * len(listed) // SHARDS]:
            offsets = [size, size := size + ITEM_BYTES[dtype] * math.prod(shape)]
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}, shard
        text, total = json.dumps(header).encode(), total + size
        with open(folder / shard, "wb") as file:
            file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return total


def run(code, source, output):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(code), source, output], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, float(done.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=STORAGE["tmpfs"]) as scratch:
        print(f"{write_model(source := Path(scratch, 'model')) / 1e9:.1f} GB")
        results = {}
        for job, code in JOBS.items():
            runs = [run(code, source, Path(scratch, "output")) for _ in range(arguments.rounds)]
            seconds, mebibytes = map(statistics.median, zip(*runs, strict=True))
            results[job] = {"seconds": round(seconds, 1), "mebibytes": round(mebibytes)}
            print(f"{job:<34}", results[job], flush=True)
    record(arguments.json, {"DeepSeek-V3, simulated": results})


if __name__ == "__main__":
    main()
