"""The docs are true of the code, as far as a test can tell."""

import pathlib
import re
import runpy

import pytest

import gsat_jax

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_page_of_flags_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/flags.py"))["format_page"]()
    assert (ROOT / "docs/flags.md").read_text() == page + "\n", "run `make docs`"


def test_the_api_page_has_every_public_name():
    members = [name for kind in (gsat_jax.Tracker, gsat_jax.State) for name in vars(kind) if not name.startswith("_")]
    spans = " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs/api.md").read_text()))
    assert {*gsat_jax.__all__, *members} <= set(re.findall(r"\w+", spans))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = re.sub(r"`[^`\n]+`", "", page.read_text())  # inline code may look like a link
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], path
