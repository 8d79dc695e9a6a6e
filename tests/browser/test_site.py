import io
import re
import tarfile

import pytest
from playwright.sync_api import expect

from shardbook.drawing import rank_colour


def brightness(tab, selector, colour):
    style = tab.locator(selector).first.evaluate("node => ({...getComputedStyle(node)})")
    return sum(map(float, re.findall(r"[\d.]+", style[colour])[:3])) / 3


def test_page_fits_a_phone_and_its_pictures_are_described(tab, any_page):
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.goto(any_page)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 375
    # The theme clips what overflows, so also look for content that is out of reach.
    assert tab.locator("article").evaluate("node => node.scrollWidth - node.clientWidth") <= 16
    images = tab.locator("article img").evaluate_all("all => all.map(i => [i.src, i.alt, i.naturalWidth])")
    for source, alt, width in images:
        assert width > 0 and alt.strip() and not alt.endswith((".png", ".svg")), source


def test_phone_menu_leads_to_the_guide(tab):
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.goto("index.html")
    tab.locator(".nav-overlay-icon").click()
    tab.locator(".sidebar-tree a[href='guide/sharding.html']").click()
    expect(tab.locator("h1")).to_contain_text("sharding")


@pytest.mark.parametrize(
    ("words", "page"), [("round_robin_gradients", "guide/zero"), ("ShardedTensor", "reference/api")]
)
def test_search(tab, words, page):
    tab.goto("index.html")
    tab.locator("input.sidebar-search").fill(words)
    tab.keyboard.press("Enter")
    expect(tab.locator(f"#search-results a[href^='{page}.html']").first).to_be_visible()


@pytest.mark.parametrize(
    ("language", "start", "output"),
    [("python", "import torch", "rank 0 loaded"), ("transcript", "shardbook convert", "21 tensors")],
)
def test_copy_button_copies_code_without_prompts_or_output(tab, language, start, output):
    tab.goto("index.html")
    expect(tab.locator("article")).to_contain_text(output)
    block = tab.locator(f".highlight-{language}").first
    block.hover()
    block.locator(".copybtn").click()
    copied = tab.evaluate("navigator.clipboard.readText()")
    assert copied.startswith(start) and output not in copied


def test_dark_mode_follows_the_system_and_the_switch_and_keeps_figures_readable(tab):
    tab.emulate_media(color_scheme="dark")
    tab.goto("index.html")
    assert brightness(tab, "body", "backgroundColor") < 60
    assert brightness(tab, "article p", "color") > 160
    assert brightness(tab, "span.go", "color") > 130
    assert brightness(tab, "figure img", "backgroundColor") == 255
    tab.locator(".theme-toggle:visible").click()
    assert brightness(tab, "body", "backgroundColor") > 240


@pytest.mark.parametrize("how", ["click", "keyboard"])
def test_figure_enlarges_and_closes(tab, how):
    tab.goto("index.html")
    figure, enlarged = tab.locator("figure img").first, tab.locator("dialog[open] img")
    figure.click() if how == "click" else figure.press("Enter")
    assert enlarged.bounding_box()["width"] > 1.3 * figure.bounding_box()["width"]
    assert enlarged.get_attribute("alt") == figure.get_attribute("alt")
    enlarged.click() if how == "click" else tab.keyboard.press("Escape")
    expect(enlarged).to_have_count(0)


def test_figures_text_and_explorer_share_the_colours_of_ranks(tab):
    tab.goto("guide/examples.html")
    assert rank_colour(1) in tab.locator(".rank", has_text="1").first.get_attribute("style")
    assert rank_colour(1) in tab.request.get(tab.locator("figure img").first.evaluate("image => image.src")).text()
    tab.goto("explorer.html")
    assert rank_colour(1) in tab.get_by_label("Loading rank 1").get_attribute("style")


def test_gallery_entries_have_thumbnails_downloads_and_provenance(tab):
    tab.goto("gallery/index.html")
    entries = tab.locator(".sphx-glr-thumbcontainer").evaluate_all(
        "all => all.map(entry => [entry.querySelector('a').href, entry.querySelector('img').src])"
    )
    assert len({tab.request.get(thumbnail).body() for _, thumbnail in entries}) == len(entries) > 0
    for address, _ in entries:
        tab.goto(address)
        expect(tab.locator("img.sphx-glr-single-img, img.sphx-glr-multi-img").first).to_be_visible()
        expect(tab.locator(".produced-by")).to_contain_text(re.compile(r"ranks? with .*gloo|in one process"))
        assert tab.locator("article a[href*='/guide/']").count(), f"{address} does not link to the guide"
        for suffix in (".py", ".ipynb"):
            download = tab.locator(f"a.download[href$='{suffix}']").evaluate("link => link.href")
            assert "shardbook" in tab.request.get(download).text()


def test_samples_download(tab):
    tab.goto("reference/samples.html")
    address = tab.get_by_role("link", name="samples.tar.gz").evaluate("link => link.href")
    with tarfile.open(fileobj=io.BytesIO(tab.request.get(address).body())) as archive:
        assert "samples/megatron/mcore019_torch_dist_mixed/checkpoint/.metadata" in archive.getnames()
