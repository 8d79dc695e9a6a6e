"""Directives that run a page's examples while the page is read, and a check that no other code block slips through.

sphinx.ext.doctest runs its blocks in a builder of their own, where commands and figures cannot take turns with them.
So its directives are kept, with their flags, and run here, in one session for each page.
"""

import doctest
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.application import Sphinx
from sphinx.ext.doctest import DoctestDirective
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from needs import missing_modules
from session import ExampleFailed, Session, warm_up

logger = logging.getLogger(__name__)
RUNNABLE = re.compile(r"i?py(thon)?3?|pycon|(ba|z|k)?sh|shell(-session)?|console|default")
LOOKS_RUNNABLE = re.compile(r"\s*(>>> |\$ |import \w|from [\w.]+ import |shardbook [a-z]+ )")
FIGURE_OPTIONS = {"alt": directives.unchanged_required, "caption": directives.unchanged_required}


class Reading:
    """The state of the page being read."""

    source = ""
    missing_modules: Sequence[str] = ()
    session: Session | None = None
    last_output: str | None = None

    def call(self, method: str, *args: Any) -> Any:
        if self.session is None:
            warm_up(self.source)
            self.session = Session()
        return self.session.call(method, *args)

    def close(self) -> None:
        if self.session:
            self.session.close()
        vars(self).clear()


page = Reading()


def compare(expected: str, output: str, flags: int) -> None:
    if not doctest.OutputChecker().check_output(expected.strip() + "\n", output.strip() + "\n", flags):
        raise ExampleFailed(f"Expected:\n{expected}\nGot:\n{output}")


def code_block(text: str, language: str, *classes: str) -> nodes.literal_block:
    text = "\n".join(line.rstrip() for line in text.strip("\n").splitlines())
    return nodes.literal_block(text, text, language=language, classes=list(classes), force=True, accounted_for=True)


class Example(SphinxDirective):
    """A block that is run. A failure is a warning, which fails the strict build after every page has had its turn."""

    has_content = True

    def execute(self, source: str) -> list[nodes.Node]:
        raise NotImplementedError

    def run(self) -> list[nodes.Node]:
        source = "\n".join(self.content)
        try:
            # What the reader sees must run with only the extras that the page names.
            is_visible = "hide" not in self.options and self.name != "computed"
            page.call("hide", page.missing_modules if is_visible else [])
            shown = self.execute(source)
            page.call("hide", [])
            shown = ([] if "hide" in self.options else shown) + self.figures()
        except ExampleFailed as failure:
            logger.warning("example failed\n%s", failure, location=self.get_location())
            return [code_block(source, "text"), code_block(str(failure), "text", "output")]
        return shown

    def figures(self) -> list[nodes.Node]:
        figures: list[nodes.Node] = []
        for svg in page.call("figures"):
            if "alt" not in self.options:
                raise ExampleFailed("This block draws a figure, so it needs an :alt: option that describes it.")
            file = Path(self.env.doctreedir, "figures", f"{hashlib.sha256(svg).hexdigest()[:16]}.svg")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(svg)
            uri = "/" + os.path.relpath(file, self.env.srcdir)
            figures.append(nodes.figure("", nodes.image(uri=uri, alt=self.options["alt"])))
        if figures and "caption" in self.options:
            figures[-1] += nodes.caption("", "", *self.parse_inline(self.options["caption"])[0])
        return figures


class Doctest(Example, DoctestDirective):
    """``>>>`` examples, whose output is checked."""

    option_spec = {"hide": directives.flag, "options": directives.unchanged, **FIGURE_OPTIONS}

    def execute(self, source: str) -> list[nodes.Node]:
        self.name = "doctest"
        [block] = DoctestDirective.run(self)
        block["accounted_for"] = True
        flags = self.config.doctest_default_flags
        for flag, wanted in block["options"].items():
            flags = flags | flag if wanted else flags & ~flag
        page.call("doctest", source, flags)
        return [block]


class Python(Example):
    """Statements, followed by what they printed and drew."""

    option_spec = {"hide": directives.flag, "raises": directives.unchanged_required, **FIGURE_OPTIONS}

    def execute(self, source: str) -> list[nodes.Node]:
        page.last_output = ""
        output = page.last_output = page.call("python", source, self.options.get("raises"))
        if self.name == "testsetup":
            return []
        return [code_block(source, "python"), *([code_block(output, "text", "output")] if output.strip() else [])]


