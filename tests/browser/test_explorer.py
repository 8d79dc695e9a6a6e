import itertools
import math
import re

import pytest
from playwright.sync_api import expect

EXPERT_AXES = ("tp", "ep", "dp")


@pytest.fixture
def explorer(tab):
    tab.goto("explorer.html")
    return tab


def choose(explorer, side, *sizes, axes=("tp", "pp", "dp")):
    for axis, size in zip(axes, sizes, strict=True):
        explorer.select_option(f"#{side}-{axis}", str(size))


def overlaps(explorer, tensor):
    rows = explorer.locator("#explorer tbody tr").evaluate_all(
        "all => all.map(r => [...r.cells].map(c => c.textContent))"
    )
    return [row[1:] for row in rows if row[0] == tensor]


def area(explorer, selector):
    sizes = "all => all.reduce((sum, box) => sum + box.width.baseVal.value * box.height.baseVal.value, 0)"
    return explorer.locator(selector).evaluate_all(sizes)


def seen(explorer):
    """What the explorer shows, after a check that its menus agree with its ranks."""
    menus = explorer.locator("#explorer select").evaluate_all("all => all.map(menu => menu.value)")
    for side, sizes in (("save", menus[1:4]), ("load", menus[4:])):
        expect(explorer.locator(f".{side} .ranks button")).to_have_count(math.prod(map(int, sizes)))
    picture = hash(explorer.locator("#explorer").inner_html())  # pytest would take minutes to show how two differ
    return {"menus": menus, "summary": explorer.locator(".summary").text_content(), "picture": picture}


def test_pointing_at_a_loading_rank_shows_the_chunks_that_it_reads(explorer):
    choose(explorer, "save", 2, 2, 1)
    choose(explorer, "load", 4, 4, 1)
    explorer.get_by_label("Loading rank 11").hover()  # the last quarter of layer 2
    expect(explorer.locator(".summary")).to_contain_text("Loading rank 11 (TP rank 3, PP rank 2, DP rank 0) holds 5")
    expect(explorer.locator(".summary")).to_contain_text("written by saving rank 3.")
    assert overlaps(explorer, "linear_proj") == [
        ["[2:3, 0:16, 12:16]", "[2:3, 0:16, 8:16]", "rank 3", "[2:3, 0:16, 12:16]"]
    ]
    assert [row[0] for row in overlaps(explorer, "linear_fc1")] == ["[2:3, 12:16, 0:16]", "[2:3, 28:32, 0:16]"]
    expect(explorer.locator(".load rect.held")).to_have_count(5)
    expect(explorer.locator(".save rect.touched")).to_have_count(5)


def test_replica_writes_no_weights_but_does_write_its_moments(explorer):
    choose(explorer, "save", 1, 1, 2)
    explorer.get_by_label("Saving rank 1").click()
    expect(explorer.locator(".summary")).to_contain_text("It is a replica and writes nothing")
    explorer.select_option("#state", "moments")
    expect(explorer.locator(".summary")).to_contain_text("It writes")


@pytest.mark.parametrize("state", ["weights", "moments"])
def test_what_a_rank_reads_adds_up_to_what_it_holds(explorer, state):
    explorer.select_option("#state", state)
    for save, load in itertools.permutations([(1, 1, 1), (2, 4, 3), (4, 2, 2)], 2):
        choose(explorer, "save", *save)
        choose(explorer, "load", *load)
        explorer.locator(".load .ranks button").last.click()
        assert area(explorer, ".save rect.part") == pytest.approx(area(explorer, ".load rect.held"))
        assert area(explorer, ".load rect.held") > 0


