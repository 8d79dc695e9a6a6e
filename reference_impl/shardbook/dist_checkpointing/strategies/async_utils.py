"""Run saves in the background, one after another, and bring their outcome back to the training loop."""

import atexit
import collections
import concurrent.futures.thread  # noqa: F401 (see the last line)
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from shardbook.errors import CheckpointError
from shardbook.team import Team

logger = logging.getLogger(__name__)


class AsyncRequest(NamedTuple):
    """A save that is ready to be written. Schedule it on an :class:`AsyncCallsQueue`, on every rank."""

    #: Does the writing, in the background.
    async_fn: Callable[..., Any] | None
    #: Its arguments.
    async_fn_args: tuple[Any, ...]
    #: Called in order, in the training thread, once every rank has finished writing.
    finalize_fns: list[Callable[[], Any]]
    #: Whether the request has been scheduled, and so can no longer be changed.
    is_frozen: bool = False

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        """Have `fn` called after the checkpoint is complete."""
        if self.is_frozen:
            raise RuntimeError("A frozen AsyncRequest cannot take another finalize function.")
        self.finalize_fns.append(fn)

    def execute_sync(self) -> None:
        """Write and finalize now. Collective."""
        queue = AsyncCallsQueue()
        queue.schedule_async_request(self)
        queue.close()

    def freeze(self) -> "AsyncRequest":
        """A copy that takes no more finalize functions."""
        if not isinstance(self.is_frozen, bool):
            raise CheckpointError(
                "The fourth field of an AsyncRequest is is_frozen here, and async_fn_kwargs in newer Megatron. "
                "Bind keyword arguments with functools.partial."
            )
        return self._replace(finalize_fns=list(self.finalize_fns), is_frozen=True)


def _adopt(request: Any) -> AsyncRequest:
    """Megatron's own requests may also have keywords, and a function that copies the tensors to the host at once."""
    if isinstance(request, AsyncRequest):
        return request
    write, args = request.async_fn, list(request.async_fn_args)
    if preload := getattr(request, "preload_fn", None):
        args[1] = preload()
    if keywords := getattr(request, "async_fn_kwargs", None):
        write = functools.partial(write, **keywords)
    return AsyncRequest(write, tuple(args), request.finalize_fns)


_unfinalized: list["_Call"] = []


class _Call(threading.Thread):
    """Not a daemon, so the interpreter waits for it before it exits."""

    def __init__(self, number: int, request: AsyncRequest) -> None:
        super().__init__(name="shardbook-save", daemon=False)
        self.number, self.request = number, request
        self.error: Exception | None = None
        # Saves take turns, so that they commit in order and never talk over one another.
        self._earlier = _unfinalized[-1] if _unfinalized else None
        _unfinalized.append(self)

    def run(self) -> None:
        if self._earlier is not None:
            self._earlier.join()
            self._earlier = None
        try:
            if self.request.async_fn is not None:
                self.request.async_fn(*self.request.async_fn_args)
        except Exception as error:
            self.error = error


def wait_for_background() -> None:
    """Wait until this rank has written every scheduled save. They still need finalizing."""
    if _unfinalized:
        _unfinalized[-1].join()


class AsyncCallsQueue:
    """The saves that are under way. Every rank keeps one, and makes the same calls on it.

    Args:
        persistent: Accepted as in Megatron. Each save runs in a thread, which costs nothing to start.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._calls: collections.deque[_Call] = collections.deque()
        self._scheduled = 0

    @classmethod
    def warmup_persistent_caller(cls, rank: int, *options: Any, **named_options: Any) -> None:
        """Accepted as in Megatron. There is no worker process to start."""

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Start writing, and return the call's number."""
        call = _Call(self._scheduled, _adopt(async_request).freeze())
        call.start()
        self._calls.append(call)
        self._scheduled += 1
        return call.number

    def maybe_finalize_async_calls(self, blocking: bool = False, no_dist: bool = False) -> list[int]:
        """Finalize the saves that every rank has finished, and return their numbers. Collective.

        Args:
            blocking: Whether to wait for all of them.
            no_dist: Go by this rank's own outcome, and ask no other. The call is then not collective.

        Raises:
            CheckpointError: On every rank, if a save failed on any.
        """
        team, finalized = Team() if no_dist else Team.current(), []
        while self._calls:
            call = self._calls[0]
            if blocking:
                call.join()
            if not team.agree(not call.is_alive(), all):
                break
            _unfinalized.remove(self._calls.popleft())
            with team.together():
                if call.error is not None:
                    raise CheckpointError(f"The asynchronous save failed: {call.error}") from call.error
            for finalize in call.request.finalize_fns:
                finalize()
            finalized.append(call.number)
        return finalized

    def get_num_unfinalized_calls(self) -> int:
        """How many saves have been scheduled and not finalized."""
        return len(self._calls)

    def close(self, abort: bool = False) -> None:
        """Wait for every save, and finalize it. Collective.

        Args:
            abort: Return at once instead, and ask no other rank. A write that is under way runs to its end, but its
                finalize functions are never called.
        """
        while abort and self._calls:
            self._calls.popleft().request.finalize_fns.clear()
        self.maybe_finalize_async_calls(blocking=True)


@atexit.register
def _finalize_at_exit() -> None:
    """The process group may be gone by now, so each rank goes by its own outcome."""
    while _unfinalized:
        call = _unfinalized.pop(0)
        call.join()
        if call.error is not None:
            logger.error("An asynchronous save failed, and the program never asked how it went: %s", call.error)
            continue
        for finalize in call.request.finalize_fns:
            finalize()


# Object stores' clients need thread pools, which Python closes early in its exit. A hook added after theirs runs first.
threading._register_atexit(wait_for_background)  # type: ignore[attr-defined]
