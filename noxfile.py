"""Every check and build. ``nox -l`` lists them; arguments after ``--`` go to the tool that a session runs.

PyTorch makes an environment large and slow to build, so the sessions share the one that ``env`` keeps up to date.
Only ``oldest`` and ``newest`` have their own.
"""

import hashlib
import os
import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "docs"]

ROOT = Path(__file__).resolve().parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PEERS = sorted(file.parent.name for file in ROOT.glob("tests/interop/*/requirements.txt"))
SPHINX = ("sphinx", "-E", "-W", "--keep-going", "-n", "-c", ".")
PAGES_ONLY = ("-D", "plot_gallery=0", "-D", "nbsphinx_execute=never")
PACKAGE = ("-e", ".[hf,lightning,plot]")
IN_PARALLEL = ("-n", "auto", "--maxprocesses=4", "--dist=worksteal")

shared = {"venv_backend": "none", "requires": ["env"]}
# micromamba brings any version of Python, and small CPU builds of any version of PyTorch.
separate = {"venv_backend": "micromamba", "reuse_venv": True}


def python(session: nox.Session, *args: str | Path, **variables: str) -> None:
    """Run the shared environment's interpreter."""
    programs = session.cache_dir.resolve().parent / "env" / "bin"
    path = os.pathsep.join([str(programs), os.environ["PATH"]])
    # Many containers forbid caching bytecode, and each of our many processes would then compile what it imports.
    environ = {"PATH": path, "PYTHONDONTWRITEBYTECODE": None, **variables}
    session.run(programs / "python", *args, env=environ, external=True)


def install(session: nox.Session, *requirements: str) -> None:
    """Add what only one session needs to the shared environment."""
    python(session, "-m", "pip", "install", "-q", "-c", "constraints.txt", *requirements)


def pytest(session: nox.Session, *args: str, **variables: str) -> None:
    python(session, "-m", "pytest", *args, *session.posargs, **variables)


def sphinx(session: nox.Session, builder: str, *options: str) -> None:
    # Output left by a page or script that has since been removed would hide a broken link.
    for generated in ("docs/gallery", f"build/{builder}"):
        shutil.rmtree(generated, ignore_errors=True)
    output = ("-d", f"build/doctrees/{builder}", "docs", f"build/{builder}")
    python(session, "-m", *SPHINX, "-b", builder, *options, *session.posargs, *output)


def build_site_if_missing(session: nox.Session) -> None:
    if not Path("build/html/searchindex.js").exists():
        python(session, "-m", *SPHINX, "-d", "build/doctrees/html", "docs", "build/html")


def run_tests_beside(session: nox.Session, from_conda: tuple[str, ...], from_pip: tuple[str, ...]) -> None:
    """Set up a user's packages, check that installing ours changes none of them, and run the tests."""

    def installed() -> set[str]:
        listing = session.run("python", "-m", "pip", "list", "--format=freeze", "--exclude=shardbook", silent=True)
        return set(str(listing).splitlines())

    session.conda_install(*from_conda, channel="conda-forge", auto_offline=False)
    session.install(*from_pip)
    before = installed()
    session.install(*PACKAGE)
    if replaced := before - installed():
        session.error(f"Installing the package replaced {', '.join(sorted(replaced))}.")
    session.install(*from_pip, *nox.project.dependency_groups(PYPROJECT, "tests", "docs"))
    versions = [each for each in sorted(installed()) if each.startswith(("numpy==", "torch==", "transformers=="))]
    session.log(f"Testing with {', '.join(versions)}")
    session.run("python", "-m", "pytest", *IN_PARALLEL, *session.posargs, env={"PYTHONDONTWRITEBYTECODE": None})


