"""Run a few blocking jobs at once. Reading, writing and hashing all release the interpreter's lock."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from shardbook.geometry import balance

T = TypeVar("T")
R = TypeVar("R")

# Small jobs spend their time in Python, where threads only get in each other's way.
_MEAN_BYTES_WORTH_A_THREAD = 1 << 20


def in_threads(
    jobs: Sequence[T], sizes: Sequence[int], thread_count: int, work: Callable[[int, list[T]], R]
) -> list[R]:
    """Deal `jobs` into at most `thread_count` even piles, and call ``work(number, pile)`` on all of them at once."""
    count = min(thread_count, len(jobs)) if sum(sizes) >= _MEAN_BYTES_WORTH_A_THREAD * len(jobs) else 1
    if count <= 1:
        return [work(0, list(jobs))] if jobs else []
    owners = balance(sizes, [range(count)] * len(jobs))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def run(number: int) -> None:
        try:
            results[number] = work(number, [job for job, owner in zip(jobs, owners, strict=True) if owner == number])
        except BaseException as error:
            errors.append(error)

    threads = []
    for number in range(1, count):
        thread = threading.Thread(target=run, args=(number,))
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # a save that is finishing while the interpreter exits may start no thread
            run(number)
    run(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(count)]
