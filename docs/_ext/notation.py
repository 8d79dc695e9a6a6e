"""The site's notation: ranks in their colours, formulas as MathML, and shell transcripts."""

from html import escape
from typing import Any

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from pygments.lexer import RegexLexer, bygroups, using
from pygments.lexers.shell import BashLexer
from pygments.token import Generic
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxRole
from sphinx.writers.html5 import HTML5Translator

from shardbook.drawing import rank_colour


class Rank(SphinxRole):
    """{rank}`2` is "rank 2", in the colour that every figure gives that rank."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        colour = rank_colour(int(self.text))
        chip = f'<span class="rank" style="background: {colour}">rank&nbsp;{escape(self.text)}</span>'
        return [nodes.raw("", chip, format="html")], []


class TranscriptLexer(RegexLexer):
    """Only ``$`` starts a command. Pygments' own lexer also takes output such as ``# x`` or ``[a] 5%`` for one."""

    tokens = {
        "root": [
            (r"(\$ )((?:.*\\\n)*.*\n)", bygroups(Generic.Prompt, using(BashLexer))),
            (r".*\n", Generic.Output),
        ]
    }


def write_formula(translator: HTML5Translator, node: nodes.Element) -> None:
    translator.body.append(tex2mathml(node.astext().strip(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_role("rank", Rank())
    app.add_lexer("transcript", TranscriptLexer)
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
    return {"parallel_read_safe": True, "parallel_write_safe": True}
