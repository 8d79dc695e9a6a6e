"""Ranks wait for one that is busy, however short their group's timeout, but not for one that is gone."""

import datetime
import os
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

import shardbook
from damage import weights, write
from shardbook.team import Team

TIMEOUT_SECONDS = 2


def impatient_group():
    dist.barrier()  # the timeout covers connecting too
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS))


def test_idle_ranks_outwait_a_slow_single_file_write(tmp_path):
    def convert():
        delays = [2 * TIMEOUT_SECONDS]

        def dawdle(done, total):
            time.sleep(delays.pop() if delays else 0)

        team = Team.current(impatient_group())
        shardbook.convert(tmp_path / "source", tmp_path / "out", to="safetensors", team=team, progress=dawdle)
        return not delays

    write(tmp_path / "source", weights())
    assert shardbook.launch(convert, 2, timeout=60) == [True, False]
    assert shardbook.diff(tmp_path / "source", tmp_path / "out").equal


# `launch` stops every rank when one dies, so these two are plain processes.
LEADER_DIES = """
import os, sys
import torch.distributed as dist
from shardbook.team import Team

dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=int(sys.argv[2]), world_size=2)
Team.current().from_leader(lambda: os._exit(9))
"""


def test_a_rank_that_dies_is_noticed_at_once(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", LEADER_DIES, tmp_path / "store"]
    leader = subprocess.Popen([*command, "0"], env=environment)
    try:
        survivor = subprocess.run([*command, "1"], env=environment, capture_output=True, text=True, timeout=120)
    finally:
        leader.kill()
        leader.wait()
    assert "Lost contact with another rank" in survivor.stderr


def test_a_collective_step_keeps_the_timeout_of_its_group():
    def wait_for_a_rank_that_never_comes():
        team, said = Team.current(impatient_group()), None
        if team.leads:
            with pytest.raises(shardbook.CheckpointError) as caught:
                team.from_leader(lambda: None)
            said = str(caught.value)
        dist.barrier()
        return said

    assert "Lost contact" in shardbook.launch(wait_for_a_rank_that_never_comes, 2, timeout=60)[0]
