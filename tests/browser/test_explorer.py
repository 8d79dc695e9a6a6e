import itertools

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


def test_pointing_at_a_loading_rank_shows_the_chunks_that_it_reads(explorer):
    choose(explorer, "save", 2, 2, 1)
    choose(explorer, "load", 4, 4, 1)
    explorer.get_by_label("Loading rank 11").hover()  # the last quarter of layer 2
    expect(explorer.locator(".summary")).to_contain_text("Loading rank 11 (TP 3, PP 2, DP 0) holds 5 boxes")
    expect(explorer.locator(".summary")).to_contain_text("written by rank 3.")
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
    expect(explorer.locator(".summary")).to_contain_text("(expert TP 1, EP 2, expert DP 0) holds 6 boxes of expert 2:")
    expect(explorer.locator(".summary")).to_contain_text("written by rank 1.")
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
    expect(explorer.locator(".summary")).to_contain_text("of expert 3:")
    explorer.select_option("#state", "weights")
    expect(explorer.locator(".load .ranks button")).to_have_count(48)


def test_keyboard_alone(explorer):
    explorer.locator("#load-tp").focus()
    for key in ("ArrowUp", "Tab", "ArrowDown", "Tab", "Tab", "End", "ArrowLeft"):  # TP 4 to 2, PP 1 to 2, to rank 2
        explorer.keyboard.press(key)
    expect(explorer.locator(".summary")).to_contain_text("Loading rank 2 (TP 0, PP 1, DP 0)")
    expect(explorer.get_by_label("Loading rank 2")).to_be_focused()
    explorer.keyboard.press("Tab")
    explorer.keyboard.press("Enter")
    expect(explorer.locator("#explorer table")).to_be_visible()


def test_needs_no_server(chromium, site_folder):
    tab = chromium.new_page(offline=True)
    tab.goto((site_folder / "explorer.html").as_uri())
    expect(tab.locator(".summary")).to_contain_text("Loading rank 1")
    tab.close()
