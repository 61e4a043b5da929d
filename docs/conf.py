"""The manual: sphinx-build -W -c docs . build/html

The source folder is the repository's root, so a link between pages is the same here as in a
browser of the repository.
"""

import shutil
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "pymc_bma"
release = installed_version("pymc-bma")

extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_design",
    "gallery",
]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/**", "notebooks", "notebooks/*"]
exclude_patterns = ["docs/_templates"]
templates_path = [str(Path(__file__).with_name("_templates"))]
default_role = "py:obj"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The notebooks hold their outputs, and the tests run them.

autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path, html_css_files = ["_static"], ["output.css"]
html_show_copyright = html_show_sourcelink = False
html_sidebars = {"README": [], "CHANGELOG": [], "docs/tutorial": []}
# Beside a second sidebar, code is cut off. Only long pages with little code keep theirs.
LONG_PAGES = ("benchmarks", "formulas", "inputs", "method", "models", "reference", "results")
html_theme_options = {
    "header_links_before_dropdown": 6,
    "secondary_sidebar_items": {f"docs/{page}": ["page-toc"] for page in LONG_PAGES},
}

SECTIONS = """
```{toctree}
:hidden:

Tutorial <docs/tutorial>
How-to <docs/howto>
Background <docs/background>
Reference <docs/reference>
Gallery <docs/gallery>
Contributing <docs/contributing>
Changes <CHANGELOG>
```
"""


def add_sections(app, page, source):
    """The README is the front page, but cannot hold Sphinx's directives."""
    if page == root_doc:
        source[0] += SECTIONS


def copy_front_page(app, error):
    if app.builder.name == "html" and not error:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_sections)
    app.connect("build-finished", copy_front_page)
