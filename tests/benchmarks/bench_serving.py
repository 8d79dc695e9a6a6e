"""Quantize SmolLM2-135M-Instruct with llm-compressor and with `quantize --to hf`, and measure both in transformers.

Both calibrate on the same tokens. Every saved folder is loaded in float32 and given the same windows of a text that
played no part in choosing Shardbook's methods: keep it so, and tune on those of bench_quantization.py.
"""

import argparse
import difflib
import hashlib
import json
import math
import pickletools
import platform
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

import shardbook
from benchmarks import models
from peers import ROOT, peer_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ROOT / "tests" / "interop" / "compressed_tensors"
WINDOWS, LENGTH, GROUP_SIZE = 16, 256, 64
#: llm-compressor's recipes for the scheme of each of our algorithms.
RECIPES = {
    "fp8": [{"preset": "FP8", "steps": ["nearest"]}],
    "int8_sq": [{"preset": "W8A8", "steps": ["SmoothQuant", "GPTQ"], "static": True}],
    "int8_wo": [{"preset": "W8A16", "steps": ["GPTQ"]}],
    "int4_awq": [
        {"preset": "W4A16", "steps": ["GPTQ"], "group_size": GROUP_SIZE},
        {"preset": "W4A16", "steps": ["AWQ", "GPTQ"], "group_size": GROUP_SIZE},
    ],
}
#: What it would usually be asked for instead: a step for each token, found at run time. We do not write this scheme.
OTHER_SCHEMES = {"int8_sq": [{"preset": "W8A8", "steps": ["SmoothQuant", "GPTQ"]}]}


def write_tokens(source, folder):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    texts = {
        "calibration": ["\n".join(topics[key] for key in sorted(topics))],
        "held_out": [Path(module.__file__).read_text(encoding="utf-8") for module in (pickletools, difflib)],
    }
    for name, parts in texts.items():
        rows = torch.tensor([tokenizer.encode(part).ids[: WINDOWS * LENGTH] for part in parts]).view(-1, LENGTH)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    return [folder / f"{name}.jsonl" for name in texts]


def run_peer(**job):
    command = [peer_python(PEER.name), PEER / "peer.py", json.dumps([job], default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def losses(model, text, output):
    """The mean loss of each window, in transformers."""
    if not output.exists():
        run_peer(model=model, tokens=text, output=output)
    return torch.tensor(json.loads(output.read_text()), dtype=torch.float64)


def their_losses(source, recipe, calibration, text, cache):
    """Without a recipe, those of the source."""
    files = (calibration, text, PEER / "requirements.txt")
    key = hashlib.sha256(b"".join([f"{source.name}{recipe}".encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]
    if recipe and not (cache / f"{key}.json").exists():
        run_peer(model=source, tokens=calibration, recipe=recipe, output=cache / key)
    return losses(cache / key if recipe else source, text, cache / f"{key}.json")


def ratio(first, second):
    """The ratio of two perplexities, and its standard error from the differences between the same windows."""
    differences = first - second
    value = differences.mean().exp().item()
    return value, value * differences.std().item() / math.sqrt(len(differences))


def shown(first, second):
    return "{:.4f} ± {:.4f}".format(*ratio(first, second))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--cache", type=Path, help="a folder that keeps llm-compressor's results between runs")
    arguments = parser.parse_args()

    source = models.from_hub(MODEL)
    print(f"{MODEL} at {source.name[:12]}, Python {platform.python_version()},", *pins())
    with tempfile.TemporaryDirectory() as folder:
        scratch, failures = Path(folder), []
        cache = arguments.cache or scratch
        calibration, text = write_tokens(source, scratch)
        baseline = their_losses(source, None, calibration, text, cache)
        print(f"Perplexity of the source: {shown(baseline, 0)}")
        print(f"{'':<44} {'over the source':<17} Shardbook over it")
        for algorithm in arguments.algorithms:
            output, common = scratch / algorithm, {"sequence_length": LENGTH, "device": "cpu"}
            group_size = GROUP_SIZE if algorithm == "int4_awq" else None
            shardbook.quantize(
                source, output, to="hf", algorithm=algorithm, calibration=calibration, group_size=group_size, **common
            )
            ours = losses(output, text, scratch / f"{algorithm}.json")
            agreement = shardbook.perplexity(output, text=text, **common).perplexity / ours.mean().exp().item()
            print(f"{algorithm:<9} {'Shardbook':<34} {shown(ours, baseline)}", flush=True)
            print(f"{'':<9} `shardbook perplexity` gives {agreement:.5f} times what transformers does")
            if abs(agreement - 1) > 0.005:
                failures.append(f"`shardbook perplexity` disagrees with transformers on {algorithm}")
            for recipe in RECIPES[algorithm] + OTHER_SCHEMES.get(algorithm, []):
                theirs = their_losses(source, recipe, calibration, text, cache)
                name = " + ".join(recipe["steps"]) + ("" if recipe in RECIPES[algorithm] else ", other scheme")
                print(f"{'':<9} {name:<34} {shown(theirs, baseline)}   {shown(ours, theirs)}", flush=True)
                value, error = ratio(ours, theirs)
                if recipe in RECIPES[algorithm] and value - 1 > 2 * error:
                    failures.append(f"{algorithm} is worse than {name} by more than two standard errors")
    if failures:
        raise SystemExit("\n".join(failures))


def pins():
    return (PEER / "requirements.txt").read_text().split()


if __name__ == "__main__":
    main()