def test_a_rank_reads_its_part_of_its_own_experts(explorer):
    explorer.select_option("#state", "experts")
    choose(explorer, "save", 1, 2, 1, axes=EXPERT_AXES)
    choose(explorer, "load", 2, 4, 1, axes=EXPERT_AXES)
    explorer.get_by_label("Loading rank 5").hover()  # the second half of expert 2, whose width is 12
    expect(explorer.locator(".summary")).to_contain_text(
        "(expert TP rank 1, EP rank 2, expert DP rank 0) holds 6 boxes of expert 2,"
    )
    expect(explorer.locator(".summary")).to_contain_text("written by saving rank 1.")
    assert overlaps(explorer, "linear_fc2") == [
        [f"[{n}, 2:3, 0:32, 6:12]", f"[{n}, 2:3, 0:32, 0:12]", "rank 1", f"[{n}, 2:3, 0:32, 6:12]"]
        for n in ("0:1", "1:2")
    ]
    assert area(explorer, ".save rect.part") == pytest.approx(area(explorer, ".load rect.held"))
    assert explorer.locator(".load svg:has(rect.held)").count() == 4  # two tensors in each of two layers


@pytest.mark.parametrize("width", [1280, 375])
def test_each_expert_is_drawn_under_its_label(tab, width):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto("explorer.html?show=experts")  # loads at EP4, so rank n has expert n
    assert tab.locator("article").evaluate("node => node.scrollWidth - node.clientWidth") <= 16
    for expert in range(4):
        tab.get_by_label(f"Loading rank {expert}").click()
        label = tab.locator(".load .tensors").get_by_text(f"expert {expert}").first.bounding_box()
        boxes = [rectangle.bounding_box() for rectangle in tab.locator(".load rect.held").all()]
        assert len(boxes) == 6
        assert all(label["x"] < box["x"] + box["width"] / 2 < label["x"] + label["width"] for box in boxes)


def test_each_model_keeps_its_layouts(explorer):
    choose(explorer, "load", 4, 4, 3)
    explorer.get_by_label("Loading rank 47").click()
    explorer.select_option("#state", "experts")
    expect(explorer.locator(".load .ranks button")).to_have_count(4)
    expect(explorer.locator(".summary")).to_contain_text("of expert 3,")
    explorer.select_option("#state", "weights")
    expect(explorer.locator(".load .ranks button")).to_have_count(48)


def test_keyboard_alone(explorer):
    explorer.locator("#load-tp").focus()
    for key in ("ArrowUp", "Tab", "ArrowDown", "Tab", "Tab", "End", "ArrowLeft"):  # TP 4 to 2, PP 1 to 2, to rank 2
        explorer.keyboard.press(key)
    expect(explorer.locator(".summary")).to_contain_text("Loading rank 2 (TP rank 0, PP rank 1, DP rank 0)")
    expect(explorer.get_by_label("Loading rank 2")).to_be_focused()
    explorer.keyboard.press("Tab")
    explorer.keyboard.press("Enter")
    expect(explorer.locator("#explorer table")).to_be_visible()


def test_needs_no_server(chromium, site_folder):
    tab = chromium.new_page(offline=True)
    tab.goto((site_folder / "explorer.html").as_uri())
    expect(tab.locator(".summary")).to_contain_text("Loading rank 1")
    first = seen(tab)
    tab.select_option("#load-pp", "2")
    second = seen(tab)
    tab.reload()
    assert seen(tab) == second
    tab.go_back()
    assert seen(tab) == first
    tab.close()


def test_the_address_gives_the_same_view_after_a_reload_to_someone_else_and_after_back(explorer):
    explorer.select_option("#state", "moments")
    choose(explorer, "save", 4, 1, 3)
    choose(explorer, "load", 2, 4, 2)
    explorer.get_by_label("Saving rank 7").hover()
    expect(explorer).to_have_url(re.compile(r"\?show=moments&save=tp4-pp1-dp3&load=tp2-pp4-dp2&rank=save-7$"))
    view = seen(explorer)
    explorer.mouse.move(0, 0)

    explorer.reload()
    assert seen(explorer) == view
    other = explorer.context.new_page()
    other.goto(explorer.url)
    assert seen(other) == view
    explorer.goto("reference/errors.html")
    explorer.go_back()
    assert seen(explorer) == view


