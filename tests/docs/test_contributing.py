"""The contributor's page, followed literally on a copy of the package, adds a format and a family."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny_models import TRANSFORMERS, load_model, save_model

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "reference_impl/shardbook"
PAGE = (ROOT / "docs/contributing.md").read_text()
#: Runs one command line for each line of input, so that torch is imported only once.
COMMAND_LOOP = """
import contextlib, io, json, shlex, sys
from shardbook.cli.main import main

for line in sys.stdin:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main(shlex.split(line))
        except SystemExit as end:
            status = end.code
    print(json.dumps([status, output.getvalue()]), flush=True)
"""


def fences(heading, language):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def follow(heading, root):
    """Save the section's one file and make its one edit. In a diff, an empty line separates the changes."""
    [source], [diff] = fences(heading, "python"), fences(heading, "diff")
    new = root / source.partition("\n")[0].removeprefix("# ")
    assert not new.exists()
    new.write_text(source)

    header, _, changes = diff.partition("\n")
    listing = root / header.removeprefix("--- ")
    text = listing.read_text()
    for change in changes.split("\n\n"):
        before, after = ("".join(f"{line[1:]}\n" for line in change.splitlines() if line[0] != sign) for sign in "+-")
        assert text.count(before) == 1, f"The page's edit no longer fits {listing.name}: {before}"
        text = text.replace(before, after)
    listing.write_text(text)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("contributor")


@pytest.fixture(scope="module")
def shardbook(work):
    """Runs a command of the edited package in `work`, checks its exit status, and returns what it printed."""
    shutil.copytree(ROOT / PACKAGE, work / PACKAGE)
    follow("Add a format", work)
    follow("Add a model family", work)
    environment = os.environ | {"PYTHONPATH": str(work / "reference_impl")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", COMMAND_LOOP], cwd=work, env=environment, **pipes) as process:

        def run(line, status=0):
            print(line, file=process.stdin, flush=True)
            found, output = json.loads(process.stdout.readline())
            assert found == status, output
            return output

        yield run


@pytest.fixture(scope="module")
def report(shardbook, work):
    """The report of converting a real .nemo to ``model.flat``."""
    shutil.copytree(ROOT / "tests/data/corpus/nemo/nemo_tokenizer", work / "source")
    return json.loads(shardbook("convert source/checkpoint.nemo model.flat --to flat --json"))


def test_the_format_is_written_inspected_and_compared(shardbook, report):
    found = json.loads(shardbook("inspect model.flat --json"))
    assert found["format"] == report["format"] == "flat"
    assert len(found["tensors"]) == report["tensors"] > 0
    shardbook("convert source/checkpoint.nemo model.safetensors --to safetensors")
    shardbook("diff model.safetensors model.flat")
    shardbook("diff source/checkpoint.nemo model.flat")


def test_the_report_names_what_the_format_cannot_hold(shardbook, report):
    dropped = [name for names in report["dropped"].values() for name in names]
    assert "the config" in dropped
    assert any(name.endswith("tokenizer.model") for name in dropped)

    source = ROOT / "tests/data/corpus/megatron/mcore012_torch_dist_gpt_tp2_dp2_model_space/checkpoint"
    by_reason = json.loads(shardbook(f"convert '{source}' state.flat --to flat --json"))["dropped"]
    assert "args" in by_reason["all but the tensors, since flat holds nothing else"]


def test_verify_finds_damage_in_the_format(shardbook, report, work):
    shardbook("verify model.flat")
    data = (work / "model.flat").read_bytes()
    (work / "flipped.flat").write_bytes(data[:8] + bytes([data[8] ^ 1]) + data[9:])
    assert "CRC-32" in shardbook("verify flipped.flat", status=1)
    (work / "short.flat").write_bytes(data[:-20])
    shardbook("verify short.flat", status=1)
    (work / "garbled.flat").write_bytes(data[:-9] + b"?" + data[-8:])
    assert "is damaged" in shardbook("verify garbled.flat", status=1)


def test_the_format_is_averaged(shardbook, work):
    for name, scale in {"low": 1, "middle": 2, "high": 3}.items():
        torch.save({"weight": scale * torch.arange(6.0)}, work / f"{name}.pt")
        shardbook(f"convert {name}.pt {name}.flat --to flat")
    shardbook("average low.flat high.flat -o mean.flat")
    assert json.loads(shardbook("inspect mean.flat --json"))["format"] == "flat"
    shardbook("diff mean.flat middle.pt")
    shardbook("diff mean.flat low.pt", status=1)


@pytest.mark.skipif(TRANSFORMERS < (4, 54), reason="this transformers has no ERNIE 4.5")
@pytest.mark.parametrize(("to", "use_bias"), [("torch_dist", False), ("nemo --tp 2", True)])
def test_the_family_converts_both_ways(shardbook, work, to, use_bias):
    name = to.split()[0]
    original = load_model(save_model(work / f"{name}-hf", "ernie4_5", use_bias=use_bias, head_dim=8))
    assert "not known" not in shardbook(f"convert {name}-hf {name} --to {to}")
    assert "linear_qkv.weight" in shardbook(f"inspect {name}")
    shardbook(f"convert {name} {name}-back --to hf")
    back, ids = load_model(work / f"{name}-back"), torch.arange(12)[None]
    assert type(back).__name__ == "Ernie4_5ForCausalLM"
    assert torch.equal(back(ids).logits, original(ids).logits)
