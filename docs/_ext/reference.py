"""The generated reference: commands from the CLI itself, and links from the API to the examples that use it."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import typer
from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

from code_lines import FLAG
from session import print_table
from usage import pages_running, pages_using

MOST_LINKS = 4


def _commands() -> dict[str, Any]:
    from shardbook.cli.main import app

    return typer.main.get_command(app).commands


def print_search_terms(terms: Iterable[str]) -> None:
    """Make this place the first result of a search for each term. Search alone would split it into common words."""
    print("\n```{eval-rst}\n.. index::", *(f"   ! {term}" for term in terms), "```", sep="\n")


def print_overview() -> None:
    summaries = [(f"[`{name}`](#{name})", command.get_short_help_str(200)) for name, command in _commands().items()]
    print_table(["Command", "What it does"], summaries)


def print_commands() -> None:
    """Print a section of Markdown for each command."""
    for name, command in _commands().items():
        usage = " ".join(command.collect_usage_pieces(command.context_class(command))).replace("{", "").replace("}", "")
        print(f"## {name}\n\n**`shardbook {name} {usage}`**\n\n{_as_markdown(command.help)}")
        visible = [parameter for parameter in command.params if not parameter.hidden]
        print_search_terms(spelling for parameter in visible for spelling in parameter.opts if spelling[:2] == "--")
        print_table(["Argument", "Meaning"], [_describe(parameter, command) for parameter in visible])
        examples = ", ".join(f"{{doc}}`/{page}`" for page in pages_running(name)[:MOST_LINKS])
        print(f"In Python: {{py:func}}`shardbook.{name}`. Examples: {examples}.\n")


def _describe(parameter: Any, command: Any) -> tuple[str, str]:
    record = parameter.get_help_record(command.context_class(command))
    spelling, meaning = record or (parameter.name.upper(), "")
    return f"`{spelling.partition(' <')[0]}`", _as_markdown(meaning)


def _as_markdown(help_text: str) -> str:
    """Help is plain text: keep ``<name>`` and ``$HOME`` from being read as HTML or a formula, and mark flags."""
    pieces = inspect.cleandoc(help_text).replace("\b\n", "").split("`")
    pieces[::2] = ["".join(f"\\{char}" if char in "<$*[" else char for char in piece) for piece in pieces[::2]]
    pieces[::2] = [FLAG.sub(r"`\g<0>`", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def link_examples(app: Sphinx, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    if what in ("function", "class", "exception") and (pages := pages_using(thing)):
        scripts = [page for page in pages if page.startswith("gallery/")][:2]
        shown = [page for page in pages if not page.startswith("gallery/")][: MOST_LINKS - len(scripts)] + scripts
        links = ", ".join(f":doc:`/{page}`" for page in shown)
        lines += ["", ".. container:: used-in", "", f"   Examples: {links}", ""]


def keep_colons(app: Sphinx, what: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Napoleon takes whatever precedes an attribute's first colon for its type. Give it an empty one."""
    if what in ("attribute", "property") and lines and ": " in lines[0]:
        lines[0] = f": {lines[0]}"


def tidy_signature(app: Sphinx, *event: Any) -> tuple[str, str] | None:
    """A dataclass's ``<factory>`` default is not Python, and would stop the whole signature from being formatted."""
    *_, signature, returns = event
    return (signature.replace("<factory>", "..."), returns) if signature else None


def set_dashes(app: Sphinx, doctree: nodes.document) -> None:
    """Smart dashes are off, for the sake of ``--flags``, which leaves two hyphens after each parameter's name."""
    for text in [text for text in doctree.findall(nodes.Text) if text == " -- "]:
        text.parent.replace(text, nodes.Text(" \N{EN DASH} "))


def leave_types_unlinked(
    app: Sphinx, env: BuildEnvironment, reference: addnodes.pending_xref, text: nodes.Element
) -> nodes.Element | None:
    """Types in signatures and field lists may belong to other projects. Any link that an author wrote must resolve."""
    is_generated = reference["refdomain"] == "py" and "refwarn" not in reference
    return text if is_generated else None


def mend_links_from_source(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    """viewcode takes all of a file's objects to be documented under the same module as the first of them."""
    documented = app.env.domains.python_domain.objects

    def mend(link: re.Match[str]) -> str:
        before, name, target = link.groups()
        if target not in documented:
            target = next((each for each in documented if each.endswith(f".{name}")), target)
        return before + target

    if page.startswith("_modules/"):
        context["body"] = re.sub(r'(id="([\w.]+)">\n<a class="viewcode-back" [^#]*#)([\w.]+)', mend, context["body"])


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("autodoc-process-docstring", keep_colons, priority=100)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("doctree-read", set_dashes)
    app.connect("html-page-context", mend_links_from_source)
    app.connect("autodoc-process-docstring", link_examples, priority=900)
    app.connect("missing-reference", leave_types_unlinked, priority=900)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
