"""The real trainers still write the files that tests/data/runs holds."""

import json
import subprocess
from pathlib import Path

import pytest

from peers import ROOT, peer_python

RUNS = ROOT / "tests" / "data" / "runs"


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("trainer", ["transformers", "lightning", "torchtitan", "verl", "bridge"])
def test_the_samples_hold_what_the_trainer_writes(trainer, tmp_path):
    script, fresh = Path(__file__).with_name("make_samples.py"), tmp_path / "fresh"
    subprocess.run([peer_python("trainers"), script, tmp_path / "scratch", fresh, trainer], check=True, timeout=600)
    for name in json.loads((fresh / "about.json").read_text()):
        assert listing(fresh / name) == listing(RUNS / name), name
