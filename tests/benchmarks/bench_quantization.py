"""Quantize SmolLM2-135M-Instruct with the real ModelOpt and with Shardbook, and compare the rise in perplexity.

Both calibrate on the same tokens and are measured on the same others: a later part of the calibration's source, and an
unrelated text. ModelOpt is measured as its simulated model, before export. Shardbook is measured from the .qnemo.
"""

import argparse
import hashlib
import json
import platform
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

import shardbook
from benchmarks import models
from peers import ROOT, peer_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ROOT / "tests" / "interop" / "modelopt"
ALGORITHMS = ("fp8", "int8_sq", "int4_awq")
WINDOWS, LENGTH, GROUP_SIZE = 16, 256, 64
TEXTS = ("manual", "code")


def write_tokens(source, scratch):
    """The same windows twice: as tensors for ModelOpt, and as JSON Lines for Shardbook."""
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    manual = tokenizer.encode("\n".join(topics[key] for key in sorted(topics))).ids
    code = tokenizer.encode(Path(tarfile.__file__).read_text(encoding="utf-8")).ids
    streams = {"calibration": manual, "manual": manual[20_000:], "code": code[5_000:]}
    windows = {name: torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH) for name, ids in streams.items()}
    save_file(windows, scratch / "tokens.safetensors")
    for name, rows in windows.items():
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))


def run_modelopt(source, algorithm, scratch, cache):
    """Without an algorithm, this measures the source model in transformers."""
    tokens = scratch / "tokens.safetensors"
    inputs = [source.name.encode(), *(file.read_bytes() for file in (tokens, PEER / "requirements.txt"))]
    output = cache / f"{algorithm or 'source'}-{hashlib.sha256(b''.join(inputs)).hexdigest()[:12]}"
    if not (output / "result.json").exists():
        job = {"source": source, "algorithm": algorithm, "group_size": GROUP_SIZE, "tokens": tokens, "output": output}
        (scratch / "jobs.json").write_text(json.dumps([job], default=str))
        command = [peer_python("modelopt"), PEER / "run_modelopt.py", scratch / "jobs.json"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
    return json.loads((output / "result.json").read_text())


def perplexity(path, text, scratch):
    return shardbook.perplexity(path, text=scratch / f"{text}.jsonl", sequence_length=LENGTH, device="cpu").perplexity


def run_shardbook(source, algorithm, rounding, scratch):
    output, started = scratch / "model.qnemo", time.process_time()
    shardbook.quantize(
        source,
        output,
        algorithm=algorithm,
        calibration=scratch / "calibration.jsonl",
        sequence_length=LENGTH,
        group_size=GROUP_SIZE if algorithm == "int4_awq" else None,
        rounding=rounding,
        device="cpu",
        overwrite=True,
    )
    seconds = time.process_time() - started
    return {"cpu_seconds": seconds, "perplexity": {text: perplexity(output, text, scratch) for text in TEXTS}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--rounding", default="compensated")
    parser.add_argument("--cache", type=Path, help="a folder that keeps ModelOpt's results between runs")
    arguments = parser.parse_args()

    source = models.from_hub(MODEL)
    print(f"{MODEL} at {source.name[:12]}, Python {platform.python_version()}, {torch.get_num_threads()} thread(s)")
    with tempfile.TemporaryDirectory() as folder:
        scratch, behind = Path(folder), []
        cache = arguments.cache or scratch
        write_tokens(source, scratch)
        baseline = run_modelopt(source, None, scratch, cache)["perplexity"]
        print("Perplexity of the source:", ", ".join(f"{text} {baseline[text]:.4f}" for text in TEXTS))
        # The two tools are measured by different code, which has to agree on the model that both start from.
        torch.testing.assert_close(perplexity(source, TEXTS[0], scratch), baseline[TEXTS[0]], rtol=1e-4, atol=0)

        print(f"{'':<26}", *(f"{text:>7}" for text in TEXTS), " CPU seconds to quantize")
        for algorithm in arguments.algorithms:
            theirs = run_modelopt(source, algorithm, scratch, cache)
            ours = run_shardbook(source, algorithm, arguments.rounding, scratch)
            for tool, result in ((f"ModelOpt {theirs['version']}", theirs), ("Shardbook", ours)):
                ratios = (f"{result['perplexity'][text] / baseline[text]:7.4f}" for text in TEXTS)
                print(f"{algorithm:<9} {tool:<16}", *ratios, f"{result['cpu_seconds']:5.0f}", flush=True)
            behind += [f"{algorithm} on {t}" for t in TEXTS if ours["perplexity"][t] > theirs["perplexity"][t]]
    if behind:
        raise SystemExit(f"Worse than ModelOpt: {', '.join(behind)}")


if __name__ == "__main__":
    main()
