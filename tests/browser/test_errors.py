"""The error page's box, given pastes as people make them."""

import itertools
import textwrap
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from error_page import QUOTES, pytorch_errors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
PAGE = "reference/errors.html"
#: Fills the box as a paste does, and waits for the announcement.
PASTE = """(box, text) => new Promise((resolve) => {
  new MutationObserver(resolve).observe(box.parentElement.querySelector("[role=status]"), { childList: true });
  box.value = text;
  box.dispatchEvent(new Event("input"));
})"""


@pytest.fixture
def page(tab):
    tab.add_init_script("const later = setTimeout; setTimeout = (call) => later(call)")  # no pause for typing
    tab.goto(PAGE)
    return tab


@pytest.fixture(scope="module")
def tracebacks(tmp_path_factory):
    return pytorch_errors(tmp_path_factory.mktemp("errors"))


@pytest.fixture(scope="module")
def tracebacks_with_apostrophes(tmp_path_factory):
    return pytorch_errors(tmp_path_factory.mktemp("the teams' runs (it's v2)"))


def matches(page, text):
    page.locator("#error-paste").evaluate(PASTE, text)
    return [title.rpartition(" (")[0] for title in page.locator("#error-finder summary").all_text_contents()]


def prefixed(text, prefix):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def wrapped(text, width):
    """As a terminal wraps: at a column, even inside a word."""
    return "\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width))


def interleaved(*texts):
    ranks = [prefixed(text, f"[rank{rank}]: ").splitlines() for rank, text in enumerate(texts)]
    return "\n".join(itertools.chain(*itertools.zip_longest(*ranks, fillvalue="")))


def coloured(text, escape):
    return text.replace("Error: ", f"Error{escape}[0m: {escape}[1;35m").replace("\x1b", escape)


LOG = "iteration 100/500 | loss: 2.5E+00 | loading distributed checkpoint from /ckpt/gpt at iteration 100\n"
REFUSED = (
    "_pickle.UnpicklingError: Weights only load failed. This file can still be loaded.\n"
    "WeightsUnpickler error: Unsupported global: GLOBAL argparse.Namespace was not an allowed global by default."
)
MEGATRON_FRAME = '  File "/opt/megatron/core/dist_checkpointing/strategies/common.py", line 48, in load_common\n'
DISGUISES = {
    "as it is": lambda text: text,
    "torchrun": lambda text: prefixed(text, "[default3]:[rank3]: "),
    "Slurm and timestamps": lambda text: prefixed(text, " 12: [2026-03-01 12:00:07,123] [rank12]: "),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "colour codes": lambda text: coloured(text, "\x1b"),
    "colour codes without their escape": lambda text: coloured(text, ""),
    "a wide terminal": lambda text: wrapped(prefixed(text, "[rank3]: "), 80),
    "a narrow terminal": lambda text: wrapped(prefixed(text, "[rank3]: "), 23),
    "wrapped, then stamped": lambda text: prefixed(wrapped(text, 37), "2026-03-01T12:00:07.1234567Z node-2: "),
    "ranks interleaved": lambda text: interleaved(textwrap.fill(text, 30), LOG * 99, textwrap.fill(text, 30)),
    "a string in a log": lambda text: f"{LOG}{{'message': {text!r}}}\n{LOG}",
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_every_entry_is_found_first(page, tracebacks, tracebacks_with_apostrophes, disguise):
    path = "/scratch/my run/layers.7"
    made_up = [(heading, quote.replace("...", path)) for heading, quotes in QUOTES.items() for quote in quotes]
    for heading, text in [*made_up, *tracebacks, *tracebacks_with_apostrophes]:
        assert matches(page, DISGUISES[disguise](text))[:1] == [heading]
        expect(page.locator("#error-finder").get_by_role("status")).not_to_contain_text("in part")


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("KeyError: (None, 2.5e-05, 0.0, None, None, 1.0, 1.0, False, False)", ["KeyError with a tuple of numbers"]),
        (
            "megatron.core.dist_checkpointing.core.CheckpointingException: /ckpt is not a distributed checkpoint",
            ["Not a distributed checkpoint"],
        ),
        ("RuntimeError: Missing key in checkpoint state_dict: model.w.", ["Missing key"]),
        (
            "RuntimeErrorRuntimeError: : Missing key in checkpoint state_dict: fc1._extra_state/shard_0_2.",
            ["Missing _extra_state", "Missing key"],
        ),
        ("ERROR resume failed: invalid load key, 'v'.", ["Invalid load key v"]),
        (
            'Missing key(s) in state_dict: "weight". Unexpected key(s) in state_dict: "module.weight".',
            ["Missing or unexpected keys in load_state_dict"],
        ),
        (REFUSED, ["Weights only load failed"]),
        (MEGATRON_FRAME + REFUSED, ["Weights only load failed in common.pt", "Weights only load failed"]),
        # Only a part of the message.
        ("mcore_data", ["No attribute mcore_data"]),
        ("[rank1]: Central Directory", ["Failed finding central directory"]),
        ("Global shape mismatch for loaded (torch.Size([50304, 40", ["Global shape mismatch"]),
        ("...world size of 32 but the current world size is 16. Automatic adjustment", ["Another DP world size"]),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/ckpt/.metadata'", ["No .metadata"]),
        (
            "_pickle.UnpicklingError: Weights only load failed. This file can still be loaded",
            ["Weights only load failed"],
        ),
        (
            "Unsupported global: GLOBAL omegaconf.dictconfig.DictConfig was not an allowed global by default.",
            ["Weights only load failed"],
        ),
    ],
)
def test_lines_and_pieces_of_lines(page, text, headings):
    assert matches(page, text) == headings


