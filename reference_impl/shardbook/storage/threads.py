"""Run a few blocking jobs at once. Reading, writing and hashing all release the interpreter's lock."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from shardbook.balancing import balance

T = TypeVar("T")
R = TypeVar("R")

# Small jobs spend their time in Python, where threads only get in each other's way.
_MEAN_BYTES_WORTH_A_THREAD = 1 << 20


class Background(threading.Thread, Generic[R]):
    """A call that starts at once, in a thread. Unlike an executor, it still works while the program is exiting."""

    def __init__(self, function: Callable[..., R], *args: Any) -> None:
        super().__init__(daemon=True)
        self._function, self._arguments = function, args
        self._error: BaseException | None = None
        try:
            self.start()
        except RuntimeError:  # from Python 3.12, no thread starts at exit, when an asynchronous save may be finishing
            self.run()

    def run(self) -> None:
        try:
            self._value = self._function(*self._arguments)
        except BaseException as error:
            self._error = error
        self._arguments = ()  # which may be large

    def wait(self) -> None:
        if self.is_alive():
            self.join()

    def result(self) -> R:
        """Wait for the call, and return what it returned or raise what it raised."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


def in_threads(
    jobs: Sequence[T], sizes: Sequence[int], thread_count: int, work: Callable[[int, list[T]], R]
) -> list[R]:
    """Deal `jobs` into at most `thread_count` even piles, and call ``work(number, pile)`` on all of them at once."""
    count = min(thread_count, len(jobs)) if sum(sizes) >= _MEAN_BYTES_WORTH_A_THREAD * len(jobs) else 1
    if count <= 1:
        return [work(0, list(jobs))] if jobs else []
    owners = balance(sizes, [range(count)] * len(jobs))
    piles = [[job for job, owner in zip(jobs, owners, strict=True) if owner == number] for number in range(count)]
    others = [Background(work, number, piles[number]) for number in range(1, count)]
    try:
        first = work(0, piles[0])
    finally:
        for each in others:  # even after a failure, no thread may outlive the call and go on writing
            each.wait()
    return [first, *(each.result() for each in others)]
