"""Time saves and a load in Megatron-LM 0.19.2's trainer, with `install()` and without, on 2 ranks and tmpfs.

In a turn, one run trains and saves after each step, and fresh ranks then load its last save. A call's time is that of
its slower rank. Every run must end with the same weights and optimizer state, bit for bit.
"""

import argparse
import shlex
import statistics
import tempfile
from pathlib import Path

from benchmarks.saving.running import RANKS, STORAGE, record
from real_megatron import trainer

#: The last flag lets Megatron reuse the plan of its first save.
FLAGS = """
    --bf16 --use-distributed-optimizer --swiglu --disable-bias-linear --normalization RMSNorm --num-attention-heads 8
    --seq-length 8 --max-position-embeddings 8 --vocab-size 1024 --micro-batch-size 1 --global-batch-size 2 --lr 1e-3
    --ckpt-assume-constant-structure
"""
#: In both, 24 layers make a checkpoint of about 1 GiB.
MODELS = {
    "dense": "--hidden-size 512 --ffn-hidden-size 1408",
    "experts": """
        --hidden-size 128 --ffn-hidden-size 64 --num-experts 128 --expert-model-parallel-size 2 --moe-grouped-gemm
        --moe-token-dispatcher-type alltoall
    """,
}
CONTENDERS = {"Shardbook": True, "Megatron": False}


def _on_each_rank(flags, install, profile):
    import timing

    if install:
        from shardbook.training import megatron_io

        megatron_io.install()
    return timing.train(flags, profile)


def run(flags, install, profile):
    """The wall and CPU seconds of each call, and each rank's CRC."""
    peer = trainer("te")
    seconds, crcs = zip(*peer.run_with_shardbook(_on_each_rank, RANKS, flags, install, profile), strict=True)
    if install != ("[shardbook]" in peer.log):
        raise SystemExit(f"The wrong contender ran:\n{peer.log}")
    return [tuple(map(max, *by_rank)) for by_rank in zip(*seconds, strict=True)], crcs


def measure(model, arguments):
    layers = max(1, round(24 * arguments.gibibytes))
    flags = shlex.split(f"{FLAGS} {MODELS[model]} --num-layers {layers} --train-iters {1 + arguments.repeats}")
    times, states = {}, set()
    for _ in range(arguments.rounds):
        for name, install in CONTENDERS.items():
            profile = arguments.profile and str(arguments.profile.absolute() / f"{model}.{name}")
            with tempfile.TemporaryDirectory(dir=STORAGE["tmpfs"]) as folder:
                saves, saved = run([*flags, "--save", folder, "--save-interval", "1"], install, profile)
                size = sum(file.stat().st_size for file in Path(folder).glob("iter_*/*"))
                loads, loaded = run([*flags, "--load", folder], install, profile)
            states |= {saved, loaded}
            for job, seconds in {"first save": saves[:1], "later save": saves[1:], "load": loads}.items():
                times.setdefault(job, {}).setdefault(name, []).extend(seconds)
    if len(states) > 1:
        raise SystemExit("The runs did not all end with the same weights and optimizer state.")
    print(f"{model}: {layers} layers, {size / 2**20:.0f} MiB")
    results = {}
    for job, by_name in times.items():
        results[job] = {name: {} for name in by_name}
        for place, clock in enumerate(("seconds", "cpu")):
            for name, calls in by_name.items():
                results[job][name][clock] = round(statistics.median(call[place] for call in calls), 3)
            ours, theirs = (each[clock] for each in results[job].values())
            print(f"  {job:<12}{clock:<8}{ours:7.3f} with install(), {theirs:7.3f} without: {theirs / ours:.1f}x")
    return {"layers": layers, "mebibytes": round(size / 2**20), "calls": results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--gibibytes", type=float, default=0.5, help="the size of a checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2, help="how many saves follow a run's first")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", help="a file of figures to update")
    output.add_argument(
        "--profile", type=Path, help="a folder for cProfile's record of each call's CPU time, which slows it"
    )
    arguments = parser.parse_args()
    for model in arguments.models:
        record(arguments.json, {f"trainer, {model}, {arguments.gibibytes:g} GiB": measure(model, arguments)})


if __name__ == "__main__":
    main()
