"""Installing the package keeps what a training container ships. ``nox -s oldest newest`` show it with pip itself."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).resolve().parents[1] / "pyproject.toml").read_text())["project"]
DECLARED = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for line in lines
]
INSTALLED = {
    "torch": ["2.6.0a0+ecf3bae40a.nv25.1", "2.6.0+cu124", "2.11.0+cu130", "2.13.0a0+0123abc.nv26.5", "2.15.0.dev1"],
    "numpy": ["1.26.0", "2.5.4"],
    "transformers": ["4.50.0", "4.57.1", "5.27.1"],
    "huggingface_hub": ["0.26.0", "2.8.0"],
    "tokenizers": ["0.21.0", "0.23.3"],  # each transformers wants a narrow range
    "fsspec": ["2024.12.0", "2026.9.0"],  # datasets and s3fs pin it
    "omegaconf": ["2.3.0", "2.4.0"],  # Hydra pins it, and through it ANTLR
}


@pytest.mark.parametrize("name", INSTALLED)
def test_an_installed_version_is_kept(name):
    [requirement] = [each for each in DECLARED if each.name == name]
    # As pip does for a package that is already installed.
    assert [each for each in INSTALLED[name] if not requirement.specifier.contains(each, prereleases=True)] == []


def test_no_requirement_has_an_upper_bound():
    assert [str(each) for each in DECLARED if any(bound.operator != ">=" for bound in each.specifier)] == []
