"""The real peft loads what ``--to peft`` writes, and gives the logits that Megatron's model gave with that adapter."""

import json
import subprocess
from pathlib import Path

import pytest

import shardbook
from corpus import BUNDLED, case
from peers import peer_python

CASES = [each for each in sorted((BUNDLED / "adapters").glob("*/")) if not each.name.startswith("peft")]


def by_peft(*arguments):
    command = [peer_python("peft"), Path(__file__).with_name("by_peft.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.filterwarnings("ignore:.*tokenizer")
@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_peft_loads_a_megatron_adapter(folder, tmp_path):
    shardbook.convert(folder / "base", tmp_path / "base", to="hf")
    shardbook.convert(next(folder.glob("checkpoint*")), tmp_path / "adapter", to="peft")
    (error,) = json.loads(by_peft("logits", tmp_path / "base", tmp_path / "adapter", folder / "logits.safetensors"))
    assert error < 1e-5


def test_peft_still_writes_the_samples(tmp_path):
    by_peft("samples", tmp_path)
    written = sorted(each.name for each in tmp_path.iterdir())
    assert written == sorted(each.name for each in (BUNDLED / "adapters").glob("peft_*"))
    for name in written:
        for part in ("checkpoint", "expected.safetensors"):
            assert shardbook.diff(tmp_path / name / part, case("adapters", name) / part, atol=1e-6).equal, name
