"""Rules that the guide's sources must keep, checked without building it."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCE_LINK = re.compile(
    r"https?://(?:(?:www\.)?(?:github\.com|gitlab\.com|huggingface\.co)/\S+?/(?:blob|tree|raw|blame|resolve)"
    r"|raw\.githubusercontent\.com/[^/\s]+/[^/\s]+)/([^/\s)>]+)"
)
TAG_OR_COMMIT = re.compile(r"[0-9a-f]{7,40}|([a-z]+_)?v?\d+(\.\d+)+[\w.]*")


def unpinned_links(text):
    return [link[0] for link in SOURCE_LINK.finditer(text) if not TAG_OR_COMMIT.fullmatch(link[1])]


@pytest.mark.parametrize(
    ("link", "pinned"),
    [
        ("https://github.com/NVIDIA/Megatron-LM/blob/core_v0.12.3/setup.py", True),
        ("https://github.com/pytorch/pytorch/tree/v2.13.0/torch", True),
        ("https://github.com/NVIDIA/NeMo/blob/9c138a4/setup.py", True),
        ("https://github.com/NVIDIA/NeMo/issues/1", True),
        ("https://github.com/NVIDIA/NeMo/blob/main/setup.py", False),
        ("https://github.com/NVIDIA/Megatron-LM/tree/core_r0.8.0", False),  # a release branch
        ("https://raw.githubusercontent.com/pytorch/pytorch/master/setup.py", False),
    ],
)
def test_what_counts_as_pinned(link, pinned):
    assert (unpinned_links(f"see [this]({link}).") == []) == pinned


def test_links_into_other_projects_source_are_pinned():
    files = [file for folder in ("docs", "gallery", "reference_impl") for file in (ROOT / folder).rglob("*")]
    texts = [file for file in [ROOT / "README.md", *files] if file.suffix in (".md", ".rst", ".py", ".ipynb")]
    assert [(file, links) for file in texts if (links := unpinned_links(file.read_text()))] == []


def test_readme_setup_commands_are_the_tested_ones():
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    install, docs, tests = (line.partition("#")[0].strip() for block in blocks for line in block.splitlines())
    ci = (ROOT / ".ci/run").read_text()
    assert f"\n{tests} " in ci
    assert docs == tests.replace("-s tests", "-s docs") and "nox -s lint types docs" in ci
    assert install == 'pip install -c constraints.txt ".[hf,plot]"'


def test_fully_shard_is_always_given_a_mesh():
    """Its own choice is the machine's accelerator, even where `launch` has fallen back to the CPU."""
    files = [file for folder in ("docs/guide", "gallery", "tests") for file in (ROOT / folder).rglob("*")]
    ours = [file for file in files if not file.is_relative_to(ROOT / "tests/interop")]  # peers never use `launch`
    texts = [file for file in ours if file.suffix in (".md", ".py", ".ipynb")]
    calls = [(file.name, call) for file in texts for call in re.findall(r"fully_shard\(\w.*", file.read_text())]
    assert calls and [(name, call) for name, call in calls if "mesh=" not in call] == []


def test_the_readme_quotes_the_measured_figures():
    figures = json.loads((ROOT / "docs/guide/performance.json").read_text())
    readme = " ".join((ROOT / "README.md").read_text().split())

    def over_bridge(model, figure):
        tools = figures[f"peers, export_{model}, 1 GiB"]
        return tools["Megatron-Bridge"][figure] / tools["Shardbook"][figure]

    def over_best_save(workload):
        times = {tool: each["median"] for tool, each in figures[f"{workload}, tmpfs"]["save"].items()}
        return min(times["DCP"], times["DCP, tuned"], times["Megatron"]) / times["Shardbook"]

    assert f"Hugging Face {over_bridge('dense', 'seconds'):.1f} times as fast" in readme
    assert f"experts {over_bridge('experts', 'seconds'):.1f} times as fast" in readme
    assert f"at most 1/{int(min(over_bridge(model, 'mebibytes') for model in ('dense', 'experts')))} of" in readme
    assert "large tensors about as fast" in readme and over_best_save("large") == pytest.approx(1, abs=0.1)
    assert f"small tensors {over_best_save('many'):.0f} times as fast" in readme
