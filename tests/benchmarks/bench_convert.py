"""The CPU time of `convert` over that of a plain copy of its input, on one core and tmpfs, with checksums on."""

import argparse
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.bench_tools import measured, raw
from benchmarks.saving.running import STORAGE, record
from shardbook import convert


def transposed(folder, gibibytes):
    side = int((gibibytes * 2**29) ** 0.5)
    folder.mkdir()
    torch.save({"weight": torch.ones(side, side, dtype=torch.bfloat16).t()}, folder / "weight.pt")


def over_a_copy(source, output, to, rounds):
    """Medians of the conversion's CPU seconds, the copy's, and their ratio in each round. The last output stays."""
    runs, copy = [], output.with_name("copy")
    for _ in range(rounds):
        shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        limit, _ = measured(raw, [source if source.is_dir() else source.parent], copy, clock=time.process_time)
        copy.unlink()
        seconds, mebibytes = measured(convert, source, output, to=to, clock=time.process_time)
        runs.append({"cpu": seconds, "raw": limit, "ratio": seconds / limit, "mebibytes": mebibytes})
    return {figure: round(statistics.median(run[figure] for run in runs), 2) for figure in runs[0]}


def main():
    writers = {"dense": models.dense, "experts": models.experts, "transposed": transposed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--gibibytes", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*tokenizer")
    for model in arguments.models:
        with tempfile.TemporaryDirectory(dir=STORAGE["tmpfs"]) as scratch:
            source, results = Path(scratch, "source"), {}
            measured(writers[model], source, arguments.gibibytes)
            source = source / "weight.pt" if model == "transposed" else source
            for to in ["safetensors"] if model == "transposed" else ["torch_dist", "hf"]:
                results[to] = over_a_copy(source, output := Path(scratch, to), to, arguments.rounds)
                print(f"{model:<11}to {to:<12}", results[to], flush=True)
                source = output
        record(arguments.json, {f"convert, {model}, {arguments.gibibytes:g} GiB": results})


if __name__ == "__main__":
    main()
