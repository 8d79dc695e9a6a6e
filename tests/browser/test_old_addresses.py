"""Every address that the site has had still leads to its page and section."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

LINES = Path(__file__).with_name("addresses.txt").read_text().splitlines()
SECTIONS = {page: sections for page, *sections in map(str.split, LINES) if page != "#"}


def test_every_page_is_listed(site_folder):
    built = {file.relative_to(site_folder).with_suffix("").as_posix() for file in site_folder.rglob("*.html")}
    generated = {"genindex", "py-modindex", "readme", "search"}
    assert {page for page in built - generated if not page.startswith("_")} == SECTIONS.keys()


@pytest.mark.parametrize("page", SECTIONS)
def test_old_addresses(tab, site_folder, page):
    markup = (site_folder / f"{page}.html").read_text()
    for section in SECTIONS[page]:
        if f'id="{section}"' not in markup:
            tab.goto("about:blank")
            tab.goto(f"{page}.html#{section}")
            expect(tab.locator("article :target"), f"Say in docs/moved.toml where {section} went").to_be_attached()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("guide/async-io.html#two-settings", "guide/performance.html#two-settings"),
        ("guide/async-io.html", "guide/performance.html#tune-reading-and-writing"),
        ("guide/checkpoint-locations.html", "guide/clusters.html#where-converted-models-are-kept"),
        ("guide/examples.html#versions", "guide/install.html#versions"),
    ],
)
def test_a_moved_address_forwards_and_back_still_goes_back(tab, old, new):
    tab.goto("learn.html")
    tab.goto(old)
    expect(tab).to_have_url(re.compile(re.escape(new) + "$"))
    tab.go_back()
    expect(tab.locator("h1")).to_contain_text("Learn")
