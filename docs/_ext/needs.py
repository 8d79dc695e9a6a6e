"""What a reader needs to run a page: which of the package's extras, and the samples. Each page says so at its top."""

import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

#: The modules that each extra brings.
MODULES = {"hf": ["transformers", "safetensors"], "lightning": ["lightning"], "plot": ["matplotlib"], "s3": ["s3fs"]}
#: What calls for an extra, besides importing one of its modules.
SIGNS = {"lightning": "lightning_io import", "plot": r"shardbook\.drawing import|\$ .* --plot"}
#: Blocks that the reader does not run.
HIDDEN = re.compile(r"^ *(`{3,})(\{computed\}|\{not-executed\}|\S+\n(:.*\n)*:hide:)(?s:.*?)^ *\1$", re.MULTILINE)
HAS_EXAMPLES = re.compile(r'```\{?(python|pycon|console|doctest)|code-block:: Python|"cell_type": "code"')
USES_SAMPLES = re.compile(r"(?<![\w/`])samples/|shardbook\.samples")


def extras_for(source: str) -> list[str]:
    visible = HIDDEN.sub("", source)

    def is_needed(extra: str) -> bool:
        modules = "|".join(MODULES[extra])
        imports = rf"(?<!\w )import [\w, .]*\b({modules})\b|\bfrom ({modules})\S* import"
        signs = [imports, rf"(?m)^% needs:.*\b{extra}\b"]  # the comment is for what nothing else shows
        return any(re.search(sign, visible) for sign in [*signs, SIGNS.get(extra)] if sign)

    return list(filter(is_needed, MODULES))


def missing_modules(source: str) -> list[str]:
    """What a reader who installs just what the page names cannot import."""
    return [module for extra in MODULES.keys() - extras_for(source) for module in MODULES[extra]]


def link(text: str, page: str) -> nodes.Node:
    target = {"refdomain": "std", "reftype": "doc", "reftarget": page, "refexplicit": True, "refwarn": True}
    return addnodes.pending_xref("", nodes.inline(text=text), **target)


def keep_source(app: Sphinx, docname: str, source: list[str]) -> None:
    app.env.current_document["source"] = source[0]


def add_note(app: Sphinx, doctree: nodes.document) -> None:
    source, docname = app.env.current_document["source"], app.env.docname
    visible, title = HIDDEN.sub("", source), doctree.next_node(nodes.title)
    if not (title and HAS_EXAMPLES.search(visible) and "guide/install" in app.env.found_docs - {docname}):
        return
    note = nodes.paragraph("", "To run this page's examples, ", classes=["needs"])
    note += link("install Shardbook", "/guide/install")
    extras = extras_for(source)
    note += nodes.Text({0: " with no extras", 1: " with the extra "}.get(len(extras), " with the extras "))
    if extras:
        note += nodes.literal(text=",".join(extras))
    if USES_SAMPLES.search(visible):
        note += [nodes.Text(", and get the "), link("sample checkpoints", "/reference/samples")]
    note += nodes.Text(".")
    if (file := app.env.doc2path(docname)).suffix == ".ipynb":  # nbsphinx puts a copy beside the page
        download = f' <a href="{file.name}" download><strong>Download this notebook</strong></a>.'
        note += nodes.raw("", download, format="html")
    if docname == app.config.root_doc:  # its first screen is for finding one's way
        title.parent.next_node(nodes.section).insert(1, note)
    else:
        title.parent.insert(1, note)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("source-read", keep_source)
    app.connect("doctree-read", add_note)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
