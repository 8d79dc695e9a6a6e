"""The life of one forked rank: join the group, call the function, record what happened, wait for the others."""

import atexit
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from shardbook.launcher.devices import claim_device
from shardbook.launcher.protocol import Job, Outcome, pickled

DUMP_STACK = signal.SIGUSR1


def run_rank(job: Job, rank: int, supervisor: Connection) -> None:
    """Run the job as ``rank``, and tell the supervisor whether it succeeded."""
    _redirect_output(job, rank)
    try:
        _adopt_surroundings(job, rank)
        backend = _join_group(job, rank)
        function, args = pickle.loads(job.call_file.read_bytes())
        outcome = Outcome(pickled(function(*args)), backend)
        _finish_like_an_interpreter()
    except BaseException as error:
        outcome = Outcome(_pickle_if_possible(error), traceback=traceback.format_exc())
    job.file(rank, "outcome").write_bytes(pickle.dumps(outcome))
    supervisor.send(outcome.traceback is None)
    # Leaving now would make the peers report a lost connection and hide the real cause. The supervisor ends us.
    supervisor.poll(None)


def _redirect_output(job: Job, rank: int) -> None:
    # At the level of descriptors, to catch what C++ and child processes print. Unbuffered, to survive a kill.
    for descriptor, name in enumerate(("stdout", "stderr"), start=1):
        with job.file(rank, name).open("wb") as file:
            os.dup2(file.fileno(), descriptor)
        getattr(sys, name).reconfigure(encoding="utf-8", errors="backslashreplace")
    faulthandler.enable()
    faulthandler.register(DUMP_STACK, os.open(job.file(rank, "stack"), os.O_WRONLY | os.O_CREAT))


def _adopt_surroundings(job: Job, rank: int) -> None:
    os.chdir(job.cwd)
    sys.path[:] = job.sys_path
    importlib.invalidate_caches()
    tempfile.tempdir = None  # found again from the caller's TMPDIR
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.clear()
    os.environ.update(job.environ, GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.world_size)))
    torch.set_num_threads(1)


def _join_group(job: Job, rank: int) -> str:
    backend = claim_device(rank, job.world_size)
    store = dist.FileStore(str(job.folder / "store"), job.world_size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=job.world_size)
    return backend


def _finish_like_an_interpreter() -> None:
    """Join non-daemon threads, then run exit handlers, while the group still stands: a pending save needs both."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _pickle_if_possible(error: BaseException) -> bytes:
    try:
        return pickled(error)
    except Exception:
        return b""  # the launcher falls back on the traceback's text