class Output(Example):
    """What the previous block of statements must have printed. The page shows the real output, not this."""

    option_spec = {"hide": directives.flag}

    def execute(self, source: str) -> list[nodes.Node]:
        output, page.last_output = page.last_output, None
        if output is None:
            raise ExampleFailed("No block of statements comes before this output.")
        compare(source, output, self.config.doctest_default_flags)
        return []


class Computed(Example):
    """Hidden statements: what they print becomes Markdown, and what they draw becomes figures."""

    option_spec = FIGURE_OPTIONS

    def execute(self, source: str) -> list[nodes.Node]:
        return self.parse_text_to_nodes(page.call("computed", source), allow_section_headings=True)


class Console(Example):
    """Command lines after ``$``. Lines below a command are checked; the page shows the real output."""

    option_spec = {"hide": directives.flag, "exit": lambda text: [int(word) for word in text.split()]}

    def execute(self, source: str) -> list[nodes.Node]:
        before, *parts = re.split(r"^\$ ((?:.*\\\n)*.*)\n?", source, flags=re.MULTILINE)
        commands, expectations = parts[::2], parts[1::2]
        statuses = self.options.get("exit", [0])
        if before.strip() or len(statuses) > len(commands):
            raise ExampleFailed("Start each command with '$ ', and give :exit: no more statuses than commands.")
        statuses = [0] * (len(commands) - len(statuses)) + statuses
        transcript = []
        for command, expected, status in zip(commands, expectations, statuses, strict=True):
            output = page.call("shell", command, status)
            if expected.strip():
                compare(expected, output, self.config.doctest_default_flags)
            transcript += [f"$ {command}", *output.rstrip().splitlines()]
            if status:
                transcript.append(f"[exit status {status}]")
        return [code_block("\n".join(transcript), "transcript")]


class NotExecuted(SphinxDirective):
    """Code that a build cannot run, marked as such, with the reason."""

    has_content = True
    required_arguments = 1
    option_spec = {"reason": directives.unchanged_required}

    def run(self) -> list[nodes.Node]:
        if "reason" not in self.options:
            raise self.error("Say why this cannot run, in a :reason: option.")
        reason = self.parse_inline(self.options["reason"])[0]
        label = nodes.paragraph("", "", nodes.strong(text="Not executed: "), *reason)
        block = code_block("\n".join(self.content), self.arguments[0])
        return [nodes.container("", label, block, classes=["not-executed"])]


def start_page(app: Sphinx, docname: str, source: list[str]) -> None:
    page.close()
    page.source = source[0]
    page.missing_modules = missing_modules(page.source)


def finish_page(app: Sphinx, doctree: nodes.document) -> None:
    """Run the examples in docstrings, and refuse any code that nothing has run."""
    docname = app.env.docname
    for block in doctree.findall(nodes.doctest_block):
        try:
            page.call("doctest", block.rawsource, app.config.doctest_default_flags)
        except ExampleFailed as failure:
            logger.warning("example failed\n%s", failure, location=block)
    page.close()
    if app.env.doc2path(docname).suffix == ".ipynb":  # nbsphinx has run its cells
        return
    for block in doctree.findall(nodes.literal_block):
        language = block.get("language", "text")
        is_gallery_cell = docname.startswith("gallery/") and language in ("Python", "none")
        is_included_file = "source" in block.attributes
        is_readme_setup = docname == "readme" and language == "sh"  # CI runs these; see tests/docs/test_sources.py
        if block.get("accounted_for") or is_gallery_cell or is_included_file or is_readme_setup:
            continue
        if RUNNABLE.fullmatch(language.lower()) or LOOKS_RUNNABLE.match(block.astext()):
            logger.warning("nothing runs this block: use python, pycon, console or {not-executed}", location=block)


def setup(app: Sphinx) -> dict[str, Any]:
    app.setup_extension("sphinx.ext.doctest")
    for directive, names in {
        Doctest: ("doctest", "pycon"),
        Python: ("testcode", "testsetup", "testcleanup", "python"),
        Output: ("testoutput",),
        Computed: ("computed",),
        Console: ("console",),
        NotExecuted: ("not-executed",),
    }.items():
        for name in names:
            app.add_directive(name, directive, override=True)
    # An unchanged page can still be broken by a changed package, so no page is ever up to date.
    app.connect("env-get-outdated", lambda app, env, *_: list(env.found_docs))
    app.connect("source-read", start_page)
    app.connect("doctree-read", finish_page, priority=100)
    app.connect("build-finished", lambda *_: page.close())
    return {"parallel_read_safe": True, "parallel_write_safe": True}
