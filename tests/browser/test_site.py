import io
import re
import tarfile

import pytest
from playwright.sync_api import expect

from shardbook.drawing import rank_colour


def brightness(tab, selector, colour):
    style = tab.locator(selector).first.evaluate("node => ({...getComputedStyle(node)})")
    return sum(map(float, re.findall(r"[\d.]+", style[colour])[:3])) / 3


def test_phone_menu_leads_to_the_guide(tab):
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.goto("index.html")
    tab.locator(".nav-overlay-icon").click()
    tab.locator(".sidebar-tree a").first.click()
    expect(tab.locator("h1")).to_contain_text("Install")


@pytest.mark.parametrize("width", [1280, 390])
def test_the_first_screen_links_to_install(tab, width):
    tab.set_viewport_size({"width": width, "height": 700})
    tab.goto("index.html")
    expect(tab.locator("article a[href='guide/install.html']").first).to_be_in_viewport()


def test_every_page_of_the_guide_is_on_one_of_the_three_paths(tab, site_folder):
    linked = set()
    for path in ("learn.html", "jobs.html", "reference/index.html"):
        tab.goto(path)
        linked |= set(tab.locator("article a").evaluate_all("all => all.map(link => link.pathname)"))
    listed = tab.locator(".sidebar-tree .toctree-l2 > a").evaluate_all("all => all.map(link => link.pathname)")
    assert len(listed) > 30 and set(listed) <= linked


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("index", "with the extra hf, and get the sample checkpoints."),
        ("guide/examples", "with the extra plot."),
        ("guide/notebook", "with the extra plot."),
        ("gallery/sharding/plot_experts", "with the extra plot, and get the sample checkpoints."),
    ],
)
def test_a_page_says_what_it_needs(tab, page, words):
    tab.goto(f"{page}.html")
    expect(tab.locator(".needs")).to_contain_text(words)


def test_a_wide_table_shows_every_cell_on_a_phone(tab):
    tab.set_viewport_size({"width": 390, "height": 700})
    tab.goto("guide/introduction.html")
    table = tab.locator("article table").first
    labels = (
        table.locator("tbody tr")
        .first.locator("td")
        .evaluate_all("all => all.map(cell => JSON.parse(getComputedStyle(cell, '::before').content))")
    )
    assert labels == [heading.strip() for heading in table.locator("th").all_text_contents()]
    tab.set_viewport_size({"width": 1280, "height": 700})
    expect(table.locator("thead")).to_be_visible()


@pytest.mark.parametrize(
    ("words", "page"), [("round_robin_gradients", "guide/zero"), ("ShardedTensor", "reference/api")]
)
def test_search(tab, words, page):
    tab.goto("index.html")
    tab.locator("input.sidebar-search").fill(words)
    tab.keyboard.press("Enter")
    expect(tab.locator(f"#search-results a[href^='{page}.html']").first).to_be_visible()


@pytest.mark.parametrize(
    ("words", "page"),
    [("--no-optimizer", "commands"), ("--max-shard-size", "commands"), ("Llama 3", "supported-models")],
)
def test_a_flag_or_a_model_is_the_first_result(tab, words, page):
    tab.goto(f"search.html?q={words}")
    expect(tab.locator("#search-results li a").first).to_have_attribute("href", re.compile(page))


@pytest.mark.parametrize(
    ("page", "language", "copied"),
    [
        ("guide/install", "transcript", r"shardbook convert samples/\S+ qwen3 --to hf --overwrite\nls qwen3"),
        ("index", "pycon", r"import shardbook.*(\n\w.*){3}\ntorch.allclose.*"),
        ("index", "python", r"(?s)import tempfile\n\nimport torch\n.*\n    rank = .*load_columns, 3\)"),
    ],
)
def test_copy_button_copies_code_without_prompts_or_output(tab, page, language, copied):
    tab.goto(f"{page}.html")
    block = tab.locator(f".highlight-{language}").first
    block.hover()
    block.locator(".copybtn").click()
    assert re.fullmatch(copied, tab.evaluate("navigator.clipboard.readText()"))


def test_dark_mode_follows_the_system_and_the_switch_and_keeps_figures_readable(tab):
    tab.emulate_media(color_scheme="dark")
    tab.goto("index.html")
    assert brightness(tab, "body", "backgroundColor") < 60
    assert brightness(tab, "article p", "color") > 160
    assert brightness(tab, "span.go", "color") > 130
    assert brightness(tab, "figure img", "backgroundColor") == 255
    tab.locator(".theme-toggle:visible").click()
    assert brightness(tab, "body", "backgroundColor") > 240


@pytest.mark.parametrize("how", ["click", "button", "keyboard"])
def test_figure_enlarges_and_closes(tab, how):
    tab.goto("index.html")
    figure, enlarged = tab.locator("figure img").first, tab.locator("dialog[open] img")
    figure.press("Enter") if how == "keyboard" else figure.click()
    assert enlarged.bounding_box()["width"] > 1.3 * figure.bounding_box()["width"]
    assert enlarged.get_attribute("alt") == figure.get_attribute("alt")
    button = tab.get_by_role("button", name="Close", exact=True)
    expect(button).to_be_in_viewport(ratio=1)
    {"click": enlarged.click, "button": button.click, "keyboard": lambda: tab.keyboard.press("Escape")}[how]()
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
        assert not re.search(r":\w+:`", tab.request.get(download).text()), f"the notebook of {address} has a role"
        assert "This notebook needs Shardbook with the extras `" in tab.request.get(download).text()


def test_links_in_gallery_code_look_like_links(tab):
    tab.goto("gallery/sharding/plot_reshard.html")
    link = tab.locator("pre a[href$='#shardbook.launch']").first
    expect(link).to_have_css("text-decoration-line", "underline")
    colour = tab.locator("article p a").first.evaluate("node => getComputedStyle(node).color")
    expect(link.locator("span").first).to_have_css("color", colour)


def test_the_notebook_page_offers_its_notebook(tab):
    tab.goto("guide/notebook.html")
    address = tab.get_by_role("link", name="Download this notebook").evaluate("link => link.href")
    assert any("shardbook.launch" in "".join(cell["source"]) for cell in tab.request.get(address).json()["cells"])


def test_samples_download(tab):
    tab.goto("reference/samples.html")
    address = tab.get_by_role("link", name="samples.tar.gz").evaluate("link => link.href")
    with tarfile.open(fileobj=io.BytesIO(tab.request.get(address).body())) as archive:
        assert "samples/megatron/mcore019_torch_dist_mixed/checkpoint/.metadata" in archive.getnames()
