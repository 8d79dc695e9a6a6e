"""Run every command on a job and on one ten times its size, in each of bytes, tensors, chunks, experts and files.

It prints the ratios of CPU time, and fails if a command grows faster than its job.
"""

import argparse
import ctypes
import itertools
import json
import shutil
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import shardbook
from benchmarks.saving.running import STORAGE, record
from shardbook import dist_checkpointing
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.gc_pause import without_collections

GROWTH = 10
#: Linear work gives up to 10, and somewhat more once it outgrows the caches. Quadratic work tends to 100.
MOST_RATIO = 20
#: A shorter time is mostly noise, and counts as this long.
LEAST_SECONDS = 0.01
TARGETS = {
    "hf": "out",
    "torch_dist": "out",
    "zarr": "out",
    "megatron_lm": "out",
    "nemo": "out.nemo",
    "ckpt": "out.ckpt",
}
HIDDEN = 64
M_MMAP_THRESHOLD = -3


def write_model(folder, layers=1, ffn=64, vocabulary=64, experts=0, file_each=False):
    """A Llama or, with experts, a Mixtral. Returns its folder."""
    config = {"model_type": "mixtral" if experts else "llama", "num_hidden_layers": layers, "hidden_size": HIDDEN}
    config |= {"intermediate_size": ffn, "vocab_size": vocabulary, "num_attention_heads": 4, "num_key_value_heads": 4}
    config |= {"max_position_embeddings": 64, "tie_word_embeddings": False, "dtype": "bfloat16"}
    layer = {f"self_attn.{each}_proj": (HIDDEN, HIDDEN) for each in "qkvo"}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    mlp = (ffn, HIDDEN), (HIDDEN, ffn), (ffn, HIDDEN)
    if experts:
        config["num_local_experts"], layer["block_sparse_moe.gate"] = experts, (experts, HIDDEN)
        layer |= {f"block_sparse_moe.experts.{n}.w{at + 1}": mlp[at] for n in range(experts) for at in range(3)}
    else:
        layer |= dict(zip(("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj"), mlp, strict=True))
    shapes = {"model.embed_tokens": (vocabulary, HIDDEN), "lm_head": (vocabulary, HIDDEN), "model.norm": (HIDDEN,)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    tensors = {f"{name}.weight": torch.rand(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if file_each:
        files = {name: f"model-{n + 1:05d}-of-{len(tensors):05d}.safetensors" for n, name in enumerate(tensors)}
        for name, file in files.items():
            save_file({name: tensors[name]}, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def sharded(path, pieces=1):
    """The tensors of a checkpoint as a sharded state dict, with the embedding in so many `pieces`."""
    shards = []
    for key, tensor in shardbook.open(path).tensors.items():
        parts = tensor.read().chunk(pieces if "embed" in key else 1)
        shards += [ShardedTensor.from_rank_offsets(key, part, (0, n, len(parts))) for n, part in enumerate(parts)]
    return dict(enumerate(shards))


def reading(path, out):
    """The commands that take a model of any format."""
    return {
        "inspect": partial(shardbook.inspect, path, tensors=""),
        "verify": partial(verify, path),
        "diff": partial(shardbook.diff, path, path),
        "average": partial(shardbook.average, [path, shutil.copytree(path, f"{path}-twin")], out / "mean"),
    }


def verify(path):
    if not (report := shardbook.verify(path)).ok:
        raise RuntimeError(report.errors)


def converting(path, out, targets):
    commands = {}
    for to in targets:
        commands[f"convert to {to}"] = partial(shardbook.convert, path, out / to / TARGETS[to], to=to)
        commands[f"verify that {to}"] = partial(verify, out / to / TARGETS[to])
    commands["convert to nemo, TP2"] = partial(shardbook.convert, path, out / "ranks.nemo", to="nemo", tp=2)
    commands["convert that to hf"] = partial(shardbook.convert, out / "ranks.nemo", out / "back", to="hf")
    return commands


def on_hf(path, out, dense=True):
    commands = reading(path, out) | converting(path, out, TARGETS)
    if dense:
        (text := path.parent / "text.jsonl").write_text(json.dumps({"input_ids": list(range(32))}))
        commands["quantize"] = partial(shardbook.quantize, path, out / "model.qnemo", algorithm="int8_wo")
        commands["quantize to hf"] = partial(shardbook.quantize, path, out / "int8", algorithm="int8_wo", to="hf")
        commands["perplexity"] = partial(shardbook.perplexity, path, text=text)
    return {f"hf: {name}": command for name, command in commands.items()}


def on_distributed(hf, out, pieces=1, backend="torch_dist"):
    whole, path = hf.parent / "whole", hf.parent / backend
    shardbook.convert(hf, whole, to="megatron_lm")  # whose common state describes the model
    dist_checkpointing.save(sharded(whole, pieces) | shardbook.open(whole).common, path, (backend, 1))
    commands = reading(path, out / backend) | converting(path, out / backend, ["hf", "torch_dist"])
    commands["join"] = partial(shardbook.join, [path], out / "joined")
    state = sharded(hf, pieces)  # Megatron stacks its layers and experts, and here each has a key
    commands["save"] = partial(dist_checkpointing.save, state, out / "saved", (backend, 1))
    commands["load"] = partial(dist_checkpointing.load, state, out / "saved")
    commands["load whole"] = partial(dist_checkpointing.load_plain_tensors, out / "saved")
    return {f"{backend}: {name}": command for name, command in commands.items()}


def on_run(run, out, saves):
    for step in range(1, saves + 1):
        state = {"w": ShardedTensor.from_rank_offsets("w", torch.rand(4)), "iteration": step}
        dist_checkpointing.save(state, run / f"iter_{step:07d}")
    (run / "latest_checkpointed_iteration.txt").write_text(str(saves))
    return {
        "run: latest": partial(shardbook.latest, run),
        "run: average": partial(shardbook.average, sorted(run.glob("iter_*")), out / "run mean"),
        "run: prune": partial(shardbook.prune, run, 1),
    }


def commands_for(dimension, scale, folder):
    """Build the inputs, and return each command by name. Later ones may read what earlier ones wrote."""
    hf, out = folder / "hf", folder / "out"
    if dimension == "chunks":
        return on_distributed(write_model(hf, vocabulary=1024 * scale), out, pieces=1024 * scale)
    if dimension == "files":
        write_model(hf, layers=12 * scale, vocabulary=256 * scale, file_each=True)
        commands = on_hf(hf, out) | on_distributed(hf, out, pieces=256 * scale, backend="zarr")
        return commands | on_run(folder / "run", out, 20 * scale)
    sizes = {
        "bytes": {"ffn": 16_384 * scale, "vocabulary": 16_384 * scale},
        "tensors": {"layers": 32 * scale},
        "experts": {"layers": 2, "experts": 64 * scale},
    }
    write_model(hf, **sizes[dimension])
    return on_hf(hf, out, dense=dimension != "experts") | on_distributed(hf, out)


def seconds_of(dimension, scale):
    seconds = {}
    with tempfile.TemporaryDirectory(dir=STORAGE["tmpfs"]) as scratch:
        for name, command in commands_for(dimension, scale, Path(scratch)).items():
            with without_collections():  # a full collection would be charged to whichever command it fell in
                started = time.process_time()
                command()
                seconds[name] = time.process_time() - started
    return seconds


def turn(dimension):
    """For each command, the ratio of its times and the two times."""
    small, large = seconds_of(dimension, 1), seconds_of(dimension, GROWTH)
    return {name: (large[name] / max(small[name], LEAST_SECONDS), small[name], large[name]) for name in small}


def main():
    dimensions = ["bytes", "tensors", "chunks", "experts", "files"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", nargs="+", choices=dimensions, default=dimensions)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # idle threads would spin, and be counted
    # Left alone, glibc reuses blocks of up to 32 MiB and maps larger ones afresh, so only the large job would pay for
    # new pages. That is one step in the cost of a byte, and no growth.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    warnings.filterwarnings("ignore", ".*tokenizer")
    ratios = {}
    for dimension in arguments.dimensions:
        seconds_of(dimension, 1)  # this turn pays for imports
        rows = turn(dimension)
        if max(rows.values())[0] > MOST_RATIO:  # a busy machine seldom slows the same command twice
            rows = {name: min(rows[name], row) for name, row in turn(dimension).items()}
        ratios[dimension] = {name: round(row[0], 1) for name, row in rows.items()}
        print(f"{GROWTH} times the {dimension}")
        for name, (ratio, small, large) in rows.items():
            print(f"  {name:<36}{small:7.3f} s {large:7.3f} s {ratio:6.1f}x", flush=True)
    record(arguments.json, {"growth": ratios})
    named = ([f"{name}, in {key}" for name in each if each[name] > MOST_RATIO] for key, each in ratios.items())
    if too_fast := list(itertools.chain(*named)):
        sys.exit(f"These grow faster than the job: {'; '.join(too_fast)}.")


if __name__ == "__main__":
    main()
