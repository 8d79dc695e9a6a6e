"""Consolidate a ZeRO checkpoint that real DeepSpeed wrote, with its zero_to_fp32 and with `shardbook convert`.

Each tool is a whole process, imports included, and they take turns. Both write safetensors.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import peer_python
from real_deepspeed import ENVIRONMENT, run_jobs

SIZES = {
    "vocab_size": 2048,
    "hidden_size": 1024,
    "num_layers": 9,
    "num_attention_heads": 16,
    "num_query_groups": 4,
    "ffn_hidden_size": 2816,
    "sequence_length": 8,
}


def measure(command):
    """Wall seconds, CPU seconds and peak MiB. This process has not imported torch, so its child inherits no peak."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(ours, theirs):
    import torch
    from safetensors.torch import load_file

    ours, theirs = load_file(ours), load_file(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return sum(tensor.numel() for tensor in ours.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", default="/dev/shm", help="needs 3 GiB")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        job = {"world_size": 2, "zero": {"stage": arguments.stage}, "steps": 1, "batch": 2, "bucket": 5_040_000}
        run_jobs(Path(scratch), {"run": job | {"sizes": SIZES}})
        run, ours, theirs = f"{scratch}/run/checkpoint", f"{scratch}/ours", f"{scratch}/theirs"
        deepspeed, shardbook = [peer_python("deepspeed")], [sys.executable, "-m", "shardbook"]
        commands = {
            "zero_to_fp32": [*deepspeed, f"{run}/zero_to_fp32.py", run, theirs, "--safe_serialization"],
            "shardbook convert": [*shardbook, "convert", run, f"{ours}/model", "--to", "safetensors", "--no-optimizer"],
            "import deepspeed": [*deepspeed, "-c", "import deepspeed"],
            "import torch": [sys.executable, "-c", "import torch"],
        }
        results = {name: [] for name in commands}
        for _ in range(1 + arguments.repeats):
            for output in (ours, theirs):
                shutil.rmtree(output, ignore_errors=True)
            for name, command in commands.items():
                results[name].append(measure(command))
        parameters = compare(f"{ours}/model", f"{theirs}/model.safetensors")

    print(f"ZeRO stage {arguments.stage} on 2 ranks, {parameters / 1e6:.0f}M parameters: the weights are the same")
    print(f"Medians of {arguments.repeats}, after one round to warm up")
    medians = {name: list(map(statistics.median, zip(*runs[1:], strict=True))) for name, runs in results.items()}
    for name, (wall, cpu, peak) in medians.items():
        print(f"{name:<18} {wall:5.2f} s wall  {cpu:5.2f} s CPU  {peak:6.0f} MiB peak")
    (their_wall, their_cpu, _), (wall, cpu, peak) = medians["zero_to_fp32"], medians["shardbook convert"]
    print(f"Ours over theirs: {wall / their_wall:.2f} in wall time (target 0.50), {cpu / their_cpu:.2f} in CPU time")
    print(f"Our memory over importing torch: {peak - medians['import torch'][2]:.0f} MiB (budget 256 MiB)")


if __name__ == "__main__":
    main()
