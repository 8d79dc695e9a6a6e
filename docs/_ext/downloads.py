"""What the site offers for download: the package, its source, the samples, and notebooks that stand alone."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from session import ROOT, SAMPLES

SOURCE = [".ci", ".github", ".gitattributes", ".gitignore", "README.md", "conf.py", "constraints.txt", "noxfile.py"]
SOURCE += ["pyproject.toml", "docs", "gallery", "reference_impl", "tests"]
GENERATED = re.compile(r"__pycache__|\.egg-info|\.ipynb_checkpoints|/docs/(gallery|sg_execution_times)")
BUILD_WHEEL = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
ROLE = re.compile(r":((?:py:)?\w+):`(?:([^`<]+?)\s*<)?([^`>]+)>?`")


def repository() -> str | None:
    """The repository's address, where GitHub's or GitLab's CI builds the site."""
    if name := os.environ.get("GITHUB_REPOSITORY"):
        return f"{os.environ['GITHUB_SERVER_URL']}/{name}"
    return os.environ.get("CI_PROJECT_URL")


def pack(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html" or "guide/install" not in app.env.found_docs:
        return
    with tarfile.open(app.outdir / "samples.tar.gz", "w:gz") as archive:
        archive.add(SAMPLES, "samples", filter=_for_readers)

    name = f"shardbook-{app.config.release}"
    with tarfile.open(app.outdir / f"{name}.tar.gz", "w:gz") as archive:
        for entry in SOURCE:
            archive.add(ROOT / entry, f"{name}/{entry}", filter=_for_readers)
    # The wheel is built from the archive, which shows that the archive is enough.
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "xzf", app.outdir / f"{name}.tar.gz", "-C", folder], check=True)
        command = [sys.executable, "-c", BUILD_WHEEL, app.outdir]
        subprocess.run(command, cwd=Path(folder, name), check=True, stdout=subprocess.DEVNULL)


def _for_readers(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if GENERATED.search(member.name) else member


def rewrite_gallery_notebooks(app: Sphinx, env: BuildEnvironment) -> None:
    """Jupyter knows no Sphinx roles, and would show them as they are typed."""

    def as_markdown(match: re.Match[str]) -> str:
        role, text, target = match.groups()
        if role != "doc":
            return text or f"`{target.rpartition('.')[2] if target.startswith('~') else target}`"
        title = env.titles.get(target.lstrip("/"))
        page = f"*{title.astext() if title else target}*"
        return f"{text} (see {page} in the guide)" if text else page

    for file in app.srcdir.glob("gallery/**/*.ipynb"):
        notebook = nbformat.read(file, as_version=4)
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = ROLE.sub(as_markdown, cell.source)
        nbformat.write(notebook, file)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("env-updated", rewrite_gallery_notebooks)
    app.connect("build-finished", pack)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
