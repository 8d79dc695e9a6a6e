"""Runs in a peer's environment: imports Megatron once, then forks fresh ranks for each job folder named on stdin.

The arguments are the modules to import. "engine", which must come first, stands in for Transformer Engine.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import cpu
import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 600
GRACE_SECONDS = 2


def run_rank(folder, rank, world_size):
    with open(folder / f"{rank}.log", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
        function, args = pickle.loads((folder / "call").read_bytes())
        name, outcome = "result", function(*args)
    except BaseException as error:  # DCP's CheckpointException is no Exception
        name, outcome = "error", (type(error).__name__, str(error), traceback.format_exc())
    torch.save(outcome, folder / f"{rank}.part")  # Megatron makes plain pickles of tensors refer to itself
    (folder / f"{rank}.part").rename(folder / f"{rank}.{name}")
    time.sleep(TIMEOUT_SECONDS)  # leaving now would make the other ranks report a lost connection


def run_job(folder, world_size):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(folder, rank, world_size)) for rank in range(world_size)]
    for process in ranks:
        process.start()
        os.setpgid(process.pid, process.pid)  # Megatron's saves start helpers, which must end with their rank
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        results, errors = (len(list(folder.glob(f"*.{kind}"))) for kind in ("result", "error"))
        if results + errors == world_size:
            break
        if errors or not all(process.is_alive() for process in ranks):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.02)
    for process in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


if __name__ == "__main__":
    cpu.prepare()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        world_size, folder = line.rstrip("\n").split(" ", 1)
        run_job(Path(folder), int(world_size))
        print("job done", flush=True)
