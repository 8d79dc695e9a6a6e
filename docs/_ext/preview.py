"""Run and render some pages or gallery scripts on their own: ``python docs/_ext/preview.py docs/guide/zero.md``.

The output goes to a private folder, so previews can run side by side. Links to other pages are not checked.
"""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

ROOT = Path(__file__).resolve().parents[2]
SCREEN_HEIGHT = 1500
CONF = """
import runpy
globals().update(runpy.run_path({conf!r}))
root_doc = "preview"
include_patterns = ["preview.md", "gallery/**", *{pages!r}]
nitpicky = False
suppress_warnings = ["myst.xref_missing", "ref", "toc", "design.grid"]
extensions = [name for name in extensions if name not in {unused!r}]
sphinx_gallery_conf.update(
    examples_dirs={gallery!r}, ignore_pattern={ignored!r}, subsection_order=None
)
"""


def build(sources: list[Path], out: Path) -> tuple[int, list[Path]]:
    """Build in a copy of the tree, and return Sphinx's exit status and the HTML file of each source."""
    tree = out / "tree"
    shutil.rmtree(tree, ignore_errors=True)
    shutil.copytree(ROOT / "docs", tree / "docs", ignore=shutil.ignore_patterns("gallery", "_ext"))
    for entry in ROOT.iterdir():  # for includes
        if entry.name not in ("docs", "conf.py"):
            (tree / entry.name).symlink_to(entry)

    scripts = [source for source in sources if source.suffix == ".py"]
    pages = [source.relative_to(ROOT / "docs") for source in sources if source not in scripts]
    unused = ["sphinx.ext.viewcode"]
    unused += [] if scripts else ["sphinx_gallery.gen_gallery"]
    unused += [] if any(page.suffix == ".ipynb" for page in pages) else ["nbsphinx"]
    wanted = "|".join(re.escape(script.name) for script in scripts)
    settings = {"conf": str(ROOT / "conf.py"), "gallery": str(ROOT / "gallery"), "ignored": rf"(^|/)(?!{wanted})[^/]*$"}
    (tree / "conf.py").write_text(CONF.format(pages=[str(page) for page in pages], unused=unused, **settings))
    (tree / "docs" / "preview.md").write_text("# Preview\n```{toctree}\n:glob:\n**\n```\n")

    status = build_main(["-q", "-E", "-W", "-c", str(tree), str(tree / "docs"), str(out / "html")])
    names = pages + [script.relative_to(ROOT) for script in scripts]
    return status, [out / "html" / name.with_suffix(".html") for name in names]


def screenshot(html: Path, out: Path, width: int, dark: bool) -> None:
    """Save a page as a series of pictures, one for each screen."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": width, "height": 900}, color_scheme="dark" if dark else "light")
        tab.goto(html.as_uri())
        height = tab.evaluate("document.documentElement.scrollHeight")
        for number, top in enumerate(range(0, height, SCREEN_HEIGHT), start=1):
            picture = out / f"{html.stem}-{number}.png"
            tab.screenshot(
                path=picture, full_page=True, clip={"x": 0, "y": top, "width": width, "height": SCREEN_HEIGHT}
            )
            print(picture)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path, help="pages, notebooks or gallery scripts; or built HTML")
    parser.add_argument("--out", type=Path, help="the output folder (default: a temporary one)")
    parser.add_argument("--screenshot", action="store_true", help="also save pictures of each page, with Chromium")
    parser.add_argument("--width", type=int, default=1000, help="the window's width for screenshots")
    parser.add_argument("--dark", action="store_true", help="take screenshots in dark mode")
    options = parser.parse_args()
    sources = [source.resolve(strict=True) for source in options.sources]
    out = (options.out or Path(tempfile.mkdtemp(prefix=f"preview-{sources[0].stem}-"))).resolve()

    already_built = sources[0].suffix == ".html"
    status, built = (0, sources) if already_built else build(sources, out)
    for html in filter(Path.exists, built):
        print(html)
        if options.screenshot or already_built:
            screenshot(html, out, options.width, options.dark)
    print("FAILED" if status else "OK")
    return status


if __name__ == "__main__":
    sys.exit(main())
