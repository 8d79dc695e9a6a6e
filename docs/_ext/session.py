"""Runs the examples of one page, in order, in a process and a folder of their own. Knows nothing of Sphinx."""

import contextlib
import doctest
import gc
import importlib
import io
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import shardbook
from figure_checks import faults

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "data" / "corpus"
SHOWN_HOME = "/home/me"
TIMEOUT_SECONDS = 900
SLOW_IMPORTS = {
    r"torch\.optim|Trainer\(": "torch._dynamo",
    r"(import|from) .*transformers": "transformers.modeling_utils",
    r"import lightning|from lightning": "lightning",
}


class ExampleFailed(Exception):
    """An example raised, exited with the wrong status, or printed something other than what the page says."""


def warm_up(page_source: str) -> None:
    """Do the slow starts that a page calls for before it is forked, so that all pages share them."""
    if "launch(" in page_source:
        shardbook.launch(int, 1)
    for sign, module in SLOW_IMPORTS.items():
        if re.search(sign, page_source):
            importlib.import_module(module)
    gc.freeze()  # or the page's first collection would copy all of this process's memory


class Session:
    """A forked process that holds a page's variables, so that no page can change what another one prints."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="shardbook-page-")
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of ``Page`` in the page's process."""
        try:
            self._pipe.send((method, args))
            if not self._pipe.poll(TIMEOUT_SECONDS):
                self._process.kill()
                raise ExampleFailed(f"The example did not finish in {TIMEOUT_SECONDS} s.")
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ExampleFailed("The process that runs this page's examples has died.") from None
        if isinstance(result, ExampleFailed):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._folder.cleanup()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()
        page = Page(Path(self._folder.name).resolve())
        with contextlib.suppress(EOFError):
            while True:
                method, args = pipe.recv()
                try:
                    pipe.send(getattr(page, method)(*args))
                except ExampleFailed as failure:
                    pipe.send(failure)
                except BaseException:
                    pipe.send(ExampleFailed(traceback.format_exc()))