def test_back_and_forward_step_through_the_choices(explorer):
    views = [seen(explorer)]
    for menu, value in [("#load-pp", "4"), ("#state", "experts"), ("#save-ep", "1"), ("#state", "moments")]:
        explorer.select_option(menu, value)
        views.append(seen(explorer))
    for view in reversed(views[:-1]):
        explorer.go_back()
        assert seen(explorer) == view
    for view in views[1:]:
        explorer.go_forward()
        assert seen(explorer) == view


def test_pointing_adds_nothing_to_the_history_and_the_address_keeps_up(explorer):
    choose(explorer, "load", 4, 4, 3)
    length = explorer.evaluate("history.length")
    sweep = "all => { for (let n = 0; n < 6; n++) for (const b of all) b.dispatchEvent(new Event('pointermove')) }"
    explorer.locator(".load .ranks button").evaluate_all(sweep)  # more changes than Chromium allows in ten seconds
    expect(explorer).to_have_url(re.compile("rank=load-47$"))
    assert explorer.evaluate("history.length") == length


@pytest.mark.parametrize(
    "query",
    [
        "show=constructor&save=&load=%&rank=load",
        "save=tp3-pp1-dp1&load=tp1-ep4-dp1&rank=load-4",
        "show=<b>&save=__proto__&rank=save--1",
    ],
)
def test_a_bad_address_gives_the_defaults(explorer, query):
    default = seen(explorer)
    explorer.goto(f"explorer.html?{query}")
    assert seen(explorer) == default


def test_the_good_parts_of_a_stale_address_are_kept(tab):
    tab.goto("explorer.html?show=experts&save=tp2-pp2-dp1&load=tp1-ep1-dp1&rank=load-9")
    assert seen(tab)["menus"] == ["experts", "1", "2", "1", "1", "1", "1"]
    expect(tab.locator(".summary")).to_contain_text("Loading rank 0 ")


def test_section_anchors_work_beside_the_choices(tab):
    tab.goto("explorer.html?show=experts#things-to-try")
    expect(tab.locator("#things-to-try h2")).to_be_in_viewport()
    tab.select_option("#load-tp", "2")
    view = seen(tab)
    tab.locator("#reading-the-picture .headerlink").dispatch_event("click")
    expect(tab).to_have_url(re.compile("load=tp2-ep4-dp1.*#reading-the-picture$"))
    expect(tab.locator("#reading-the-picture h2")).to_be_in_viewport()
    assert seen(tab) == view


def test_each_thing_to_try_links_to_a_view_that_exists(explorer):
    links = explorer.locator("#things-to-try a[href^='?']").evaluate_all("all => all.map(link => link.href)")
    assert links
    for link in links:
        explorer.goto(link)
        show, *sizes, side, rank = re.findall(r"(?<=show=)\w+|(?<=[tped]p)\d|(?<=rank=)\w+|\d+(?=#)", link)
        assert seen(explorer)["menus"] == [show, *sizes]
        expect(explorer.locator(f".{side} [aria-pressed=true]")).to_have_text(rank)


@pytest.mark.parametrize("width", [1280, 390])
def test_each_layer_is_drawn_under_its_label(tab, width):
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto("explorer.html?load=tp1-pp4-dp1")  # rank n has layer n
    for layer in range(4):
        tab.get_by_label(f"Loading rank {layer}").click()
        label = tab.locator(".load .tensors").get_by_text(f"layer {layer}").first
        assert label.evaluate("node => node.scrollWidth <= node.clientWidth")
        place = label.bounding_box()
        boxes = [rectangle.bounding_box() for rectangle in tab.locator(".load .names + svg rect.held").all()]
        assert len(boxes) == 5
        assert all(place["x"] < box["x"] + box["width"] / 2 < place["x"] + place["width"] for box in boxes)


@pytest.mark.parametrize("show", ["weights", "experts"])
def test_every_number_of_an_axis_is_called_a_size_or_a_rank(tab, show):
    tab.goto(f"explorer.html?show={show}")
    assert re.findall(r"\b[TPED]P ?\d", tab.locator("article").inner_text()) == []
    expect(tab.get_by_label("TP size")).to_have_count(2)
