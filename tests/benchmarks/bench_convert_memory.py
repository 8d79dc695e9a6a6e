"""Measure the peak memory of `shardbook convert` on a large Llama, through each format and back, and of an edit.

At the default size the model is 4 GiB and its largest stacked tensor 1 GiB. Each step is the real command in a process
of its own, and its peak is the kernel's count. This script imports no torch, and checks the last step's bytes itself.
"""

import argparse
import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

MIB = 1 << 20
HIDDEN, FFN, HEADS = 2048, 4096, 16
ALLOWANCE_MIB = 128
#: Each step converts the output of the one before.
STEPS = [
    "--to torch_dist",
    "--to zarr",
    "--to nemo",
    "--to nemo --tp 2 --pp 2",
    "--to ckpt",
    "--to hf --max-shard-size 1GB",
]


#: Drops the first two layers and adds 100 tokens. Its arguments are the source, the output and the memory limit.
EDIT = """
import re, sys, torch, shardbook
from shardbook.tensors import concatenate

model, tensors = shardbook.open(sys.argv[1]), {}
for name, tensor in model.tensors.items():
    if not (layer := re.search(r"\\d+", name)):
        rows = torch.zeros(100 if len(tensor.shape) == 2 else 0, *tensor.shape[1:], dtype=tensor.dtype)
        tensors[name] = concatenate([tensor, rows])
    elif int(layer[0]) >= 2:
        tensors[name.replace(layer[0], str(int(layer[0]) - 2))] = tensor
sizes = {"num_hidden_layers": model.config["num_hidden_layers"] - 2, "vocab_size": model.config["vocab_size"] + 100}
edited = model.edit(tensors=tensors, config=model.config | sizes)
shardbook.convert(edited, sys.argv[2], to="hf", max_memory=sys.argv[3])
"""


def edited_crcs(crcs, layers):
    """The CRCs that `EDIT` should give."""
    expected = {name: zlib.crc32(bytes(2 * 100 * HIDDEN), crc) for name, crc in crcs.items() if "layers" not in name}
    expected["model.norm.weight"] = crcs["model.norm.weight"]
    kinds = [name.removeprefix("model.layers.0.") for name in crcs if name.startswith("model.layers.0.")]
    for layer, kind in itertools.product(range(layers - 2), kinds):
        expected[f"model.layers.{layer}.{kind}"] = crcs[f"model.layers.{layer + 2}.{kind}"]
    return expected


def llama(gib):
    """A config and the shapes of its weights: a quarter of the bytes are in the MLPs' first matrices."""
    layers = 2 * max(1, round(4 * gib))
    vocabulary = 6144 * layers
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_attention_heads": HEADS,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    layer = {f"self_attn.{each}_proj": (HIDDEN, HIDDEN) for each in "qkvo"}
    layer |= {"mlp.gate_proj": (FFN, HIDDEN), "mlp.up_proj": (FFN, HIDDEN), "mlp.down_proj": (HIDDEN, FFN)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes = {"model.embed_tokens": (vocabulary, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (vocabulary, HIDDEN)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def blocks(size):
    return (min(MIB, size - start) for start in range(0, size, MIB))


def write_model(folder, config, shapes):
    """Write random bfloat16 weights, and return the CRC of each."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    generator = random.Random(0)
    pool, crcs, text = memoryview(generator.randbytes(2 * MIB)), dict.fromkeys(shapes, 0), json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            for length in blocks(2 * math.prod(shape)):
                block = pool[generator.randrange(MIB) :][:length]
                file.write(block)
                crcs[name] = zlib.crc32(block, crcs[name])
        os.fsync(file.fileno())
    return crcs


def read_crcs(folder):
    crcs = {}
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for (start, stop), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
                for length in blocks(stop - start):
                    crcs[name] = zlib.crc32(file.read(length), crcs.get(name, 0))
    return crcs


def measure(*arguments):
    """The peak resident MiB and the seconds of a Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise SystemExit(output.read())
    return usage.ru_maxrss / 1024, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="the size of the model, in steps of 0.25")
    parser.add_argument("--max-memory", type=int, default=256, metavar="MIB")
    parser.add_argument("--folder", default="/var/tmp", help="on a disk, with room for twice the model")
    arguments = parser.parse_args()

    config, shapes = llama(arguments.gib)
    gib = 2 * sum(map(math.prod, shapes.values())) / 2**30
    largest = 2 * config["num_hidden_layers"] * 2 * FFN * HIDDEN / 2**30
    baseline, startup = measure("-c", "import shardbook.cli.main, shardbook.tools.convert.conversion")
    limit, peaks = arguments.max_memory + ALLOWANCE_MIB, []
    print(
        f"{gib:.2f} GiB, largest stacked tensor {largest:.2f} GiB; importing takes {baseline:.0f} MiB, {startup:.1f} s"
    )
    print(f"{'beyond importing':32}{'MiB':>6}{'s/GiB':>8}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        source = Path(scratch, "source")
        expected = write_model(source, config, shapes)
        for number, step in enumerate(STEPS):
            output = Path(scratch, f"step{number}")
            options = [*step.split(), "--max-memory", f"{arguments.max_memory}MiB"]
            peak, seconds = measure("-m", "shardbook", "convert", source, output, *options)
            peaks.append(peak - baseline)
            print(f"{step:32}{peaks[-1]:6.0f}{(seconds - startup) / gib:8.2f}", flush=True)
            shutil.rmtree(source) if source.is_dir() else source.unlink()
            source = output
        if read_crcs(source) != expected:
            raise SystemExit("The weights did not come back bit for bit.")
        peak, seconds = measure("-c", EDIT, source, output := Path(scratch, "edited"), f"{arguments.max_memory}MiB")
        peaks.append(peak - baseline)
        print(f"{'drop 2 layers, add 100 tokens':32}{peaks[-1]:6.0f}{(seconds - startup) / gib:8.2f}")
        if read_crcs(output) != edited_crcs(expected, config["num_hidden_layers"]):
            raise SystemExit("The edited weights are not the expected ones.")
    print(f"Every weight came back bit for bit. The highest peak is {max(peaks):.0f} MiB; the target is {limit} MiB.")
    if max(peaks) > limit:
        raise SystemExit("The target was missed.")


if __name__ == "__main__":
    main()