class Page:
    """What a reader has after typing the page so far: a folder, an environment and a Python namespace."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hidden: dict[str, types.ModuleType | None] = {}
        os.chdir(folder)
        if SAMPLES.exists():
            shutil.copytree(SAMPLES, "samples")  # a copy, because some pages damage checkpoints on purpose
        os.environ["HOME"] = str(folder)
        for variable in ("HF_HOME", "NRL_MEGATRON_CHECKPOINT_DIR", "XDG_CACHE_HOME", "FORCE_COLOR"):
            os.environ.pop(variable, None)
        sys.path.insert(0, "")
        sys.modules["__main__"] = types.ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        torch.manual_seed(0)
        plt.close("all")

    def shown(self, text: str) -> str:
        """Output as the page shows it, which must not depend on the name of a temporary folder."""
        return text.replace(str(self.folder), SHOWN_HOME)

    def hide(self, packages: list[str]) -> None:
        """Make these packages fail to import in this process, and bring back those that were hidden before."""
        for name, module in self.hidden.items():
            del sys.modules[name]
            if module:
                sys.modules[name] = module
        names = {*packages, *(name for name in sys.modules if name.partition(".")[0] in packages)}
        self.hidden = {name: sys.modules.get(name) for name in names}
        sys.modules.update(dict.fromkeys(names))

    def doctest(self, source: str, flags: int) -> None:
        """Run ``>>>`` examples and compare what they print."""
        test = doctest.DocTestParser().get_doctest(source, {}, "example", None, None)
        test.globs = self.namespace
        if not test.examples:
            raise ExampleFailed("This block has no >>> line, so nothing in it would run.")
        lenient = doctest.SKIP | doctest.IGNORE_EXCEPTION_DETAIL
        if flags & lenient or any(flag & lenient for example in test.examples for flag in example.options):
            raise ExampleFailed("SKIP and IGNORE_EXCEPTION_DETAIL would let a broken example pass.")
        report = io.StringIO()
        runner = doctest.DocTestRunner(_Checker(self), verbose=False, optionflags=flags | doctest.FAIL_FAST)
        if runner.run(test, out=report.write, clear_globs=False).failed:
            raise ExampleFailed(self.shown(report.getvalue()))

    def python(self, source: str, raises: str | None = None) -> str:
        """Run statements and return what they print, followed by the exception named ``raises`` if one is due."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                exec(compile(source, "<example>", "exec"), self.namespace)
            except BaseException as error:
                if raises not in [kind.__name__ for kind in type(error).__mro__]:
                    raise
                print(f"{type(error).__name__}: {error}")
            else:
                if raises:
                    raise ExampleFailed(f"Expected {raises}, but nothing was raised.")
        return self.shown(output.getvalue())

    def computed(self, source: str) -> str:
        """Run a page's hidden code, which has two helpers that the reader's code does not."""
        self.namespace.update(print_table=print_table, REPO=ROOT)
        try:
            return self.python(source)
        finally:
            del self.namespace["print_table"], self.namespace["REPO"]

    def figures(self) -> list[bytes]:
        """Close the open figures and return them as SVG."""
        figures, images = list(map(plt.figure, plt.get_fignums())), []
        plt.close("all")
        for figure in figures:
            if found := faults(figure):
                raise ExampleFailed("\n".join(found))
            image = io.BytesIO()
            with plt.rc_context({"svg.hashsalt": "shardbook"}):
                figure.savefig(image, format="svg", bbox_inches="tight", metadata={"Date": None})
            images.append(image.getvalue())
        return images

    def shell(self, command: str, expected_status: int) -> str:
        """Run a command line and return its standard output and error, interleaved."""
        status, output = self._run_line(command)
        if status != expected_status:
            raise ExampleFailed(f"$ {command}\n{output}\nThe exit status was {status}, not {expected_status}.")
        return self.shown(output)

    def _run_line(self, line: str) -> tuple[int, str]:
        # A `shardbook` command, alone or at the head of a pipe, is called here to spare it the import of torch.
        word = r"""(?:[^|&;<>()`'"]|'[^']*'|"[^"`(]*")*"""
        if call := re.fullmatch(rf"((?:\w+=\S* +)*)shardbook(\s{word})?(?:\|([^|].*))?", line, re.DOTALL):
            assignments, arguments, rest = call.groups()
            with _variables(_expand(assignments)):
                status, output, errors = _call_shardbook(_expand(arguments or ""), piped=bool(rest))
            if rest:
                rest_status, output = _bash(rest, output)
                status = rest_status or status
            return status, errors + output
        if re.fullmatch(rf"(cd|export|unset)\s{word}", line):
            _change_shell_state(*_expand(line))
            return 0, ""
        return _bash(line)


def print_table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> None:
    """Print a Markdown table."""
    header = list(header)
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(str(cell).replace("|", r"\|").replace("\n", " ") for cell in row), "|")
    print()


class _Checker(doctest.OutputChecker):
    def __init__(self, page: Page) -> None:
        self.page = page

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        return super().check_output(want, self.page.shown(got), optionflags)


def _bash(line: str, stdin: str = "") -> tuple[int, str]:
    # A failure anywhere in the line counts, except that of a writer whose reader, such as head, has had enough.
    command = ["bash", "-e", "-o", "pipefail", "-c", line]
    done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return (0 if done.returncode == 128 + 13 else done.returncode), done.stdout


def _expand(words: str) -> list[str]:
    """Let bash deal with quotes, variables and wildcards."""
    status, output = _bash(rf"printf '%s\0' start {words}")
    if status:
        raise ExampleFailed(output)
    return output.split("\0")[1:-1]


def _change_shell_state(builtin: str, *arguments: str) -> None:
    for argument in arguments:
        if builtin == "cd":
            os.chdir(argument)
        elif builtin == "export":
            os.environ.update([argument.split("=", 1)])
        else:
            os.environ.pop(argument, None)


@contextlib.contextmanager
def _variables(assignments: list[str]) -> Iterator[None]:
    before = dict(os.environ)
    _change_shell_state("export", *assignments)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _call_shardbook(arguments: list[str], piped: bool) -> tuple[int, str, str]:
    """Call the console script's entry point. Standard error is kept apart only when the output goes into a pipe."""
    from shardbook.cli.main import main

    sys.argv = ["shardbook", *arguments]
    output, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors if piped else output),
        warnings.catch_warnings(),
    ):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        except Exception as error:
            raise ExampleFailed(f"$ {shlex.join(sys.argv)}\n{traceback.format_exc()}") from error
    return status or 0, output.getvalue(), errors.getvalue()
