"""Virtual environments for the real tools that we test against, one for each folder of tests/interop."""

import fcntl
import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"


def peer_python(name: str) -> Path:
    """Return the interpreter of the environment for tests/interop/<name>, building it when it is missing or stale.

    ``requirements.txt`` is installed with its dependencies. ``requirements-nodeps.txt``, if present, is installed
    without them and whatever Python version it declares. Shardbook itself is not installed there.
    """
    requirements = ROOT / "tests" / "interop" / name / "requirements.txt"
    without_dependencies = requirements.with_name("requirements-nodeps.txt")
    inputs = [CONSTRAINTS, requirements, *filter(Path.exists, [without_dependencies])]
    recipe = hashlib.sha256(b"\0".join([sys.version.encode(), *map(Path.read_bytes, inputs)])).hexdigest()

    folder = ROOT / ".peers" / name
    python, stamp = folder / "bin" / "python", folder / "recipe.sha256"
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and stamp.exists() and stamp.read_text() == recipe):
            environment_with_torch(folder)
            pip_install(python, "-r", requirements)
            if without_dependencies.exists():
                pip_install(python, "--no-deps", "--ignore-requires-python", "-r", without_dependencies)
            stamp.write_text(recipe)
    return python


def environment_with_torch(folder: Path) -> Path:
    """Make a virtual environment that holds only PyTorch and what it needs, and return its interpreter."""
    venv.create(folder, clear=True, symlinks=True)
    _link_installed("torch", Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)})))
    return folder / "bin" / "python"


def _link_installed(name: str, site_packages: Path) -> None:
    """Hard-link our own copy of a package and its dependencies, which saves a gigabyte and a minute for each peer.

    pip then finds them installed. If the peer needs another version pip replaces the links, and our copy is untouched.
    """
    package = distribution(name)
    for file in package.files:
        source, target = Path(file.locate()), site_packages / file
        if ".." in file.parts or not source.exists():  # scripts name our interpreter
            continue
        if target.exists():  # reached already, as the dependency of another package
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # another file system
            target.symlink_to(source)
    for requirement in map(Requirement, package.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            _link_installed(requirement.name, site_packages)


def pip_install(python: Path, *arguments: str | Path) -> None:
    # Our pip installs into their environment, which needs none of its own. Most modules there are never imported.
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "-c", CONSTRAINTS]
    done = subprocess.run([*pip, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Could not build {python.parents[1]}:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
