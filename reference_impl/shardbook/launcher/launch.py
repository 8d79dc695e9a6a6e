"""``launch``: send a function to the fork server, and bring back what its ranks returned, printed or raised."""

import atexit
import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from shardbook.errors import CheckpointError
from shardbook.launcher.protocol import Job, Outcome, Report, pickled

T = TypeVar("T")
logger = logging.getLogger("shardbook.launch")


def launch(fn: Callable[..., T], world_size: int, *args: Any, timeout: float | None = 600) -> list[T]:
    """Call ``fn(*args)`` on every rank of a new process group, and return the results in rank order.

    The ranks are fresh processes on this machine. ``fn`` may be defined anywhere: in a script with no ``__main__``
    guard, a notebook cell, a doctest or a test. What the ranks print is shown when they have ended, in rank order.
    With a GPU for each rank the group is ``cpu:gloo,cuda:nccl``; otherwise it is gloo. All ranks start from the same
    random state, so seed them yourself. However the job ends, none of its processes is left behind.

    Args:
        fn: The function to run. It, its arguments and its result travel by cloudpickle.
        world_size: The number of ranks.
        *args: Passed to ``fn`` on every rank.
        timeout: Seconds that the job may take, or None for no limit.

    Raises:
        Exception: Whatever the lowest failing rank raised. Its cause names the rank and holds the traceback.
        ChildProcessError: A rank died.
        TimeoutError: Time ran out. The message shows where each unfinished rank was.
        CheckpointError: This process is already a rank of a job.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise CheckpointError(f"world_size must be a positive integer, not {world_size!r}: launch(fn, 2, *args).")
    if _inside_a_job():
        raise CheckpointError(
            "launch() starts a new job, and this process is already a rank of one. "
            "Call your function, or shardbook.dist_checkpointing, directly on every rank."
        )
    with tempfile.TemporaryDirectory(prefix="shardbook-launch-") as folder:
        job = Job(Path(folder), world_size, timeout, os.getcwd(), dict(os.environ), list(sys.path))
        job.call_file.write_bytes(pickled((fn, args)))
        report = _server.run(job)
        for rank in range(world_size):
            sys.stdout.write(_text(job, rank, "stdout"))
            sys.stderr.write(_text(job, rank, "stderr"))
        _raise_any_failure(job, report)
        outcomes = [_outcome(job, rank) for rank in range(world_size)]
    logger.info("%d ranks ran on %s", world_size, outcomes[0].backend)
    return [pickle.loads(outcome.value) for outcome in outcomes]


def _inside_a_job() -> bool:
    dist = sys.modules.get("torch.distributed")  # a caller that never imported torch has no group
    return bool(dist and dist.is_initialized()) or {"LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


class _Server:
    """The caller's handle on its fork server, which is started when first needed and again if it has gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)  # not connected yet
        atexit.register(self._socket.close)

    def run(self, job: Job) -> Report:
        ours, theirs = socket.socketpair()
        with ours, Connection(os.dup(ours.fileno())) as supervisor:
            try:
                with self._lock, theirs:
                    self._hand_over(theirs)
                    # macOS can lose a descriptor that is closed on its way. So await a greeting, or the server's end.
                    wait([supervisor, self._socket])
                supervisor.recv()
                supervisor.send(job)
                return supervisor.recv()
            except (EOFError, ConnectionError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)  # a server that is ending hangs up before it prints why
                self._log.seek(0)
                log = self._log.read().decode(errors="replace")
                raise ChildProcessError(f"The process that starts the ranks ended unexpectedly.\n{log}") from None
            except KeyboardInterrupt:
                ours.shutdown(socket.SHUT_WR)  # the supervisor kills the ranks, then hangs up
                supervisor.poll(5)
                raise

    def _hand_over(self, connection: socket.socket) -> None:
        # One byte and one descriptor go in one message, so forked copies of the caller can share the server.
        try:
            socket.send_fds(self._socket, [b"j"], [connection.fileno()])
        except OSError:
            self._start()
            socket.send_fds(self._socket, [b"j"], [connection.fileno()])

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        environ = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            # Neither thread pools nor CUDA survive a fork, so the server must start none.
            "OMP_NUM_THREADS": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS may end a rank that first uses a system library
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "shardbook.launcher.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environ,
                cwd="/",
                start_new_session=True,  # Ctrl-C reaches the caller alone
            )
        atexit.register(_stop, self._process, self._socket, self._log)


def _stop(process: subprocess.Popen[bytes], *handles: Any) -> None:
    process.kill()
    process.wait()
    for handle in handles:
        handle.close()


_server = _Server()


class RankTraceback(Exception):
    """The cause attached to an exception from a rank: which rank it was, and the traceback there."""


def _raise_any_failure(job: Job, report: Report) -> None:
    if report.died:  # first, because a death makes the other ranks fail with lost connections
        rank, code = min(report.died.items())
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        raise ChildProcessError(f"Rank {rank} of {job.world_size} {how}.")
    if report.failed:
        rank = min(report.failed)
        outcome = _outcome(job, rank)
        cause = RankTraceback(f"rank {rank} of {job.world_size} raised:\n\n{outcome.traceback}")
        error = None
        with contextlib.suppress(Exception):  # not every exception survives pickling
            error = pickle.loads(outcome.value)
        if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
            raise ChildProcessError(str(cause))
        raise error from cause
    if report.timed_out:
        stacks = "".join(f"\nRank {rank}:\n{_text(job, rank, 'stack')}" for rank in report.timed_out)
        raise TimeoutError(
            f"Ranks {report.timed_out} of {job.world_size} did not finish in {job.timeout} s. "
            f"If the job is slow rather than stuck, pass a larger timeout=.\n{stacks}"
        )


def _outcome(job: Job, rank: int) -> Outcome:
    return pickle.loads(job.file(rank, "outcome").read_bytes())


def _text(job: Job, rank: int, kind: str) -> str:
    file = job.file(rank, kind)
    return file.read_text("utf-8", errors="replace") if file.exists() else ""
