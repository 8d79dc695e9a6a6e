import threading
import time

import pytest

from shardbook.storage.threads import in_threads

JOBS, SIZES = "abc", [1 << 20] * 3


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_is_raised_only_once_every_thread_has_ended(failing):
    ended = []

    def work(number, pile):
        if number == failing:
            raise KeyError(number)
        time.sleep(0.05 * number)
        ended.append(number)

    with pytest.raises(KeyError):
        in_threads(JOBS, SIZES, 3, work)
    assert sorted([*ended, failing]) == [0, 1, 2]


def test_the_work_is_done_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_threads(JOBS, SIZES, 3, lambda number, pile: (number, len(pile))) == [(0, 1), (1, 1), (2, 1)]
