"""Sphinx's settings for `make docs`.

The site's sources are the repository's root, so the pages' relative links work in both places.
"""

import re
import shutil
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

project = "gradxform"
release = installed_version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]  # Do not search the virtual environments.
myst_heading_anchors = 3

default_role = "literal"  # Docstrings put code between single backticks, as Markdown does.
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # With their aliases expanded, the types would bury the arguments.
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}  # to fit 100 columns
html_copy_source = False
html_show_copyright = False

# Each of these pages has a table of links, which becomes its part of the navigation.
CONTENTS = {"README", "docs/api"}


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    if page in CONTENTS:
        links = re.findall(r"^\| \[(.+?)\]\((.+?)\)", source[0], re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{entries}```\n"


def skip_tuple_fields(app: Sphinx, kind: str, name: str, member: Any, *_: Any) -> bool | None:
    """Python gives each field of a named tuple a docstring that says nothing."""
    return str(member.__doc__).startswith("Alias for field number") or None


def add_front_page(app: Sphinx, error: Any) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("build-finished", add_front_page)
