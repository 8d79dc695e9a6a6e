"""The fork server: imports torch once, computes nothing, and forks fresh ranks for each job.

It runs as ``python -m shardbook.launcher.server``, so the caller's ``__main__`` is never imported again and scripts
need no guard. Each job gets a supervisor process, which forks the ranks, watches them, and ends them all.
"""

import atexit
import contextlib
import gc
import importlib
import math
import os
import shutil
import signal
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from shardbook.launcher.protocol import Job, Report
from shardbook.launcher.rank import DUMP_STACK, run_rank

# Without torch._dynamo, each rank's first optimizer would spend seconds importing it.
PRELOADED = ("numpy", "torch.distributed.checkpoint", "torch._dynamo")
# After one rank fails, the others get this long to end too, so that the lowest failing rank is the one blamed.
GRACE_SECONDS = 2.0
POLL_SECONDS = 0.05


def serve(launcher: socket.socket) -> None:
    """Take one connection per job from the launcher, until the launcher goes away."""
    for module in PRELOADED:
        importlib.import_module(module)
    _forget_exit_handlers()
    for module in os.environ.get("SHARDBOOK_PRELOAD", "").split():  # these keep their exit handlers
        importlib.import_module(module)
    gc.freeze()  # or each rank's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors are reaped automatically
    while descriptors := socket.recv_fds(launcher, 1, 1)[1]:
        with Connection(descriptors[0]) as caller:
            _fork(_supervise, caller, close=launcher)


def _forget_exit_handlers() -> None:
    """Leave the ranks only the clean-up that they register themselves; torch's own is slow and frees only memory."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def _fork(function: Callable[..., None], *args: Any, close: socket.socket | Connection) -> int:
    """Call ``function`` in a child that leads a process group, so that one signal reaches whatever it starts."""
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        close.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        function(*args)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # nobody waits for a supervisor, and a rank that ends by itself has failed


def _supervise(caller: Connection) -> None:
    caller.send("ready")
    job: Job = caller.recv()
    pids: dict[int, int] = {}
    pipes: dict[int, Connection] = {}
    try:
        for rank in range(job.world_size):
            pipes[rank], theirs = Pipe()
            with theirs:
                pids[rank] = _fork(run_rank, job, rank, theirs, close=caller)
        report = _watch(job, pids, pipes, caller)
    finally:
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the second of a dead group
                os.killpg(pid, signal.SIGKILL)
        for pid in pids.values():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    if report is None:
        shutil.rmtree(job.folder, ignore_errors=True)
    else:
        caller.send(report)


def _watch(job: Job, pids: dict[int, int], pipes: dict[int, Connection], caller: Connection) -> Report | None:
    """Wait until every rank has ended or time is up. Return None if the caller was interrupted or died."""
    report = Report()
    running = dict(pipes)
    deadline = time.monotonic() + (math.inf if job.timeout is None else job.timeout)
    while running and time.monotonic() < deadline:
        ready = wait([caller, *running.values()], POLL_SECONDS)
        if caller in ready:
            return None
        for rank, pipe in list(running.items()):
            # A pipe alone does not reveal a death: the rank's own children may hold it open.
            dead, status = os.waitpid(pids[rank], os.WNOHANG)
            if dead:
                report.died[rank] = os.waitstatus_to_exitcode(status)
                del running[rank]
            elif pipe in ready:
                with contextlib.suppress(EOFError):  # dying: the next round collects its status
                    if not pipe.recv():
                        report.failed.add(rank)
                    del running[rank]
        if report.failed or report.died:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if running and not (report.failed or report.died):
        report.timed_out = sorted(running)
        for rank in running:
            os.kill(pids[rank], DUMP_STACK)
        time.sleep(10 * POLL_SECONDS)
    return report


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