def test_unrelated_errors_match_nothing_and_get_advice(page, tracebacks):
    frames = dict(tracebacks)["Missing key"].partition("    raise RuntimeError")[0]  # through PyTorch's checkpoint code
    for line in [
        "FileNotFoundError: [Errno 2] No such file or directory: 'data.json'\nwrote '/ckpt/__0_0.distcp'",
        "Download failed: [Errno 2] No such file or directory: '/tmp/x'",
        "ModuleNotFoundError: No module named 'megatron'",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "FileNotFoundError: [Errno 2] No such file or directory: \"it's.json\"\nwrote '/ckpt/__0_0.distcp'",
        "OSError: [Errno 22] Invalid argument",
        "EOFError",
        "EOFError: Ran out of input",
        "TypeError: unsupported operand type(s) for +: 'int' and 'str'",
        "RuntimeError: Expected all tensors to be on the same device, but got cuda:0 and cpu",
        "ValueError: Expected input of shape (None, 28, 28, 1), but found 3 files",
        "KeyError: 'input_ids'",
        "    assert len(batch) == 1\nAssertionError",
        "OSError: the path /data does not exist or is not a directory",
        "torch.OutOfMemoryError: CUDA out of memory while saving a distributed checkpoint",
    ]:
        assert matches(page, line) == matches(page, LOG + frames + line) == [], line
    expect(page.locator("#error-finder").get_by_role("status")).to_have_text("No entry matches.")
    page.locator("#error-finder .advice a").click()
    expect(page.locator("#if-your-message-is-not-here h2")).to_be_in_viewport()
    assert matches(page, " \n") == []
    expect(page.locator("#error-finder .advice")).to_be_hidden()


@pytest.mark.parametrize(
    "filler",
    [LOG, "[Errno 2] No such file or directory: 'x' Expected ) (", 'directory: "x', "1", "[1;"],
    ids=["log", "near misses", "open quotes", "one number", "broken colours"],
)
def test_megabytes_take_seconds_at_most(page, filler):
    page.locator("#error-paste").evaluate("box => box.style.display = 'none'")  # time the search, not the layout
    text = filler * (3_000_000 // len(filler)) + "\nPytorchStreamReader failed reading zip arch"
    start = page.evaluate("performance.now()")
    assert matches(page, text) == ["Failed finding central directory"]
    assert page.evaluate("performance.now()") - start < 20_000  # a quadratic search would take hours


def test_a_real_paste_shows_the_fix_and_announces_it(tab, tracebacks):
    tab.goto(PAGE)
    tab.evaluate("text => navigator.clipboard.writeText(text)", dict(tracebacks)["No module named megatron"])
    tab.get_by_label("Paste an error").press("ControlOrMeta+V")
    finder = tab.locator("#error-finder")
    expect(finder.get_by_role("status")).to_have_text("1 entry matches: No module named megatron (PyTorch 2.13).")
    finder.locator(".highlight-transcript").first.hover()
    finder.locator(".highlight-transcript .copybtn").first.click()
    assert tab.evaluate("navigator.clipboard.readText()").startswith("shardbook convert samples/")
    ids = tab.locator("article [id]").evaluate_all("all => all.map(node => node.id)")
    assert len(ids) == len(set(ids))

    finder.get_by_role("link", name="Go to this entry").click()
    expect(tab.locator("#no-module-named-megatron h3")).to_be_in_viewport()
    tab.goto("explorer.html")
    tab.go_back()
    expect(finder.get_by_role("status")).to_contain_text("1 entry matches")


def test_a_paste_stays_text_and_stays_in_the_page(page):
    requests, address = [], page.url
    page.on("request", lambda request: requests.append(request.url))
    text = "</textarea><img id='pasted' src='x.png'> is not a distributed checkpoint"
    assert matches(page, text) == ["Not a distributed checkpoint"]
    assert page.url == address and [url for url in requests if not url.endswith("favicon.svg")] == []
    page.goto(f"{PAGE}#{urlencode({'paste': text + '!'})}")
    expect(page.locator("#error-paste")).to_have_value(text + "!")
    expect(page.locator("#pasted")).to_have_count(0)


@pytest.mark.parametrize("server", [True, False])
def test_search_carries_its_query_to_the_box(chromium, origin, site_folder, server):
    line = "ValueError: Unable to find 'latest' file at /scratch/a+b & 100%/#7/global_step9/latest"
    tab = chromium.new_page(offline=not server)
    tab.goto(f"{origin if server else site_folder.as_uri() + '/'}search.html?{urlencode({'q': line})}")
    tab.locator("#error-pointer a").click()
    expect(tab.locator("#error-paste")).to_have_value(line)
    expect(tab.locator("#error-finder summary")).to_contain_text("Unable to find latest")
    assert "?" not in tab.url
    tab.close()


def test_other_pages_get_no_box_and_no_pointer(tab):
    tab.goto("explorer.html?q=error#paste=error")
    expect(tab.locator("#error-finder, #error-pointer")).to_have_count(0)
