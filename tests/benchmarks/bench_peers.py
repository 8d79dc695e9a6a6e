"""Time the `shardbook` command beside Megatron-Bridge, peft and mergekit, as whole processes on tmpfs.

The two contenders take turns, and their first outputs must agree. Start-up lasts until the imports are done, and work
until the output is written; the rest of the whole is Python's exit. Peak memory includes the pages of mapped files,
so the peak without them, which is sampled, is given too.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import shardbook
from benchmarks import contestants, models
from benchmarks.saving.running import STORAGE, record
from peers import peer_python

PEERS = {"bridge": "megatron_bridge", "peft": "peft", "mergekit": "mergekit"}
NAMES = {"shardbook": "Shardbook", "bridge": "Megatron-Bridge", "peft": "peft", "mergekit": "mergekit"}
#: The peers are installed without bytecode, and must be able to keep what they compile.
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "HF_HUB_OFFLINE": "1"}
RANK = 16
EXACT = {"rtol": 0, "atol": 0}
#: One step of bf16. The peers also round what they add, which shows where a sum is near zero.
ROUNDED = {"rtol": 2**-7, "atol": 1e-4}


def run(program, *arguments):
    python = peer_python(PEERS[program]) if program in PEERS else sys.executable
    command, anonymous = [python, "-P", contestants.__file__, program, *arguments], 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=ENVIRONMENT)
        while process.poll() is None:
            anonymous = max(anonymous, contestants.mebibytes("RssAnon", process.pid))
            time.sleep(0.01)
        seconds = time.monotonic() - started
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{NAMES[program]} failed:\n{errors.read()[-4000:]}")
        report = json.loads(output.readlines()[-1])
    times = {"seconds": seconds, "startup": report["imported"] - started, "work": report["done"] - report["imported"]}
    return times | {"work_cpu": report["cpu"], "mebibytes": report["mebibytes"], "anonymous": anonymous}


#: Only imports, so that nobody is timed compiling its modules or fetching them from the disk.
warm_up = functools.cache(run)


def with_tokenizer(folder):
    """Bridge's export needs one."""
    Tokenizer(WordLevel({"<unk>": 0}, "<unk>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def write_adapter(folder, base):
    shapes = {name: each.shape for name, each in shardbook.open(base).tensors.items() if "_proj." in name}
    factors, generator = {}, torch.Generator().manual_seed(0)
    for name, (rows, columns) in shapes.items():
        for factor, shape in {"A": (RANK, columns), "B": (rows, RANK)}.items():
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
            factors[key] = 0.02 * torch.randn(shape, generator=generator)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 2 * RANK}
    config["target_modules"] = sorted({name.split(".")[-2] for name in shapes})
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


# A job writes its inputs, and returns our arguments, the peer's command, and how closely their outputs must agree.


def importing(model, scratch, output, gibibytes):
    source = with_tokenizer(model(scratch / "hf", gibibytes))
    return ["convert", source, output, "--to", "megatron_lm"], ["bridge", "import", source, output], EXACT


def exporting(model, scratch, output, gibibytes):
    source, saved = with_tokenizer(model(scratch / "hf", gibibytes)), scratch / "megatron"
    run("bridge", "import", source, saved)
    return ["convert", saved, output, "--to", "hf"], ["bridge", "export", saved, source, output], EXACT


def merging(scratch, output, gibibytes):
    base = models.dense(scratch / "base", gibibytes)
    adapter = write_adapter(scratch / "adapter", base)
    return ["convert", base, output, "--to", "hf", "--adapter", adapter], ["peft", base, adapter, output], ROUNDED


def averaging(scratch, output, gibibytes):
    sources = [with_tokenizer(models.dense(scratch / f"input{seed}", gibibytes, seed)) for seed in range(2)]
    inputs = [{"model": str(source), "parameters": {"weight": 1.0}} for source in sources]
    (recipe := scratch / "linear.yml").write_text(
        json.dumps({"merge_method": "linear", "dtype": "bfloat16", "models": inputs})
    )
    return ["average", *sources, "-o", output], ["mergekit", recipe, output], ROUNDED


JOBS = {
    f"{direction}_{model.__name__}": functools.partial(job, model)
    for model in (models.dense, models.experts)
    for direction, job in {"import": importing, "export": exporting}.items()
} | {"lora": merging, "average": averaging}


def weights(path):
    return {name: tensor.read() for name, tensor in shardbook.open(path).tensors.items()}


def measure(job, gibibytes, rounds):
    with tempfile.TemporaryDirectory(dir=STORAGE["tmpfs"]) as scratch:
        output = Path(scratch, "output")
        ours, theirs, tolerance = JOBS[job](Path(scratch), output, gibibytes)
        runs, outputs = {}, []
        for turn in range(rounds):
            for program, *arguments in (["shardbook", *ours], theirs):
                warm_up(program)
                runs.setdefault(NAMES[program], []).append(run(program, *arguments))
                if turn == 0:
                    outputs.append(weights(output))
                shutil.rmtree(output)
            if outputs:
                # We also write the norm before the experts under the name that Megatron's other layer spec asks for.
                torch.testing.assert_close({name: outputs[0][name] for name in outputs[1]}, outputs[1], **tolerance)
                outputs.clear()
    return {
        name: {figure: round(statistics.median(each[figure] for each in all_runs), 2) for figure in all_runs[0]}
        for name, all_runs in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--gibibytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    for job in arguments.jobs:
        results = measure(job, arguments.gibibytes, arguments.rounds)
        ours, theirs = results.values()
        print(f"{job:<18}" + "".join(f"{figure:>11}" for figure in ours))
        for name, figures in (results | {"ratio": {key: theirs[key] / ours[key] for key in ours}}).items():
            print(f"  {name:<16}" + "".join(f"{value:11.2f}" for value in figures.values()), flush=True)
        record(arguments.json, {f"peers, {job}, {arguments.gibibytes:g} GiB": results})


if __name__ == "__main__":
    main()
