"""A reader who has only the built site follows its Install page in a fresh environment, and gets a converted sample."""

import html
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from corpus import case
from peers import ROOT

SITE = Path(os.environ.get("SHARDBOOK_SITE", ROOT / "build" / "html"))
PAGE = SITE / "guide" / "install.html"


def follow(sections, folder):
    """Download what the sections link to, and type their commands into one shell."""
    assert PAGE.exists(), "Build the site first: nox -s docs"
    commands = []
    for section in sections:
        markup = PAGE.read_text().partition(f'<section id="{section}">')[2].partition("</section>")[0]
        assert markup, f"The page has no section {section}."
        for link in re.findall(r'<a href="([^"]+)" download>', markup):
            shutil.copy(PAGE.parent / link, folder)
        for language, block in re.findall(r"highlight-(sh|transcript) .*?<pre>(.*?)</pre>", markup, re.DOTALL):
            lines = html.unescape(re.sub("<.*?>", "", block)).splitlines()
            commands += lines if language == "sh" else [line[2:] for line in lines if line.startswith("$ ")]
    # A site built by hosted CI also offers a clone, which needs the network.
    script = re.sub(r"git clone .*\ncd .*\n", "", "\n".join(commands))
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SHARDBOOK"))}
    done = subprocess.run(["bash", "-exc", script], cwd=folder, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    follow(["download", "install-the-package", "convert-a-sample"], folder)
    return folder


def test_the_three_steps_convert_a_sample(folder):
    expected = load_file(case("models", "qwen3_moe_mlm_te_ep2") / "hf_weights.safetensors")
    torch.testing.assert_close(load_file(folder / "qwen3/model.safetensors"), expected, rtol=0, atol=0)
    assert (folder / ".venv/bin/shardbook").exists()


def test_the_source_archive_installs_and_holds_what_a_clone_holds(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{folder / '.venv/bin'}{os.pathsep}{os.environ['PATH']}")
    follow(["get-the-source"], folder)
    [source] = filter(Path.is_dir, folder.glob("shardbook-*"))
    [origin] = folder.glob(".venv/lib/*/site-packages/shardbook-*/direct_url.json")
    assert f'{source.as_uri()}"' in origin.read_text()
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    with tarfile.open(f"{source}.tar.gz") as archive:
        assert {member.name.partition("/")[2] for member in archive if not member.isdir()} == set(tracked)
