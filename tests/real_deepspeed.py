"""Real DeepSpeed, in its own environment, for the interop tests, the benchmark and the guide's samples."""

import json
import os
import subprocess
from pathlib import Path

from peers import peer_python

PEER = Path(__file__).parent / "interop" / "deepspeed" / "peer.py"
# The peer is installed uncompiled. Without bytecode every import of it would be slow, and a benchmark unfair.
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def python(*arguments):
    """Run the peer's interpreter, and return the finished process."""
    command = [peer_python("deepspeed"), *arguments]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, errors="replace")


def run_jobs(folder, jobs):
    """Run `jobs` in order. Each is the arguments of `train` in peer.py, and works in `folder`/<its name>."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    done = python(PEER, folder / "jobs.json")
    for name in jobs:
        if not any((folder / name / file).exists() for file in ("result.pt", "error.txt")):
            raise RuntimeError(f"The DeepSpeed job {name} died:\n{done.stderr[-4000:]}")
