"""Checks that the manual's pages hang together."""

import re

import pytest

import asyncdag

from .pages import PAGES, ROOT, prose


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def headings(page):
    return re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings(target)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_manuals_index_links_to_every_page():
    index = ROOT / "docs" / "index.md"
    linked = {index, *(index.parent / link.partition("#")[0] for link in links(index))}
    assert [page.name for page in PAGES if index.parent in page.parents and page not in linked] == []


def test_the_reference_has_an_entry_for_every_public_name():
    entries = re.findall(r"^::: asyncdag\.(\w+)$", (ROOT / "docs" / "reference" / "api.md").read_text(), re.MULTILINE)
    assert [name for name in asyncdag.__all__ if name not in entries] == []


def test_nothing_tells_users_to_install_this_projects_name_from_pypi():
    """That name belongs to someone else."""
    files = [*PAGES, *(file for folder in ("asyncdag", "examples") for file in (ROOT / folder).rglob("*.py"))]
    command = re.compile(r"(install|add)( -\S+)* ['\"]?asyncdag\b|\basyncdag\[")
    assert [file.name for file in files if command.search(file.read_text())] == []
