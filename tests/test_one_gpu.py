"""The script for a single GPU works, as far as a CPU can show."""

import os
import subprocess
import sys
import time

import torch

import one_gpu


def test_rehearsal(tmp_path):
    command = [sys.executable, one_gpu.__file__, "--rehearse", "--folder", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("Rehearsal on the CPU") and done.stdout.count("| passed") == len(one_gpu.CHECKS)
    assert list(tmp_path.iterdir()) == []


def test_without_a_gpu_it_refuses_rather_than_rehearse():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, one_gpu.__file__], env=hidden, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "no GPU here" in done.stderr


def test_a_wrong_value_on_a_rank_fails_its_check(tmp_path):
    def check(setting):
        setting.launch(lambda _: one_gpu.require_same({"w": torch.ones(2)}, {"w": torch.zeros(2)}), 1)

    passed, row = one_gpu.run(check, one_gpu.Setting(torch.device("cpu"), tmp_path, time.monotonic() + 100, 1))
    assert not passed and "FAILED: AssertionError: w differs" in row
