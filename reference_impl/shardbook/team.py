"""The ranks that share a job, and the one way they talk: report to the leader, and get its reply."""

import collections
import contextlib
import datetime
import hashlib
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardbook.balancing import balance
from shardbook.errors import CheckpointError, DamagedCheckpointError, describe_os_error

T = TypeVar("T")
R = TypeVar("R")

# How long a tool's rank waits for the others to finish their work, which for one large file can take many hours.
# A rank that dies is noticed at once all the same, because its connections close.
_LONGEST_WAIT = datetime.timedelta(days=7)
_BACKGROUND_WAIT = datetime.timedelta(hours=2)

_last_plans: dict[Callable[..., Any], tuple[list[bytes], Sequence[Any]]] = {}
_connections: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
# In PyTorch 2.6, destroy_process_group deadlocks if a thread of gloo is just freeing a tensor. So ours outlive it.
_recent_messages: collections.deque[Any] = collections.deque(maxlen=8)
_HOST = torch.device("cpu")  # named wherever a message is made, since a job may have another default device


class _Failure(NamedTuple):
    message: str
    damaged: bool

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        if isinstance(error, OSError):
            return cls(describe_os_error(error), False)
        message = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        return cls(message, isinstance(error, DamagedCheckpointError))


class Team:
    """The ranks of a process group, or one process alone. Give one to a tool, and they share its work."""

    # Rank 0 leads. Every method is built on `exchange`, and a failure travels in place of a report. So wherever one
    # rank fails inside `together`, the others learn of it at their next step: all raise, and none waits for ever.

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @classmethod
    def current(cls, group: Any = None) -> "Team":
        """The ranks of `group` or of the default process group, or this process alone if there is none."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise CheckpointError(f"Rank {dist.get_rank()} is not in the process group that it was given.")
        return cls(dist.group.WORLD if group is None else group)

    def for_long_jobs(self) -> "Team":
        """The same ranks, waiting past their group's timeout, as a tool's idle ranks must. Collective."""
        return self._apart("long", _LONGEST_WAIT)  # older releases of gloo take no timeout for a single call

    def for_background(self) -> "Team":
        """The same ranks on a connection of their own. Collective.

        A thread can use it while training uses the first, and after ``destroy_process_group``.
        """
        return self._apart("background", _BACKGROUND_WAIT)

    def _apart(self, purpose: str, timeout: datetime.timedelta) -> "Team":
        """The same ranks on a separate connection, of which there is one for each `purpose`."""
        if self.size == 1:
            return Team()
        if not isinstance(self._group, dist.ProcessGroup):  # apart already, as when one tool calls another
            return self
        self.from_leader(lambda: None)  # a rank that has failed says so here, instead of never coming along
        return Team(self._own_connection(purpose, timeout))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, report: T, decide: Callable[[list[T]], Sequence[R]]) -> R:
        """Send `report` to the leader, where `decide` turns all the reports into one reply for each rank."""
        if self.size == 1:
            return decide([report])[0]
        return self._exchange(report, decide, None)

    def plan(self, report: T, decide: Callable[[list[T]], Sequence[R]]) -> R:
        """As `exchange`, for a pure `decide`. If every report is the same as last time, only their hashes are sent."""
        known: list[bytes] = []

        def recall(hashes: list[bytes]) -> list[Any]:
            nonlocal known
            known = hashes
            last_hashes, replies = _last_plans.get(decide, (None, []))
            return [(reply,) for reply in replies] if hashes == last_hashes else [None] * self.size

        def remember(reports: list[T]) -> Sequence[R]:
            _last_plans[decide] = known, decide(reports)
            return _last_plans[decide][1]

        recalled = self.exchange(hashlib.sha256(_encode(report)).digest(), recall)
        return recalled[0] if recalled else self.exchange(report, remember)

    def agree(self, report: T, decide: Callable[[list[T]], R]) -> R:
        """As `exchange`, with the same reply for all."""
        return self.exchange(report, lambda reports: [decide(reports)] * self.size)

    def from_leader(self, work: Callable[[], R]) -> R:
        """Run `work` on the leader once every rank has arrived, and give all of them its result."""
        return self.agree(None, lambda _: work())

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Fill `tensor` from the rank `source`. It is in host memory on all ranks, or on a GPU on all."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._wait((self._connection() if tensor.is_cpu else self._group).broadcast, [tensor], options)

    def share(self, jobs: Sequence[T], size: Callable[[T], int]) -> list[T]:
        """This rank's part of a list that every rank has, balanced by `size`. Nothing is sent."""
        if self.size == 1:
            return list(jobs)
        workers = balance([size(job) for job in jobs], [range(self.size)] * len(jobs))
        return [job for job, worker in zip(jobs, workers, strict=True) if worker == self.rank]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block on all ranks or, if it fails on any, raise on all."""
        try:
            yield
            self.from_leader(lambda: None)
        except Exception as error:
            if self.size > 1 and getattr(error, "known_to_group", None) != id(self._group):
                self._exchange(_Failure.of(error), list, error)
            if isinstance(error, OSError):
                raise CheckpointError(describe_os_error(error)) from error
            raise

    def _exchange(self, report: Any, decide: Callable[[list[Any]], Sequence[Any]], cause: Exception | None) -> Any:
        """Gather the reports and scatter the replies. If a report is a failure, or `decide` raises, all ranks raise."""
        reports = self._gather(report)
        replies: Sequence[Any] = []
        if self.leads:
            failed = [rank for rank, each in enumerate(reports) if isinstance(each, _Failure)]
            if failed:
                first = reports[failed[0]]
                blame = "" if len(failed) == self.size else f"On rank {failed[0]}: "
                replies = [first._replace(message=blame + first.message)] * self.size
            else:
                try:
                    replies = decide(reports)
                except Exception as error:
                    replies, cause = [_Failure.of(error)] * self.size, error
        reply = self._scatter(replies)
        if isinstance(reply, _Failure):
            kind = DamagedCheckpointError if reply.damaged else CheckpointError
            raise self._known_to_all(kind(reply.message)) from cause
        return reply

    def _gather(self, report: Any) -> list[Any]:
        message = _encode(None if self.leads else report)
        length = self._longest(len(message))
        if not length:
            return [report, *[None] * (self.size - 1)]
        sent = _padded(message, length)
        received = [torch.empty_like(sent) for _ in range(self.size)] if self.leads else []
        self._run(self._connection().gather, [received] if self.leads else [], [sent], dist.GatherOptions())
        return [report, *map(_decode, received[1:])]

    def _scatter(self, replies: Sequence[Any]) -> Any:
        messages = [_encode(reply) for reply in (None, *replies[1:])]
        length = self._longest(max(map(len, messages)))
        if not length:
            return replies[0] if self.leads else None
        received = torch.empty(length, dtype=torch.uint8, device=_HOST)
        sent = [[_padded(message, length) for message in messages]] if self.leads else []
        self._run(self._connection().scatter, [received], sent, dist.ScatterOptions())
        return replies[0] if self.leads else _decode(received)

    def _longest(self, length: int) -> int:
        longest, options = torch.tensor([length], device=_HOST), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._run(self._connection().allreduce, [longest], options)
        return int(longest)

    def _connection(self) -> Any:
        """What carries host memory between the ranks: the group, unless it is for GPUs alone, as NCCL is."""
        devices = getattr(self._group, "_device_types", [_HOST])  # a bare gloo connection does not say
        if _HOST in devices:
            return self._group
        options = getattr(self._group._get_backend(devices[0]), "options", None)
        return self._own_connection("host", getattr(options, "_timeout", dist.default_pg_timeout))

    def _own_connection(self, purpose: str, timeout: datetime.timedelta) -> Any:
        """Gloo between the same ranks, opened on first use. Unlike `new_group`, it needs no rank outside them."""
        opened = _connections.setdefault(self._group, {})
        if purpose not in opened:
            store = dist.PrefixStore(
                f"shardbook/{purpose}", dist.distributed_c10d._get_process_group_store(self._group)
            )
            try:
                # A store can outlive a group, and still hold the addresses of the ranks that met there before.
                meeting = (store.add("arrivals", 1) - 1) // self.size
                store = dist.PrefixStore(str(meeting), store)
                opened[purpose] = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
            except RuntimeError as error:
                raise self._known_to_all(
                    CheckpointError(
                        f"The ranks could not connect over gloo: {error}. Have all of them make this call, "
                        "and set GLOO_SOCKET_IFNAME to a network interface on which they reach one another."
                    )
                ) from error
        return opened[purpose]

    def _run(self, collective: Callable[..., Any], *args: Any) -> None:
        _recent_messages.append(args)
        self._wait(collective, *args)

    def _wait(self, collective: Callable[..., Any], *args: Any) -> None:
        try:
            if work := collective(*args):
                work.wait()
        except RuntimeError as error:
            raise self._known_to_all(CheckpointError(f"Lost contact with another rank: {error}")) from error

    def _known_to_all(self, error: CheckpointError) -> CheckpointError:
        error.known_to_group = id(self._group)  # type: ignore[attr-defined]
        return error


def _encode(message: Any) -> bytes:
    return b"" if message is None else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def _padded(message: bytes, length: int) -> torch.Tensor:
    # A pickle knows where it ends, so the padding needs no removing.
    return torch.frombuffer(bytearray(message.ljust(length)), dtype=torch.uint8)


def _decode(message: torch.Tensor) -> Any:
    data = message.numpy().data
    return pickle.loads(data) if data[:1] == pickle.PROTO else None
