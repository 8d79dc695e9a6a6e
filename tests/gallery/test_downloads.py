"""Each gallery entry runs away from the site's build, in the two forms in which a reader can download it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from sphinx_gallery.notebook import python_to_jupyter_cli

GALLERY = Path(__file__).resolve().parents[2] / "gallery"


@pytest.fixture(params=sorted(GALLERY.rglob("*.py")), ids=lambda script: script.stem)
def script(request, tmp_path):
    return Path(shutil.copy(request.param, tmp_path))


def test_runs_as_a_script_and_leaves_nothing_behind(script):
    environ = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run([sys.executable, script], cwd=script.parent, env=environ, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)
    assert list(script.parent.iterdir()) == [script]


def test_runs_as_a_notebook_and_draws(script):
    python_to_jupyter_cli([str(script)])
    notebook = nbformat.read(script.with_suffix(".ipynb"), as_version=4)
    nbclient.execute(notebook, cwd=str(script.parent), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
