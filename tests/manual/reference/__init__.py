"""Generates docs/reference/: each module here that has `page() -> str` gives the page of its name.

A page starts with a comment that says it is generated, and from what.
"""

import importlib
import pkgutil

from support import ROOT

FOLDER = ROOT / "docs/reference"


def generators():
    """Each page's function, by the page's name."""
    names = [each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__"]
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    return {name: module.page for name, module in modules.items() if hasattr(module, "page")}
