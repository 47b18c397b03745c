"""Finds and runs the programs on the manual's pages."""

import re

from support import ROOT

DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def run(page, names):
    """Runs the page's programs in order. As a reader would expect, each sees the names that the earlier ones made."""
    for source in blocks(page, "python"):
        exec(compile(source, page.name, "exec"), names)
    return names
