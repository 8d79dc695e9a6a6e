"""Sphinx settings. Build with ``nox -s docs``: it runs every example, needs no network, and fails on any warning."""

import doctest
import os
import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "docs" / "_ext"))

# Pages run in forked processes, which OpenMP's threads do not survive. The width is that of a page's code blocks.
os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="agg", COLUMNS="100", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
# Nor does CUDA survive a fork, and the gallery runs in this process first. Name GPUs yourself to build on them.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# What the examples' ranks would otherwise each import again.
os.environ["SHARDBOOK_PRELOAD"] = "shardbook.dist_checkpointing shardbook.training"
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
if not shutil.which("pandoc"):
    import pypandoc

    os.environ["PATH"] += os.pathsep + str(Path(pypandoc.get_pandoc_path()).parent)

project = "Shardbook"
author = "The Shardbook contributors"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

extensions = [
    "myst_parser",
    "nbsphinx",
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "sphinx_design",
    "sphinx_gallery.gen_gallery",
    # Ours, in docs/_ext.
    "code_lines",
    "downloads",
    "examples",
    "explorer",
    "gallery_notes",
    "moved",
    "needs",
    "notation",
    "reference",
]
# The gallery writes a notebook beside each page, for download; nbsphinx must not take those for pages.
exclude_patterns = ["_ext", "gallery/**.ipynb", "**/.ipynb_checkpoints"]
nitpicky = True
highlight_language = "text"
default_role = "literal"
smartquotes_action = "qe"  # not dashes: --flags stay as typed

myst_enable_extensions = ["attrs_block", "colon_fence", "deflist", "dollarmath"]
myst_dmath_allow_space = myst_dmath_allow_digits = False
myst_heading_anchors = 4
myst_fence_as_directive = ["python", "pycon", "console"]  # plain fences run too

# Sphinx's default has IGNORE_EXCEPTION_DETAIL, which accepts any error message.
doctest_default_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.DONT_ACCEPT_TRUE_FOR_1

GALLERY_SECTIONS = ["sharding", "training", "converting", "trust"]
sphinx_gallery_conf = {
    "examples_dirs": "../gallery",
    "gallery_dirs": "gallery",
    "subsection_order": [f"../gallery/{section}" for section in GALLERY_SECTIONS],
    "within_subsection_order": "gallery_notes.basics_first",
    "filename_pattern": r"\.py$",  # a script that is shown is run, whatever its name
    "run_stale_examples": True,  # the cache hashes only the script, so a broken package would pass
    "image_scrapers": ("gallery_notes.scrape_figures",),
    "reset_modules": ("matplotlib", "gallery_notes.start_script"),
    "doc_module": ("shardbook",),
    "ignore_repr_types": r"matplotlib\.",
    "remove_config_comments": True,
    "download_all_examples": False,
    "write_computation_times": False,
    "show_signature": False,
    "thumbnail_size": (480, 320),
}

nbsphinx_execute = "always"
nbsphinx_timeout = 600
nbsphinx_requirejs_path = ""  # the default is a script on a CDN

napoleon_numpy_docstring = False  # a second pass would undo `keep_colons`
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "Shardbook"
html_static_path = [str(ROOT / "docs" / "_static")]
html_favicon = str(ROOT / "docs" / "_static" / "favicon.svg")
html_css_files = ["shardbook.css", "errors.css"]
html_js_files = [(script, {"defer": "defer"}) for script in ("errors.js", "figures.js", "tables.js")]
html_math_renderer = "mathml"  # MathJax would come from a CDN
html_show_copyright = False
html_copy_source = False
copybutton_exclude = ".gp, .printed"  # copy the code, without prompts and output
copybutton_selector = "div:not(.output, .output_area, .sphx-glr-script-out) > div.highlight > pre"

linkcheck_timeout = 30
linkcheck_retries = 2
linkcheck_anchors_ignore_for_url = [r"https://github\.com/.*"]  # scripts make GitHub's anchors
