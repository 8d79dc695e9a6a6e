"""What a newcomer tries first works when it is run twice, and each page names what it needs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def extensions(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/_ext")


@pytest.mark.parametrize("page", ["README.md", "docs/index.md", "docs/guide/install.md"])
def test_the_first_examples_can_be_run_again(page, tmp_path):
    (tmp_path / "samples").symlink_to(ROOT / "tests/data/corpus")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    text = (ROOT / page).read_text()
    runs = [["-m", "shardbook", *line.split()] for line in re.findall(r"^\$ shardbook (.*)", text, re.MULTILINE)]
    runs += [["-c", code] for code in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)]
    assert runs
    for arguments in runs * 2:
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("source", "extras"),
    [
        ("Prose about transformers, matplotlib and `--plot`.", []),
        ("```pycon\n>>> import shardbook, torch, transformers\n```", ["hf"]),
        ("```python\nfrom safetensors.torch import load_file\nimport matplotlib.pyplot\n```", ["hf", "plot"]),
        ("```console\n$ shardbook inspect x --plot x.png\n```", ["plot"]),
        ("```{computed}\nimport matplotlib\n```\n```python\nimport lightning as L\n```", ["lightning"]),
        ("```{python}\n:alt: A picture.\n:hide:\nimport matplotlib\n```", []),
        ("```python\nimport torch as t, transformers\nfrom x import lightning\n```", ["hf"]),
        ("```{not-executed} python\n:reason: none.\nimport s3fs\n```", []),
        ("% needs: hf", ["hf"]),
    ],
)
def test_extras_follow_from_the_code_that_the_reader_sees(source, extras):
    from needs import extras_for

    assert extras_for(source) == extras


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, None),
        ({"GITHUB_SERVER_URL": "https://git.example", "GITHUB_REPOSITORY": "a/b"}, "https://git.example/a/b"),
        ({"CI_PROJECT_URL": "https://git.example/a/b"}, "https://git.example/a/b"),
    ],
)
def test_the_repository_is_the_one_that_hosted_ci_names(variables, address, monkeypatch):
    from downloads import repository

    monkeypatch.setattr("os.environ", variables)
    assert repository() == address


@pytest.mark.parametrize(("is_clone", "expected"), [(True, ["kept.py"]), (False, [".gitignore", "kept.py", "mine.py"])])
def test_the_source_archive_takes_no_stray_files(is_clone, expected, tmp_path, monkeypatch):
    import downloads

    root = tmp_path / "source"
    root.mkdir()
    for name in (".gitignore", "kept.py", "mine.py", "ignored.log"):
        (root / name).write_text("*.log\n")
    if is_clone:
        subprocess.run("git init -q && git add kept.py", shell=True, cwd=root, check=True)
    monkeypatch.setattr(downloads, "ROOT", root)
    assert downloads.source_files(tmp_path) == expected
