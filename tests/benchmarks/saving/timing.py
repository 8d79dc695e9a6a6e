"""What each rank does for one contender. It runs in Megatron's environment too, so it does not import Shardbook."""

import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.saving import workload
from benchmarks.saving.contenders import CONTENDERS


def time_jobs(name, shapes, folder, jobs, calls, options):
    """For each job, this rank's seconds in each of `calls` calls. The ranks start every call together."""
    torch.set_num_threads(1)
    place = dist.get_rank(), dist.get_world_size()
    seconds = {}

    def timed(job, call):
        dist.barrier()
        started = time.perf_counter()
        result = call(folder)
        seconds.setdefault(job, []).append(time.perf_counter() - started)
        dist.barrier()
        return result

    def loads(job, shards, contender):
        for _ in range(calls if job in jobs else 0):
            for shard in shards:
                shard.data.zero_()
            if job.endswith("cold"):
                _forget_pages(folder)
            timed(job, contender.load)
            workload.check(shards, shapes, *place)

    shards = workload.shards(shapes, 0, *place)
    contender = CONTENDERS[name](shards, **options)
    for _ in range(calls if "save" in jobs else 1):
        _empty(folder)
        timed("save", contender.save)
    if "stall" in jobs and contender.start_save:
        for _ in range(calls):
            _empty(folder)
            finish = timed("stall", contender.start_save)
            finish()
    loads("load", shards, contender)
    loads("load, cold", shards, contender)
    if name != "raw" and {"reshard", "reshard, cold"} & set(jobs):
        del shards, contender
        shards = workload.shards(shapes, -1, *place)
        contender = CONTENDERS[name](shards, **options)
        loads("reshard", shards, contender)
        loads("reshard, cold", shards, contender)
    _empty(folder)
    return {job: seconds[job] for job in jobs if job in seconds}


def _empty(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.mkdir(folder)
    dist.barrier()


def _forget_pages(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
