"""Share jobs out among ranks or threads."""

from collections.abc import Sequence


def balance(sizes: Sequence[int], candidates: Sequence[Sequence[int]]) -> list[int]:
    """Give each job to one of its candidate workers, so that the workers' totals come out about even.

    Jobs with the least choice go first, and among those the largest.
    """
    load: dict[int, int] = {}
    chosen = [0] * len(sizes)
    for job in sorted(range(len(sizes)), key=lambda job: (len(candidates[job]), -sizes[job])):
        chosen[job] = worker = min(candidates[job], key=lambda worker: load.get(worker, 0))
        load[worker] = load.get(worker, 0) + sizes[job]
    return chosen
