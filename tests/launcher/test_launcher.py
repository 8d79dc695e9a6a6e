import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import shardbook


def sum_of_ranks(scale):
    total = torch.tensor(dist.get_rank() * scale, device=shardbook.device())
    dist.all_reduce(total)
    return dist.get_rank(), total.item()


def record_pid(folder, pid=None):
    (folder / str(pid or os.getpid())).touch()
    dist.barrier()


def survivors(folder):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(file.name) for file in folder.iterdir()]
    assert pids
    deadline = time.monotonic() + 10
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [pid for pid in pids if alive(pid)]


def test_results_come_back_in_rank_order():
    assert shardbook.launch(sum_of_ranks, 3, 10) == [(0, 30), (1, 30), (2, 30)]


def test_prints_come_back_in_rank_order(capsys):
    def speak():
        time.sleep(0.1 * (dist.get_rank() == 0))
        print("rank", dist.get_rank(), "é")
        os.write(2, b"from C\n")

    shardbook.launch(speak, 2)
    assert capsys.readouterr() == ("rank 0 é\nrank 1 é\n", "from C\n" * 2)


def test_each_job_gets_the_callers_current_surroundings(tmp_path, monkeypatch):
    shardbook.launch(int, 1)  # the server is older than the changes below
    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    [seen] = shardbook.launch(lambda: (Path.cwd(), os.environ["COLOUR"], __import__("late_module").VALUE), 1)
    assert seen == (tmp_path, "teal", 7)


def test_lowest_failing_rank_is_blamed_with_its_own_exception(tmp_path):
    def fail():
        record_pid(tmp_path)
        if dist.get_rank() > 0:
            raise shardbook.CheckpointError(f"no luck on {dist.get_rank()}")
        dist.barrier()

    with pytest.raises(shardbook.CheckpointError, match="^no luck on 1$") as caught:
        shardbook.launch(fail, 3)
    assert "rank 1 of 3" in str(caught.value.__cause__)
    assert "in fail" in str(caught.value.__cause__)
    assert survivors(tmp_path) == []


def test_exception_that_cannot_travel_arrives_as_text():
    def fail():
        raise ValueError("holds a lock", threading.Lock())

    with pytest.raises(ChildProcessError, match="(?s)rank 0 of 1.*holds a lock"):
        shardbook.launch(fail, 1)


def test_exit_in_a_rank_does_not_exit_the_caller():
    with pytest.raises(ChildProcessError, match="SystemExit: 0"):
        shardbook.launch(sys.exit, 1, 0)


def test_death_is_blamed_rather_than_the_lost_connection(tmp_path, capsys):
    def die():
        record_pid(tmp_path, subprocess.Popen(["sleep", "600"]).pid)
        dist.barrier()
        if dist.get_rank() == 1:
            print("last words", end="")
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(ChildProcessError, match="Rank 1 of 2 was killed by signal 9"):
        shardbook.launch(die, 2)
    assert capsys.readouterr().out == "last words"
    assert survivors(tmp_path) == []


def test_timeout_shows_where_the_ranks_are_stuck(tmp_path):
    def stuck_here():
        record_pid(tmp_path)
        time.sleep(600)

    with pytest.raises(TimeoutError, match=r"(?s)Ranks \[0\] of 1 .* in stuck_here"):
        shardbook.launch(stuck_here, 1, timeout=3)
    assert survivors(tmp_path) == []


def test_background_work_and_clean_up_finish_after_the_function_returns(tmp_path):
    def leave_work_behind():
        global scratch
        scratch = tempfile.TemporaryDirectory(dir=tmp_path)
        threading.Timer(0.2, (tmp_path / "thread").touch).start()
        atexit.register(lambda: (tmp_path / "thread").rename(tmp_path / "thread, then atexit"))
        ThreadPoolExecutor().submit(int)  # an idle pool must not block the exit

    shardbook.launch(leave_work_behind, 1)
    assert [file.name for file in tmp_path.iterdir()] == ["thread, then atexit"]


def test_jobs_can_run_at_the_same_time(tmp_path):
    def meet(mine, other):
        (tmp_path / mine).touch()
        while not (tmp_path / other).exists():
            time.sleep(0.01)
        return mine

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(shardbook.launch, meet, 1, *names, timeout=60) for names in ("ab", "ba")]
    assert [job.result() for job in jobs] == [["a"], ["b"]]


def test_launch_inside_a_job_is_refused():
    with pytest.raises(shardbook.CheckpointError, match="already a rank.*dist_checkpointing"):
        shardbook.launch(lambda: shardbook.launch(int, 2), 1)


@pytest.mark.parametrize("world_size", [0, -1, "2", 1.5])
def test_bad_world_size_is_refused(world_size):
    with pytest.raises(shardbook.CheckpointError, match="positive integer"):
        shardbook.launch(int, world_size)


def test_unguarded_script_runs_once_and_its_ranks_die_with_it(tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    script = tmp_path / "script.py"
    script.write_text(
        "import os, pathlib, time, shardbook\n"
        "print('top level', flush=True)\n"
        "def work(caller):\n"
        "    import psutil\n"
        "    me = psutil.Process()\n"
        "    for process in (me, me.parent(), me.parent().parent()):\n"
        f"        pathlib.Path({str(pids)!r}, str(process.pid)).touch()\n"
        "    os.kill(caller, 9)\n"
        "    time.sleep(600)\n"
        "shardbook.launch(work, 1, os.getpid())\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-9, "top level\n")
    assert survivors(pids) == []


def test_fp8_tensors_travel_both_ways():
    values = torch.arange(6.0).reshape(2, 3).to(torch.float8_e4m3fn)
    (result,) = shardbook.launch(lambda sent: sent.t(), 1, values)
    assert (result.dtype, result.float().tolist()) == (values.dtype, [[0, 3], [1, 4], [2, 5]])


def test_a_function_may_name_modules_that_are_not_plain_ones():
    def by_accident():  # `dist` and any attribute called `config` make cloudpickle send torch.distributed.config
        return dist.get_rank(), types.SimpleNamespace(config=1).config

    def on_purpose():
        return torch.backends.cudnn.__name__

    assert shardbook.launch(lambda: (by_accident(), on_purpose()), 1) == [((0, 1), "torch.backends.cudnn")]


@pytest.mark.parametrize(
    ("preloaded", "expected"),
    [
        ("raise SystemExit('cannot start')", "ended unexpectedly.\ncannot start"),
        # As macOS answers for a group whose processes have all died.
        ("import os\ndef killpg(pid, number): raise PermissionError\nos.killpg = killpg", "exited with status 3"),
    ],
)
def test_trouble_in_the_server_is_reported_for_what_it_is(tmp_path, preloaded, expected):
    (tmp_path / "trouble.py").write_text(preloaded)
    command = [sys.executable, "-c", "import os, shardbook; shardbook.launch(os._exit, 1, 3)"]
    environ = os.environ | {"SHARDBOOK_PRELOAD": "trouble"}
    assert expected in subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True).stderr
