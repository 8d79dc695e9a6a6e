"""Time verify and average beside plain reading of their inputs and writing of their output.

The plain I/O has one thread. Each call is a forked process that has already imported the package, so its peak
memory is its own.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.saving import workload
from benchmarks.saving.running import STORAGE, record
from shardbook import average, verify
from shardbook.checkpoint import Checkpoint
from shardbook.formats import registry
from shardbook.tensors import Computed

BLOCK = 512 << 10


def write_input(path, gibibytes, seed):
    noise = torch.randn(8 << 20, generator=torch.Generator().manual_seed(seed)).bfloat16()
    tensors = {
        key: Computed(shape, noise.dtype, lambda box: noise[: box.numel].view(box.shape))
        for key, shape in workload.shapes("large", gibibytes).items()
    }
    registry.write(Checkpoint("torch_dist", tensors, {"iteration": seed}), path, "torch_dist")


def raw(inputs, output):
    """Read every input, and write as much as the first holds."""
    buffer = memoryview(bytearray(BLOCK))
    with open(output or os.devnull, "wb", buffering=0) as sink:
        for folder in inputs:
            for path in filter(Path.is_file, folder.rglob("*")):
                with path.open("rb", buffering=0) as file:
                    while length := file.readinto(buffer):
                        if output and folder == inputs[0]:
                            sink.write(buffer[:length])
        if output:
            os.fsync(sink.fileno())


def checked(path):
    if not (report := verify(path)).ok:
        raise SystemExit(str(report))


def _measured(function, args, options, clock):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    started = clock()
    function(*args, **options)
    return clock() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident) / 2**20


def measured(function, *args, clock=time.perf_counter, **options):
    """The seconds and the extra MiB of a call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, function, args, options, clock).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", choices=STORAGE, default="tmpfs")
    parser.add_argument("--gibibytes", type=int, default=1)
    parser.add_argument("--inputs", type=int, default=4, help="how many checkpoints to average")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    Path(STORAGE[arguments.storage]).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=STORAGE[arguments.storage]) as scratch:
        inputs, output = [Path(scratch, f"input{n}") for n in range(arguments.inputs)], Path(scratch, "output")
        for seed, path in enumerate(inputs):
            measured(write_input, path, arguments.gibibytes, seed)
        jobs = {
            "verify": (lambda: measured(checked, inputs[0]), inputs[:1], None),
            "average": (lambda: measured(average, inputs, output), inputs, output),
        }
        results = {}
        for name, (ours, read, written) in jobs.items():
            runs = []
            raw(read, None)  # or whoever goes first would fill the page cache for the other
            for _ in range(arguments.rounds):
                runs.append([])
                for call in (ours, lambda read=read, written=written: measured(raw, read, written)[:1]):
                    runs[-1] += call()
                    shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
            seconds, mebibytes, limit = map(statistics.median, zip(*runs, strict=True))
            results[name] = {"seconds": round(seconds, 3), "raw": round(limit, 3), "mebibytes": round(mebibytes)}
            print(f"{name:<8}{seconds:7.2f} s, {seconds / limit:.2f}x of raw ({limit:.2f} s), {mebibytes:.0f} MiB")
    title = f"tools, {arguments.gibibytes} GiB x {arguments.inputs}, {arguments.storage}"
    record(arguments.json, {title: results})


if __name__ == "__main__":
    main()
