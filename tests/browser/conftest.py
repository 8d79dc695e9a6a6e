"""Serves the built site on loopback, to the machine's Chromium or Chrome."""

import functools
import http.server
import os
import shutil
import threading
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[2]
SITE = Path(os.environ.get("SHARDBOOK_SITE", ROOT / "build" / "html"))
MOVED = tomllib.loads((ROOT / "docs/moved.toml").read_text())
BROWSERS = (os.environ.get("CHROMIUM", "chromium"), "google-chrome", "chromium-browser")


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def pytest_generate_tests(metafunc):
    if "any_page" in metafunc.fixturenames:
        pages = [file.relative_to(SITE).as_posix() for file in sorted(SITE.rglob("*.html"))]
        metafunc.parametrize("any_page", [page for page in pages if page.removesuffix(".html") not in MOVED])


@pytest.fixture(scope="session")
def site_folder():
    assert (SITE / "searchindex.js").exists(), "Build the site first: nox -s docs"
    return SITE


@pytest.fixture(scope="session")
def origin(site_folder):
    handler = functools.partial(QuietFiles, directory=site_folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def chromium():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert program, "Install Chromium (on Debian: apt-get install chromium), or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def tab(chromium, origin):
    """A tab that fails its test on a script error, a missing file, or a (blocked) request to another host."""
    context = chromium.new_context(base_url=origin, permissions=["clipboard-read", "clipboard-write"])
    tab = context.new_page()
    problems = []
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("response", lambda response: response.status >= 400 and problems.append(response.url))
    tab.route(lambda url: not url.startswith(origin), lambda route: (problems.append(route.request.url), route.abort()))
    yield tab
    context.close()
    assert problems == []
