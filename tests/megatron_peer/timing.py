"""Time the trainer's own calls of `save_checkpoint` and `load_checkpoint`. It runs on a rank."""

import contextlib
import cProfile
import shutil
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import trainer
from megatron.training import get_args, training


class _Loaded(Exception):
    """Ends a run that has loaded, before it trains."""


def train(flags, profile=None):
    """The wall and CPU seconds of each call, and a CRC of the weights and optimizer state that the run ends with."""
    seconds, built, real_setup = [], [], training.setup_model_and_optimizer

    def timed(function):
        def call(*args, **kwargs):
            if get_args().save and dist.get_rank() == 0:
                for earlier in Path(get_args().save).glob("iter_*"):
                    shutil.rmtree(earlier)
            profiler = cProfile.Profile(time.process_time)
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            result = profiler.runcall(function, *args, **kwargs) if profile else function(*args, **kwargs)
            seconds.append((time.perf_counter() - wall, time.process_time() - cpu))
            if profile:
                profiler.dump_stats(f"{profile}.{function.__name__}{len(seconds)}.rank{dist.get_rank()}")
            return result

        return call

    def setup(*args, **kwargs):
        built.extend(real_setup(*args, **kwargs))
        if get_args().load:
            raise _Loaded
        return built

    training.save_checkpoint, training.load_checkpoint = map(
        timed, (training.save_checkpoint, training.load_checkpoint)
    )
    training.setup_model_and_optimizer = setup
    with contextlib.suppress(_Loaded):
        trainer.train(flags, "te")
    (model,), optimizer, _ = built
    return seconds, _crc(model, optimizer)


def _crc(model, optimizer):
    tensors, crc = list(model.parameters()), 0
    for each in optimizer.chained_optimizers:
        for weight in (weight for group in each.param_groups for weight in group["params"]):
            tensors += [weight, each.state[weight]["exp_avg"], each.state[weight]["exp_avg_sq"]]
    for tensor in tensors:
        crc = zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy(), crc)
    return crc
