"""Every page, on a desktop and on a phone. The checks are first shown to fail on pages that are spoiled on purpose."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text()
PHONE, DESKTOP = 390, 1280


@functools.cache
def anchors_of(file):
    return set(re.findall(r'\bid="([^"]+)"', file.read_text()))


def dead_links(tab, origin, site_folder):
    def is_alive(address):
        parts = urlsplit(address)
        file = site_folder / unquote(parts.path).lstrip("/")
        is_paste = parts.fragment.startswith("paste=")  # a message for the error page's box
        return file.is_file() and (not parts.fragment or is_paste or unquote(parts.fragment) in anchors_of(file))

    links = set(tab.locator("a[href]").evaluate_all("all => all.map(link => link.href)"))
    return [f"dead link: {link}" for link in sorted(links) if link.startswith(origin) and not is_alive(link)]


def undescribed_pictures(tab):
    images = tab.locator("article img").evaluate_all("all => all.map(i => [i.src, i.alt, i.naturalWidth])")
    return [src for src, alt, width in images if not width or not alt.strip() or alt.endswith((".png", ".svg"))]


def visit(tab, page, width):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto(page)


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_page(tab, any_page, width, origin, site_folder):
    visit(tab, any_page, width)
    assert tab.evaluate(LAYOUT_FAULTS, width == PHONE) == []
    assert dead_links(tab, origin, site_folder) == []
    assert undescribed_pictures(tab) == []


def test_page_fits_a_small_phone(tab, any_page):
    visit(tab, any_page, 375)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375
    # The theme clips what overflows, so also look for content that is out of reach.
    assert tab.locator("article").evaluate("node => node.scrollWidth - node.clientWidth") <= 16


@pytest.mark.parametrize("width", [800, 1100, 1400, 1920])
@pytest.mark.parametrize("page", ["guide/introduction.html", "guide/averaging.html", "guide/quantized.html"])
def test_wide_output_fits_at_other_desktop_widths(tab, page, width):
    visit(tab, page, width)
    assert tab.evaluate(LAYOUT_FAULTS, False) == []


@pytest.mark.parametrize(
    ("width", "markup", "fault"),
    [
        (DESKTOP, f'<div class="highlight"><pre>{"wide " * 60}</pre></div>', "clipped"),
        (PHONE, f'<div class="table-wrapper"><table><tr>{"<td>column</td>" * 20}</tr></table></div>', "clipped"),
        (DESKTOP, '<p style="height: 20px; overflow: hidden">one<br>two<br>three</p>', "clipped"),
        (DESKTOP, '<p>above</p><p style="margin-top: -2em">below</p>', "overlap"),
        (DESKTOP, '<p style="font-family: monospace; width: 20ch">0123456789 --no-optimizer</p>', "broken flag"),
        (
            DESKTOP,
            f'<div class="highlight"><pre><i class="line" style="--hang: 0px">{"word " * 40}',
            "wraps to column 0",
        ),
        (DESKTOP, '<a href="guide/install.html#gone">link</a>', "dead link"),
        (DESKTOP, '<a href="guide/gone.html">link</a>', "dead link"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_spoiled_page_is_caught(tab, width, markup, fault, origin, site_folder):
    visit(tab, "learn.html", width)
    tab.locator("article").evaluate("(node, markup) => node.insertAdjacentHTML('beforeend', markup)", markup)
    found = tab.evaluate(LAYOUT_FAULTS, width == PHONE) + dead_links(tab, origin, site_folder)
    assert found and all(each.startswith(fault) for each in found)
