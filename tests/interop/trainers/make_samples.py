"""Have real trainers write the tiny run folders under tests/data/runs.

    PYTHONPATH=tests python -c "import peers; peers.peer_python('trainers')"
    .peers/trainers/bin/python tests/interop/trainers/make_samples.py /runs tests/data/runs [TRAINER ...]

The first folder is scratch space. One sample records its absolute path, so give it a neutral name.
Each `by_<trainer>.py` has a table SAMPLES of `name: (ranks, write, about)`. Every rank calls `write(name)`.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import torch
import torch.distributed as dist

TRAINERS = ["transformers", "lightning", "torchtitan", "verl", "bridge"]
Process = multiprocessing.get_context("fork").Process


def run_rank(rank, ranks, store, write, name):
    if ranks:  # 0 stands for a process without a group
        os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(ranks))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # read, although the group is there already
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    write(name)


def run(ranks, write, name):
    with tempfile.TemporaryDirectory() as meeting:
        store = f"{meeting}/store"
        processes = [Process(target=run_rank, args=(rank, ranks, store, write, name)) for rank in range(ranks or 1)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
    return all(process.exitcode == 0 for process in processes)


def make(trainer, target):
    module, failed = importlib.import_module(f"by_{trainer}"), []
    for name, (ranks, write, about) in module.SAMPLES.items():
        shutil.rmtree(name, ignore_errors=True)
        if not run(ranks, write, name):
            failed.append(name)
            continue
        imitated = list(about.get("imitated", []))
        if scripts := list(Path(name).rglob("zero_to_*.py")):
            imitated.append("DeepSpeed's own scripts, zero_to_fp32.py and zero_to_torch.py, are emptied.")
            for script in scripts:
                script.write_text("")
        shutil.rmtree(target / name, ignore_errors=True)
        shutil.copytree(name, target / name, symlinks=True)
        writer = {package: version(package) for package in [*module.WRITER, *about.get("with", []), "torch"]}
        index = target / "about.json"
        samples = json.loads(index.read_text()) if index.exists() else {}
        samples[name] = {"writer": writer, "ranks": ranks or 1, "holds": about["holds"], "imitated": imitated}
        index.write_text(json.dumps(dict(sorted(samples.items())), indent=1) + "\n")
    if failed:
        raise SystemExit(f"Not written: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("target", type=lambda path: Path(path).resolve())
    parser.add_argument("trainers", nargs="*", default=TRAINERS)
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    os.chdir(arguments.scratch)
    status = 0
    for trainer in arguments.trainers:  # a process each, so that one's patches never reach the next
        process = Process(target=make, args=(trainer, arguments.target))
        process.start()
        process.join()
        status |= bool(process.exitcode)
    raise SystemExit(status)
