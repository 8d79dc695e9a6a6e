"""Sweep the block size and the thread count of saving and loading 1 GiB on 2 ranks."""

import argparse

from benchmarks.saving import workload
from benchmarks.saving.running import STORAGE, measure, record, show


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", nargs="+", choices=STORAGE, default=STORAGE)
    parser.add_argument("--kibibytes", type=int, nargs="+", default=[16, 128, 512, 4096, 32_768])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()

    entries = {
        f"{size} KiB x {threads}": ("Shardbook", {"block_size": size << 10, "thread_count": threads})
        for threads in arguments.threads
        for size in arguments.kibibytes
    }
    for storage in arguments.storage:
        jobs = ["save", "load" if storage == "tmpfs" else "load, cold"]
        results = measure(entries, workload.shapes("large"), storage, jobs, arguments.rounds, 3)
        show(storage, results)
        record(arguments.json, {f"sweep, {storage}": results})


if __name__ == "__main__":
    main()