@nox.session(venv_backend="virtualenv", reuse_venv=True)
def env(session: nox.Session) -> None:
    """Install the package and the tools into the environment that the other sessions share."""
    stamp = Path(session.virtualenv.location, "installed.sha256")
    wanted = hashlib.sha256(Path("pyproject.toml").read_bytes() + Path("constraints.txt").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        tools = nox.project.dependency_groups(PYPROJECT, "tests", "docs", "lint")
        session.install("-c", "constraints.txt", *PACKAGE, *tools)
        stamp.write_text(wanted)


@nox.session(**shared)
def docs(session: nox.Session) -> None:
    """Build the site in build/html, running every page, gallery script and notebook."""
    sphinx(session, "html")


@nox.session(**shared)
def doctest(session: nox.Session) -> None:
    """Run the examples in the pages, the docstrings and the README, without the gallery and the notebook."""
    sphinx(session, "dummy", *PAGES_ONLY)


@nox.session(**shared)
def linkcheck(session: nox.Session) -> None:
    """Check the site's links to other sites. Needs the network."""
    sphinx(session, "linkcheck", *PAGES_ONLY)


@nox.session(**shared)
def tests(session: nox.Session) -> None:
    """Run the tests that need no peer, server, browser or network."""
    pytest(session, *IN_PARALLEL)


@nox.session(python="3.11", **separate)
def oldest(session: nox.Session) -> None:
    """Run the tests on Python 3.11, PyTorch 2.6, NumPy 1.26 and transformers 4.50. Needs micromamba."""
    of_that_time = ("click==8.1.*", "fsspec==2024.12.*", "omegaconf==2.3.*", "rich==13.*", "typer==0.15.*")
    run_tests_beside(session, ("pytorch=2.6.*=cpu*", "numpy=1.26"), ("transformers==4.50.*", *of_that_time))


@nox.session(python="3.13", **separate)
def newest(session: nox.Session) -> None:
    """Run the tests on Python 3.13 with the newest PyTorch, NumPy and transformers. Needs micromamba."""
    run_tests_beside(session, ("pytorch=*=cpu*", "numpy"), ("transformers",))


@nox.session(**shared)
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    python(session, "-m", "ruff", "check", ".")
    python(session, "-m", "ruff", "format", "--check", ".")
    python(session, "-c", "from importlinter.cli import lint_imports_command; lint_imports_command()")


@nox.session(**shared)
def types(session: nox.Session) -> None:
    """Check the package's types."""
    python(session, "-m", "mypy", *session.posargs)


@nox.session(**shared)
def gallery(session: nox.Session) -> None:
    """Run each gallery entry as a reader who downloaded it would: as a script, and as a notebook."""
    pytest(session, "tests/gallery")


@nox.session(name="gallery-gpu", **shared)
def gallery_gpu(session: nox.Session) -> None:
    """Run the gallery, the distributed tests and quantizing on two GPUs or more, listing what needs more of them."""
    folders = ("tests/gallery", "tests/launcher", "tests/dist_checkpointing", "tests/training")
    quantizing = "tests/tools/test_quantize.py::test_a_gpu_does_as_well_as_the_cpu"
    pytest(session, *folders, quantizing, "-k", "not as_a_notebook", "-rfEs", SHARDBOOK_REQUIRE_GPU="1")


@nox.session(name="one-gpu", **shared)
def one_gpu(session: nox.Session) -> None:
    """Check all that a single GPU can show, within five minutes."""
    python(session, "tests/one_gpu.py", *session.posargs)


@nox.session(**shared)
@nox.parametrize("peer", PEERS, ids=PEERS)
def interop(session: nox.Session, peer: str) -> None:
    """Exchange checkpoints with a real tool, installed in an environment of its own."""
    pytest(session, f"tests/interop/{peer}")


@nox.session(**shared)
def cluster(session: nox.Session) -> None:
    """Test against an S3 server on loopback, and on two nodes made of network namespaces."""
    install(session, *PYPROJECT["project"]["optional-dependencies"]["s3"])
    pytest(session, "tests/cluster", "-rfEs")


@nox.session(**shared)
def browser(session: nox.Session) -> None:
    """Test the site in headless Chromium, building it first if build/html is missing."""
    install(session, *nox.project.dependency_groups(PYPROJECT, "browser"))
    build_site_if_missing(session)
    pytest(session, "tests/browser")


@nox.session(**shared)
def release(session: nox.Session) -> None:
    """Install the last commit as a wheel and from a git URL, and use each outside the checkout."""
    pytest(session, "tests/release/test_install.py")


@nox.session(name="install-page", **shared)
def install_page(session: nox.Session) -> None:
    """Follow the site's Install page in a fresh environment, building the site first if build/html is missing."""
    build_site_if_missing(session)
    pytest(session, "tests/release/test_install_page.py")


@nox.session(**shared)
def benchmark(session: nox.Session) -> None:
    """Run all benchmarks, or those named: `nox -s benchmark -- NAME... [--option ...]`."""
    scripts = {file.stem.removeprefix("bench_"): file for file in sorted(ROOT.glob("tests/benchmarks/bench_*.py"))}
    arguments = list(session.posargs)
    names = []
    while arguments and arguments[0] in scripts:
        names.append(arguments.pop(0))
    if arguments and not names:
        session.error(f"There is no benchmark {arguments[0]!r}. Choose from: {', '.join(scripts)}.")
    for name in names or scripts:
        python(session, scripts[name], *arguments, PYTHONPATH=str(ROOT / "tests"))
