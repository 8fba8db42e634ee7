"""The links of the manual and the report."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [page for folder in (".", "docs", "reports") for page in (ROOT / folder).glob("*.md")]
LINK = re.compile(r"(\\?)\]\((?!https?:)([^#)\s]*)#?([^)\s]*)\)")


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    links = [(page, *link) for page in PAGES for link in LINK.findall(page.read_text("utf-8"))]
    assert links
    for page, escaped, path, anchor in links:
        target = page.parent / path if path else page
        assert not escaped, f"{page.name}: the link to {path} shows as plain text"
        assert target.exists(), f"{page.name}: {path}"
        assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
