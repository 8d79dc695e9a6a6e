"""What the site offers for download: the package, its source, the samples, and notebooks that stand alone."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from needs import USES_SAMPLES, extras_for
from session import ROOT, SAMPLES

BUILD_WHEEL = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
ROLE = re.compile(r":((?:py:)?\w+):`(?:([^`<]+?)\s*<)?([^`>]+)>?`")


def repository() -> str | None:
    """The repository's address, where GitHub's or GitLab's CI builds the site."""
    if name := os.environ.get("GITHUB_REPOSITORY"):
        return f"{os.environ['GITHUB_SERVER_URL']}/{name}"
    return os.environ.get("CI_PROJECT_URL")


def source_files(scratch: Path) -> list[str]:
    """What git tracks. An unpacked archive is no repository, so there it is whatever git would not ignore."""
    git_folder, options = ROOT / ".git", []
    if not git_folder.exists():
        git_folder, options = scratch / "git", ["--others", "--exclude-standard"]
        subprocess.run(["git", "init", "-q", "--bare", git_folder], check=True)
    command = ["git", "--git-dir", git_folder, "--work-tree", ROOT, "ls-files", "-z", *options]
    listed = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [name for name in listed if name and os.path.lexists(ROOT / name)]


def pack(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html" or "guide/install" not in app.env.found_docs:
        return
    name = f"shardbook-{app.config.release}"
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, name)
        for file in source_files(Path(scratch)):
            (source / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, source / file, follow_symlinks=False)
        _archive(source, name, app.outdir)
        _archive(source / SAMPLES.relative_to(ROOT), "samples", app.outdir)
        command = [sys.executable, "-c", BUILD_WHEEL, app.outdir]
        subprocess.run(command, cwd=source, check=True, stdout=subprocess.DEVNULL)


def _archive(folder: Path, name: str, site: Path) -> None:
    with tarfile.open(site / f"{name}.tar.gz", "w:gz") as archive:
        archive.add(folder, name, filter=_without_owner)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def rewrite_gallery_notebooks(app: Sphinx, env: BuildEnvironment) -> None:
    """Jupyter knows no Sphinx roles, and would show them as they are typed. Nor has it the page's note of needs."""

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
        code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
        needs = f"This notebook needs Shardbook with the extras `{','.join(extras_for(code))}`"
        needs += ", and the guide's `samples/` in its folder." if USES_SAMPLES.search(code) else "."
        notebook.cells[0].source += f"\n\n{needs}"
        nbformat.write(notebook, file)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("env-updated", rewrite_gallery_notebooks)
    app.connect("build-finished", pack)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
