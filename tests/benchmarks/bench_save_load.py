"""Save and load on 2 ranks, beside PyTorch DCP, megatron-core 0.19.2, safetensors and raw file I/O."""

import argparse

from benchmarks.saving import workload
from benchmarks.saving.contenders import CONTENDERS
from benchmarks.saving.running import STORAGE, measure, record, show

JOBS = {
    ("large", "tmpfs"): ["save", "load", "reshard", "stall"],
    ("many", "tmpfs"): ["save", "load", "reshard"],
    ("large", "disk"): ["save", "load", "load, cold", "reshard", "reshard, cold"],
    ("many", "disk"): ["save", "load", "load, cold"],
}


def ratios(by_label):
    medians = {label: each["median"] for label, each in by_label.items()}
    ours, peers = medians.get("Shardbook"), [medians[name] for name in medians if name.startswith(("DCP", "Megatron"))]
    if ours and peers:
        yield f"{min(peers) / ours:.2f}x as fast as the fastest of DCP and Megatron"
    if ours and "raw" in medians:
        yield f"{ours / medians['raw']:.2f}x the time of raw"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=["large", "many"], default=["large", "many"])
    parser.add_argument("--storage", nargs="+", choices=STORAGE, default=STORAGE, help="disk is the folder build/")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--jobs", nargs="+")
    parser.add_argument("--gibibytes", type=int, default=1, help="the size of the large workload")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender gets")
    parser.add_argument("--calls", type=int, default=4, help="calls in each turn; the first is reported apart")
    parser.add_argument("--json", help="a file of figures to update")
    arguments = parser.parse_args()

    entries = {name: (name, {}) for name in arguments.contenders}
    for (name, storage), jobs in JOBS.items():
        if name in arguments.workload and storage in arguments.storage:
            shapes = workload.shapes(name, arguments.gibibytes)
            results = measure(entries, shapes, storage, arguments.jobs or jobs, arguments.rounds, arguments.calls)
            title = f"{name if arguments.gibibytes == 1 else f'{arguments.gibibytes} GiB'}, {storage}"
            for job, by_label in results.items():
                show(title, {job: by_label})
                print("  Shardbook:", "; ".join(ratios(by_label)), flush=True)
            record(arguments.json, {title: results})


if __name__ == "__main__":
    main()
