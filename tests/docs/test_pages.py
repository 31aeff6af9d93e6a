"""Checks that the manual's pages hang together."""

import re

import pytest

import asyncdag

from .pages import PAGES, README, ROOT, prose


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


def test_the_readme_links_to_every_page():
    linked = {README, *(ROOT / link.partition("#")[0] for link in links(README))}
    assert [page.name for page in PAGES if page not in linked] == []


def test_the_reference_has_an_entry_for_every_public_name():
    entries = {name for heading in headings(ROOT / "docs" / "reference.md") for name in re.findall(r"`(\w+)`", heading)}
    assert [name for name in asyncdag.__all__ if name not in entries] == []
