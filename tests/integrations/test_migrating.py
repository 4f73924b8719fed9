import re

import pytest

from attnmask import xformers
from tests.test_docs import DOCS, run_page


def test_the_snippets_run():
    variables, _ = run_page("migrating.md")
    assert variables["out"].shape == (2, 8, 100, 64)


@pytest.mark.parametrize("page", ["migrating.md", "integrations.md"])
def test_links_resolve(page):
    for link in re.findall(r"\]\((.+?)\)", (DOCS / page).read_text("utf-8")):
        assert (DOCS / link.partition("#")[0]).exists(), link


def test_the_page_names_every_bias_class():
    page = (DOCS / "migrating.md").read_text("utf-8")
    assert [name for name in xformers.__all__ if f"`{name}`" not in page] == ["AttentionBias"]
