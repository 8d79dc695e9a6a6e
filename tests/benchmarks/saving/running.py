"""Run contenders in turn, each on two fresh ranks, and gather their times."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import shardbook
from real_megatron import megatron

RANKS = 2
TESTS = str(Path(__file__).resolve().parents[2])
STORAGE = {"tmpfs": "/dev/shm", "disk": str(Path(TESTS).parent / "build")}


def _on_each_rank(tests, *args):
    sys.path.insert(0, tests)
    from benchmarks.saving.timing import time_jobs

    return time_jobs(*args)


def measure(entries, shapes, storage, jobs, rounds, calls):
    """`entries` maps labels to a contender and its options. A call's time is that of its slower rank.

    Gives, by job and label, the median and the range of the repeated calls, and the median of the first calls.
    """
    times = {}
    Path(STORAGE[storage]).mkdir(exist_ok=True)
    for _ in range(rounds):
        for label, (name, options) in entries.items():
            run = megatron().run if name == "Megatron" else shardbook.launch
            with tempfile.TemporaryDirectory(dir=STORAGE[storage]) as scratch:
                by_rank = run(_on_each_rank, RANKS, TESTS, name, shapes, f"{scratch}/saved", jobs, calls, options)
            for job in by_rank[0]:
                slowest = list(map(max, *(seconds[job] for seconds in by_rank)))
                times.setdefault(job, {}).setdefault(label, []).append(slowest)
    return {job: {label: _summary(each) for label, each in by_label.items()} for job, by_label in times.items()}


def _summary(rounds):
    repeats = [seconds for calls in rounds for seconds in calls[1:]]
    figures = statistics.median(repeats), min(repeats), max(repeats), statistics.median(calls[0] for calls in rounds)
    return {name: round(seconds, 4) for name, seconds in zip(("median", "min", "max", "first"), figures, strict=True)}


def show(title, results):
    for job, by_label in results.items():
        print(f"{title}: {job}")
        for label, each in by_label.items():
            print("  {:<22} {median:7.3f} s  ({min:.3f} to {max:.3f}; first call {first:.3f})".format(label, **each))


def record(path, results):
    """Put `results` into a JSON file of figures, and keep its other entries."""
    if path:
        earlier = json.loads(Path(path).read_text()) if Path(path).exists() else {}
        entries = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (earlier | results).items())
        Path(path).write_text("{\n" + ",\n".join(entries) + "\n}\n")
