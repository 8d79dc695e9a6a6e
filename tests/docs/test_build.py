"""A broken example, output or link fails the build. Tried on a small site that uses the real conf.py."""

import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).resolve().parents[2]
# One process for all three builds, to import torch once. The library breaks between the first and the second.
BUILDS = f"""
import sys
from pathlib import Path
from sphinx.cmd.build import build_main

def build(name, *options):
    status = build_main(["-q", "-W", "-c", {str(ROOT)!r}, "-w", name + ".log", *options, "docs", "html"])
    Path(name + ".status").write_text(str(status))

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path.cwd()))
build("sound", "-D", "nbsphinx_execute=never")
Path("html/good.html").rename("good.html")
Path("library.py").write_text("def answer(): raise RuntimeError('the library broke')")
del sys.modules["library"]
for page in Path("broken").iterdir():
    page.rename(Path("docs", page.name))
build("broken", "-D", "sphinx_gallery_conf.only_warn_on_example_error=1", "-D", "nbsphinx_execute=never")
for page in Path("docs").glob("bad_*"):
    page.unlink()
Path("docs/good.md").unlink()
build("links", "-b", "linkcheck", "-D", "plot_gallery=0", "-D", "linkcheck_retries=1")
"""
GOOD = """
```python
import library
with open("note.txt", "w") as file:
    print(library.answer(), file=file)
print("written", 6 * 7)
```
```{testoutput}
written ...
```
```console
$ export NAME=note
$ cat $NAME.txt
42
$ shardbook --help | grep -c verify > count.txt
```
```pycon
>>> import os
>>> os.environ["NAME"], int(open("count.txt").read()) > 0, os.getcwd()
('note', True, '/home/me')
```
```{computed}
print_table(["answer"], [[library.answer() + 1]])
```
```{not-executed} bash
:reason: needs Slurm.
srun false
```
"""
NAN_ONCE_BROKEN = '''"""
Bars
====
"""
import inspect, library, matplotlib.pyplot as plt
plt.bar([0, 1], [1, float("nan" if "broke" in inspect.getsource(library) else 2)])
plt.title("Bars")
'''
BROKEN = {
    "exception": ("```python\n1 / 0\n```", "ZeroDivisionError"),
    "no_exception": ("```{python}\n:raises: KeyError\npass\n```", "nothing was raised"),
    "other_exception": ("```{python}\n:raises: KeyError\n1 / 0\n```", "ZeroDivisionError"),
    "doctest_output": ("```pycon\n>>> 1 + 1\n3\n```", "Expected"),
    "doctest_message": (
        "```{doctest}\n>>> int('x')\nTraceback (most recent call last):\nValueError: other words\n```",
        "invalid literal",
    ),
    "doctest_skip": ("```pycon\n>>> 1 / 0  # doctest: +SKIP\n```", "SKIP"),
    "doctest_without_prompt": ("```pycon\n1 / 0\n```", "no >>> line"),
    "printed_output": ("```python\nprint(2)\n```\n```{testoutput}\n3\n```", "Expected"),
    "command_status": ("```console\n$ shardbook no-such-command\n```", "exit status was 2, not 0"),
    "command_succeeds": ("```{console}\n:exit: 1\n$ true\n```", "exit status was 0, not 1"),
    "command_in_pipe": ("```console\n$ shardbook no-such-command | cat\n```", "exit status was 2"),
    "command_output": ("```console\n$ echo yes\nno\n```", "Expected"),
    "bash_fence": ("```bash\nls\n```", "nothing runs this block"),
    "py_fence": ("```py\nx = 1\n```", "nothing runs this block"),
    "code_block": ("```{code-block} python\nx = 1\n```", "nothing runs this block"),
    "bare_fence": ("```\n$ shardbook inspect x\n```", "nothing runs this block"),
    "docstring": ("```{eval-rst}\n>>> 1 + 1\n3\n```", "Expected"),
    "figure_without_alt": ("```{computed}\nimport matplotlib.pyplot as plt\nplt.figure()\n```", ":alt:"),
    "plotted_nan": (
        "```{computed}\n:alt: Bars.\nimport matplotlib.pyplot as plt\nplt.bar([0, 1], [1, float('nan')])\n```",
        "has a NaN",
    ),
    "extra_not_named": ("```python\n__import__('matplotlib')\n```", "ModuleNotFoundError"),
    "name_from_another_page": ("```python\nlibrary\n```", "NameError"),
    "crash": ("```python\nimport os\nos._exit(0)\n```", "has died"),
    "page_link": ("[gone](gone.md)", "gone"),
    "heading_link": ("[gone](index.md#gone)", "gone"),
    "api_link": ("{py:class}`shardbook.Gone`", "shardbook.Gone"),
}


class Pages(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/here" else 404)
        self.end_headers()

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        files = {
            "library.py": "def answer(): return 42",
            "gallery/GALLERY_HEADER.rst": "Gallery\n=======\n",
            "gallery/oddly_named.py": '"""\nScript\n======\n"""\nimport library\nprint(library.answer())\n',
            "gallery/with_nan.py": NAN_ONCE_BROKEN,
            "docs/index.md": f"# Home\n<{url}/here> <{url}/gone>\n```{{toctree}}\ngallery/index\n```",
            "docs/good.md": f"---\norphan: true\n---\n# Good\n{GOOD}",
        }
        for name, (text, _) in BROKEN.items():
            files[f"broken/bad_{name}.md"] = f"---\norphan: true\n---\n# Page\n{text}\n"
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        done = subprocess.run([sys.executable, "-c", BUILDS], cwd=folder, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return folder


def warnings_about(name, log):
    messages = re.split(r"^(?=\S+: (?:WARNING|ERROR))", log.read_text(), flags=re.MULTILINE)
    return "".join(message for message in messages if name in message.partition("\n")[0])


# One test for the lot: spread over workers, each would build the site again.
def test_only_a_sound_site_builds(site):
    assert ((site / "sound.status").read_text(), (site / "sound.log").read_text()) == ("0", "")
    shown = (site / "good.html").read_text()
    assert "written 42" in shown and "<td><p>43</p></td>" in shown and "Not executed: " in shown
    assert "in one process, with no process group" in (site / "html/gallery/oddly_named.html").read_text()

    log = site / "broken.log"
    assert (site / "broken.status").read_text() == "1"
    assert [name for name, (_, cause) in BROKEN.items() if cause not in warnings_about(f"bad_{name}.md", log)] == []
    # Neither the page nor the script has changed since they passed.
    assert "the library broke" in warnings_about("good.md", log)
    assert re.search(r"oddly_named.py.*the library broke", log.read_text(), re.DOTALL)
    assert re.search(r"with_nan.py: .* has a NaN", log.read_text())

    links = [json.loads(line) for line in (site / "html/output.json").read_text().splitlines()]
    statuses = {link["uri"].rpartition("/")[2]: link["status"] for link in links if link["uri"].startswith("http")}
    assert statuses == {"here": "working", "gone": "broken"}
    assert (site / "links.status").read_text() == "1"


def test_notebooks_are_stored_without_outputs_and_may_not_fail():
    notebooks = [file for file in (ROOT / "docs").rglob("*.ipynb") if "gallery" not in file.parts]
    assert notebooks
    for file in notebooks:
        notebook = nbformat.read(file, as_version=4)
        assert not {"execute", "allow_errors"} & set(notebook.metadata.get("nbsphinx", {})), file
        assert not any(cell.get("outputs") for cell in notebook.cells), file
