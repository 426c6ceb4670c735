"""Sphinx's settings. The pages are plain Markdown, and the navigation is added here."""

import importlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from sphinx.ext.autodoc.mock import _MockObject, mock

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS), str(DOCS.parent)]

import api_pages  # noqa: E402

import aiodata  # noqa: E402

project = html_title = "aiodata"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 4
smartquotes = False  # they would turn --flags into dashes

default_role = "literal"  # docstrings mark code as Markdown does
add_module_names = False
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"  # the overloads of `map` alone would fill a screen
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
# Defaults whose text in the source tells a reader nothing.
DEFAULTS = {
    "MAX_KEYS": aiodata.Dataset.batch.__kwdefaults__["max_keys"],
    "MAX_RECORD_BYTES": aiodata.read_lines.__kwdefaults__["max_record_bytes"],
    Exception: "Exception",
}

MOCKED = ["aiokafka", "datasets", "nats", "opentelemetry", "pyarrow", "ray", "redis", "torch"]

html_theme = "furo"
html_static_path, html_css_files = ["static"], ["wide.css"]
html_show_copyright = html_copy_source = False


def toctree(pages, *options):
    return "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def add_navigation(app, page, source):
    """The sidebar repeats the lists of index.md, and reference.md lists the generated pages."""
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"(?m)^- \[.*?\]\(([\w/-]+)\.md\)", section)
            source[0] += toctree(pages, ":hidden:", f":caption: {section.splitlines()[0]}")
    elif page == "reference":
        source[0] += toctree([f"api/{name}" for name in api_pages.pages()], ":maxdepth: 1")


def spell_out_defaults(app, kind, name, value, options, signature, returns):
    for written, shown in DEFAULTS.items():
        signature = signature and signature.replace(f"={written}", f"={shown}")
    return signature, returns


def import_integrations():
    """Imports them over mocks, so that the manual builds without their libraries."""
    with mock(MOCKED):
        # On import, they write unions of types, compare a version and subclass a generic class.
        _MockObject.__or__ = _MockObject.__ror__ = lambda self, other: self
        importlib.import_module("redis").VERSION = (5, 3)
        importlib.import_module("torch.utils.data").IterableDataset = Iterable
        for module in api_pages.MODULES:
            importlib.import_module(module)


def setup(app):
    import_integrations()
    api_pages.write(DOCS / "api")
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-signature", spell_out_defaults)
